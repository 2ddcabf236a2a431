"""Three layers of dinov2-small: transformers against jimm, whose Flax nnx layers run under a scan.

The output is the class token. A place in the scan has no index: it stands for all layers.
"""

import tempfile

import torch

from benchmarks.independent.calls import as_torch, hub_config
from benchmarks.independent.case import Case
from benchmarks.independent.support import library, normal

REPO = "facebook/dinov2-small"
LAYERS, SIZE = 3, 56


def ref_call(model, images):
    return model(as_torch(images, model).permute(0, 3, 1, 2)).pooler_output


def cand_call(model, images):
    import jax.numpy as jnp

    return model(jnp.asarray(images))


def port(reference, **changes):
    import jax

    jax.set_mesh(jax.make_mesh((1, 1), ("data", "fsdp")))  # jimm needs one, for the whole process
    jimm = library("jimm", "tokamax")
    with tempfile.TemporaryDirectory() as folder:
        reference.save_pretrained(folder)
        return jimm.DINOv2Model.from_pretrained(
            folder, sharding=jimm.common.sharding.NoSharding, **changes
        )


def build(**changes):
    from transformers import Dinov2Config, Dinov2Model

    config = hub_config(Dinov2Config, REPO, num_hidden_layers=LAYERS)
    config.out_features = [f"stage{LAYERS}"]
    config.stage_names = config.stage_names[: LAYERS + 1]
    reference = Dinov2Model.from_pretrained(REPO, config=config).eval()
    embeddings = reference.embeddings  # jimm does not resize its table of positions
    table = embeddings.interpolate_pos_encoding(torch.zeros(1, 17, 384), SIZE, SIZE)
    embeddings.position_embeddings = torch.nn.Parameter(table.detach())
    reference.config.image_size = SIZE
    return Case(
        reference, port(reference, **changes), (normal(2, SIZE, SIZE, 3),), ref_call, cand_call
    )


def clean_port():
    return build()


def clean_remat():
    return build(use_gradient_checkpointing=True)


def clean_bf16():
    import jax.numpy as jnp

    return build(dtype=jnp.bfloat16, param_dtype=jnp.bfloat16)


def kernel_height_for_width():
    case = build()
    kernel = case.candidate.encoder.patch_embeddings.kernel
    kernel[...] = kernel[...].swapaxes(0, 1)
    return case.expect(["encoder.patch_embeddings"], ["weight-transposed"])


def final_epsilon():
    case = build()
    case.candidate.encoder.ln_post.epsilon = 1e-5
    return case.expect(["encoder.ln_post"], ["norm-epsilon"])


def tanh_gelu():
    """`jax.nn.gelu` is the tanh form unless it is told otherwise."""
    import jax

    case = build()
    case.candidate.encoder.layers.mlp.layers[1] = jax.nn.gelu
    return case.expect(
        ["encoder.layers", "encoder.layers.mlp", "encoder.layers.mlp.layers.3"], ["activation"]
    )


def layer_scale_not_loaded():
    case = build()
    scale = case.candidate.encoder.layers.layer_scale2
    scale[...] = scale[...] * 0 + 1
    return case.expect(["encoder.layers", "encoder.layers.layer_scale2"], ["weight-differs"])


def value_not_transposed():
    """In the second layer alone."""
    case = build()
    kernel = case.candidate.encoder.layers.attn.value.kernel
    kernel[...] = kernel[...].at[1].set(kernel[...][1].reshape(384, 384).T.reshape(384, 6, 64))
    return case.expect(["encoder.layers.attn", "encoder.layers.attn.value"], ["weight-transposed"])


BUILDERS = [
    clean_port,
    clean_remat,
    clean_bf16,
    kernel_height_for_width,
    final_epsilon,
    tanh_gelu,
    layer_scale_not_loaded,
    value_not_transposed,
]
