"""A small random ViT: transformers on the whole batch, against vit-pytorch on one image at a time.

The reference cuts patches with a convolution, has three projections and a fused attention, and
normalises every token at the end. The port rearranges pixels for a linear layer, has Q, K and V in
one weight, attends with einsums, and normalises the class token alone.
"""

import torch

from benchmarks.independent.calls import as_torch, rewrite
from benchmarks.independent.case import Case
from benchmarks.independent.support import each, library, loaded, normal, randomise, renamed

LAYERS, WIDTH, HEADS, INNER = 3, 32, 4, 72
SIZE, PATCH, CLASSES = 12, 4, 10
HEAD_SIZE = WIDTH // HEADS
ATTENTION = "transformer.layers.{}.0.fn"
NAMES = {
    r"^vit\.": "",
    r"embeddings\.cls_token": "cls_token",
    r"embeddings\.position_embeddings": "pos_embedding",
    r"embeddings\.patch_embeddings\.projection": "to_patch_embedding.1",
    r"^layers": "transformer.layers",
    r"layernorm_before": "0.norm",
    r"attention\.o_proj": "0.fn.to_out.0",
    r"attention": "0.fn",
    r"layernorm_after": "1.norm",
    r"mlp\.fc1": "1.fn.net.0",
    r"mlp\.fc2": "1.fn.net.3",
    r"^layernorm": "mlp_head.0",
    r"^classifier": "mlp_head.1",
}


def ref_call(model, images):
    return model(as_torch(images, model)).logits


def cand_call(model, images):
    return torch.cat([model(image[None]) for image in as_torch(images, model)])


def make_reference():
    from transformers import ViTConfig, ViTForImageClassification

    config = ViTConfig(
        hidden_size=WIDTH,
        num_hidden_layers=LAYERS,
        num_attention_heads=HEADS,
        intermediate_size=INNER,
        image_size=SIZE,
        patch_size=PATCH,
        num_labels=CLASSES,
        qkv_bias=False,
        layer_norm_eps=1e-5,
        attn_implementation="sdpa",
    )
    model = randomise(ViTForImageClassification(config))
    model.vit.embeddings.position_embeddings.data *= 8  # to about half the size of a patch's values
    return model


def channels_last(kernel):
    return kernel.permute(0, 2, 3, 1).flatten(1)


def channels_first(kernel):
    return kernel.flatten(1)


def converted(reference, flatten):
    state = renamed(reference.state_dict(), NAMES)
    state["to_patch_embedding.1.weight"] = flatten(state["to_patch_embedding.1.weight"])
    for attention in each(LAYERS, ATTENTION):
        parts = [state.pop(f"{attention}.{letter}_proj.weight") for letter in "qkv"]
        state[f"{attention}.to_qkv.weight"] = torch.cat(parts)
    return state


def build(flatten=channels_last, pool="cls", skip=None):
    reference = make_reference()
    torch.manual_seed(0)  # for a weight that keeps its initial values
    model = library("vit_pytorch").ViT(
        image_size=SIZE,
        patch_size=PATCH,
        num_classes=CLASSES,
        dim=WIDTH,
        depth=LAYERS,
        heads=HEADS,
        dim_head=HEAD_SIZE,
        mlp_dim=INNER,
        pool=pool,
    )
    candidate = loaded(model, converted(reference, flatten), skip)
    return Case(reference, candidate, (normal(3, 3, SIZE, SIZE),), ref_call, cand_call)


def attentions(case):
    return [case.candidate.get_submodule(name) for name in each(LAYERS, ATTENTION)]


def clean_port():
    return build()


def clean_heads_in_reverse():
    """Q, K, V and the output's columns all have the last head first, so the sum is the same."""
    case = build()
    for attention in attentions(case):
        fused, output = attention.to_qkv.weight, attention.to_out[0].weight
        fused.data = fused.data.reshape(3, HEADS, HEAD_SIZE, WIDTH).flip(1).flatten(0, 2)
        output.data = output.data.reshape(WIDTH, HEADS, HEAD_SIZE).flip(1).flatten(1)
    return case


def patch_kernel_only_flattened():
    """The port has the channels of a patch last, and the kernel has them first."""
    places = ["to_patch_embedding", "to_patch_embedding.0", "to_patch_embedding.1"]
    causes = ["weight-permuted", "weight-transposed", "layout"]
    return build(flatten=channels_first).expect(places, causes)


def positions_not_loaded():
    """The table is a bare parameter, which the model itself adds."""
    return build(skip="pos_embedding").expect(["pos_embedding", "", "dropout"], ["weight-differs"])


def output_transposed():
    """In the second layer alone."""
    case = build()
    weight = attentions(case)[1].to_out[0].weight
    weight.data = weight.data.T.contiguous()
    output = f"{ATTENTION.format(1)}.to_out"
    return case.expect([output, f"{output}.0"], ["weight-transposed"])


def mean_pooling():
    places = ["", "to_latent", "mlp_head", "mlp_head.0"]
    return build(pool="mean").expect(places, ["extra-op", "wrong-op"])


def scaled_by_the_whole_width():
    """The scores are divided by the root of the model's width, and not of a head's."""
    case = build()
    for attention in attentions(case):
        attention.scale = WIDTH**-0.5
    return case.expect(each(LAYERS, ATTENTION, f"{ATTENTION}.attend"), ["scale"])


def mlp_beside_the_attention():
    """Both read the block's input, where the MLP should read the sum with the attention."""
    case = build()

    class Parallel(type(case.candidate.transformer)):
        def forward(self, hidden):
            for attention, mlp in self.layers:
                hidden = hidden + attention(hidden) + mlp(hidden)
            return hidden

    rewrite(case.candidate.transformer, Parallel)
    places = each(LAYERS, *(f"transformer.layers.{{}}{end}" for end in ("", ".1", ".1.norm")))
    return case.expect(["transformer", *places], ["op-order", "missing-op", "wrong-op"])


BUILDERS = [
    clean_port,
    clean_heads_in_reverse,
    patch_kernel_only_flattened,
    positions_not_loaded,
    output_transposed,
    mean_pooling,
    scaled_by_the_whole_width,
    mlp_beside_the_attention,
]
