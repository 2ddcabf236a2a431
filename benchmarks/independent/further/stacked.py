"""A small random TimesFM 2.5: the timesfm package's torch model against its Flax nnx model.

The reference has a list of layers with Q, K and V fused. The port scans one stacked layer, with the
three apart, and attends over a cache that is longer than its input. A place in the scan has no
index: it stands for all layers.
"""

from dataclasses import replace
from operator import attrgetter

import numpy as np

from benchmarks.independent.calls import as_torch, rewrite
from benchmarks.independent.case import Case
from benchmarks.independent.support import library, normal, randomise

LAYERS, WIDTH, HEADS = 3, 32, 4
PATCHES, PATCH, HORIZON, SPARE_SLOTS = 7, 8, 20, 2
PROJECTIONS = ("query", "key", "value")
ATTENTION = ["stacked_xf.attn", "stacked_xf.attn.out"]


def ref_call(model, series, missing):
    (_, _, forecast, _), _ = model(as_torch(series, model), as_torch(missing, model))
    return forecast


def cand_call(model, series, missing):
    import jax.numpy as jnp

    (_, _, forecast, _), _ = model(jnp.asarray(series), jnp.asarray(missing), empty_cache(series))
    return forecast


def empty_cache(series):
    """The Flax model runs only with a cache. As in a forecast, it has room for further patches."""
    import jax.numpy as jnp

    rows, patches, _ = series.shape
    counts = jnp.zeros((LAYERS, rows), jnp.int32)
    slots = jnp.zeros((LAYERS, rows, patches + SPARE_SLOTS, HEADS, WIDTH // HEADS))
    return library("timesfm.flax.util").DecodeCache(
        next_index=counts, num_masked=counts, key=slots, value=slots
    )


def timesfm(module):
    return library(f"timesfm.timesfm_2p5.timesfm_2p5_{module}", "einshape")


def small_config():
    full = timesfm("base").TimesFM_2p5_200M_Definition()
    stack = full.stacked_transformers
    layer = replace(stack.transformer, model_dims=WIDTH, hidden_dims=WIDTH, num_heads=HEADS)
    head = replace(
        full.output_projection_point, input_dims=WIDTH, hidden_dims=WIDTH, output_dims=HORIZON
    )
    return replace(
        full,
        input_patch_len=PATCH,
        tokenizer=replace(
            full.tokenizer, input_dims=2 * PATCH, hidden_dims=WIDTH, output_dims=WIDTH
        ),
        stacked_transformers=replace(stack, num_layers=LAYERS, transformer=layer),
        output_projection_point=head,
        output_projection_quantiles=head,
    )


def small(model_class):
    """The package reads the sizes from the class, and takes no argument for them."""

    class SmallTimesFM(model_class):
        config = small_config()

    return SmallTimesFM()


def torch_model():
    model = randomise(small(timesfm("torch").TimesFM_2p5_200M_torch_module))
    for name, weight in model.named_parameters():
        if name.endswith("_ln.scale"):  # a gain, which `randomise` does not know by this name
            weight.data += 1
    return model


def split_in_thirds(fused):
    return np.split(fused, 3)


def split_by_head(fused):
    """Right for GPT-NeoX, which keeps each head's Q, K and V together."""
    by_head = fused.reshape(HEADS, 3, -1, WIDTH)
    return [by_head[:, part].reshape(WIDTH, WIDTH) for part in range(3)]


def converted(module, split):
    """The weights of a torch module, by their names in Flax."""
    arrays = {}
    for name, tensor in module.state_dict().items():
        if name == "attn.qkv_proj.weight":
            for part, weight in zip(PROJECTIONS, split(tensor.numpy())):
                arrays[f"attn.{part}.kernel"] = weight.T
        elif name.endswith(".weight"):
            arrays[name.removesuffix("weight") + "kernel"] = tensor.numpy().T
        else:
            arrays[name] = tensor.numpy()
    return arrays


def assign(module, arrays):
    import jax.numpy as jnp

    for name, values in arrays.items():
        parameter = attrgetter(name)(module)
        parameter[...] = jnp.asarray(values.reshape(parameter.shape))


def port(reference, split=split_in_thirds, skip=None):
    model = small(timesfm("flax").TimesFM_2p5_200M_flax_module)
    for name in ("tokenizer", "output_projection_point", "output_projection_quantiles"):
        assign(getattr(model, name), converted(getattr(reference, name), split))
    layers = [converted(layer, split) for layer in reference.stacked_xf]
    names = [name for name in layers[0] if name != skip]
    assign(model.stacked_xf, {name: np.stack([layer[name] for layer in layers]) for name in names})
    return model


def build(pads=3, **changes):
    """The second series is shorter by `pads` steps, and is padded on the left."""
    reference = torch_model()
    missing = np.zeros((2, PATCHES * PATCH), bool)
    missing[1, :pads] = True
    missing = missing.reshape(2, PATCHES, PATCH)
    series = normal(2, PATCHES, PATCH)
    series[missing] = 0
    has_data = ~missing.all(axis=-1)
    mask = None if has_data.all() else has_data
    return Case(reference, port(reference, **changes), (series, missing), ref_call, cand_call, mask)


def clean_port():
    return build()


def clean_whole_patches_padded():
    """A padded patch may attend to nothing. torch then gives zeros, and Flax the mean value."""
    return build(pads=2 * PATCH + 3)


def qkv_split_by_head():
    places = ["stacked_xf.attn", *(f"stacked_xf.attn.{part}" for part in PROJECTIONS)]
    return build(split=split_by_head).expect(places, ["weight-permuted", "layout"])


def query_scales_not_loaded():
    weight = "attn.per_dim_scale.per_dim_scale"
    places = ["stacked_xf.attn.per_dim_scale", f"stacked_xf.{weight}"]
    return build(skip=weight).expect(places, ["weight-differs"])


def norms_exchanged():
    """In the last layer alone, the norms after the attention and before the MLP."""
    case = build()
    after_attention = case.candidate.stacked_xf.post_attn_ln.scale
    before_mlp = case.candidate.stacked_xf.pre_ff_ln.scale
    first, second = after_attention[...], before_mlp[...]
    after_attention[...] = first.at[-1].set(second[-1])
    before_mlp[...] = second.at[-1].set(first[-1])
    norms = ["stacked_xf.post_attn_ln", "stacked_xf.pre_ff_ln"]
    return case.expect([*norms, *(f"{norm}.scale" for norm in norms)], ["weight-permuted"])


def rotary_base():
    case = build()
    case.candidate.stacked_xf.attn.rotary_position_embedding.max_timescale = 100_000
    places = ["stacked_xf.attn", "stacked_xf.attn.rotary_position_embedding"]
    return case.expect(places, ["rope"])


def scores_scaled_twice():
    """The queries come scaled already, and the attention divides by the root of their size too."""
    from flax import nnx

    def attention(query, key, value, **options):
        return nnx.dot_product_attention(query / query.shape[-1] ** 0.5, key, value, **options)

    case = build()
    case.candidate.stacked_xf.attn.attention_fn = attention
    return case.expect(ATTENTION, ["scale"])


def residual_from_the_input():
    """The MLP's result is added to the layer's input, and not to the sum after the attention."""
    case = build()

    class StaleResidual(type(case.candidate.stacked_xf)):
        def __call__(self, x, patch_mask, decode_cache=None):
            attended, decode_cache = self.attn(
                self.pre_attn_ln(x),
                decode_cache=decode_cache,
                patch_mask=patch_mask,
                deterministic=True,
            )
            hidden = self.post_attn_ln(attended) + x
            widened = self.activation(self.ff0(self.pre_ff_ln(hidden)))
            return self.post_ff_ln(self.ff1(widened)) + x, decode_cache

    rewrite(case.candidate.stacked_xf, StaleResidual)
    places = ["stacked_xf", "stacked_xf.pre_attn_ln"]
    return case.expect(places, ["missing-op", "wrong-op"])


BUILDERS = [
    clean_port,
    clean_whole_patches_padded,
    qkv_split_by_head,
    query_scales_not_loaded,
    norms_exchanged,
    rotary_base,
    scores_scaled_twice,
    residual_from_the_input,
]
