"""A small random image encoder for retrieval: timm's NaFlexViT against transformers' SigLIP 2.

The reference takes each image alone, at its own size, through a convolution, and has Q, K and V in
one layer. The port takes padded rows of patches, with a mask and each image's grid as side inputs.
It has three projections in its blocks, but pools with torch's fused attention.
"""

import numpy as np
import torch
from torch import nn

from benchmarks.independent.calls import as_torch, call_torch, rewrite
from benchmarks.independent.case import Case
from benchmarks.independent.support import each, library, loaded, normal, randomise, renamed

LAYERS, WIDTH, HEADS, INNER = 2, 32, 4, 64
PATCH, TABLE_SIDE = 4, 4
GRIDS = ((3, 5), (6, 3), (2, 4))  # in patches; each image is the top left of a square canvas
CANVAS = 6 * PATCH
NAMES = {
    r"^embeds\.proj": "embeddings.patch_embedding",
    r"^embeds\.pos_embed": "embeddings.position_embedding.weight",
    r"^blocks": "encoder.layers",
    r"\.norm(\d)": r".layer_norm\1",
    r"\.attn\.proj": ".self_attn.out_proj",
    r"^norm": "post_layernorm",
    r"^attn_pool\.latent": "head.probe",
    r"^attn_pool\.proj": "head.attention.out_proj",
    r"^attn_pool\.norm": "head.layernorm",
    r"^attn_pool": "head",
}


def cropped(canvases, grids):
    return [
        canvas[:, : rows * PATCH, : columns * PATCH]
        for canvas, (rows, columns) in zip(canvases, grids.tolist())
    ]


class OneByOne(nn.Module):
    def __init__(self):
        super().__init__()
        library("timm", "torchvision")
        naflex = library("timm.models.naflexvit")
        config = naflex.NaFlexVitCfg(
            patch_size=PATCH,
            embed_dim=WIDTH,
            depth=LAYERS,
            num_heads=HEADS,
            mlp_ratio=INNER / WIDTH,
            embed_proj_type="conv",
            pos_embed_grid_size=(TABLE_SIDE, TABLE_SIDE),
            pos_embed_interp_mode="bilinear",
            act_layer="gelu_tanh",
        )
        self.vit = naflex.NaFlexVit(config, num_classes=0)

    def forward(self, canvases, grids):
        return torch.cat([self.vit(image[None]) for image in cropped(canvases, grids)])


def patches_of(image):
    """A row for each patch, with the channels last."""
    squares = image.unfold(1, PATCH, PATCH).unfold(2, PATCH, PATCH)
    return squares.permute(1, 2, 3, 4, 0).flatten(2).flatten(0, 1)


def cand_call(model, canvases, grids, spare=0):
    grids = as_torch(grids, model)
    rows = [patches_of(image) for image in cropped(as_torch(canvases, model), grids)]
    patches = nn.utils.rnn.pad_sequence(rows, batch_first=True)
    patches = nn.functional.pad(patches, (0, 0, 0, spare))
    real = torch.arange(patches.shape[1]) < grids.prod(1, keepdim=True)
    return model(patches, pixel_attention_mask=real, spatial_shapes=grids).pooler_output


def cand_call_longer_rows(model, canvases, grids):
    return cand_call(model, canvases, grids, spare=7)


def make_reference():
    model = randomise(OneByOne())
    with torch.no_grad():
        model.vit.embeds.pos_embed *= 10  # so that the positions weigh about as much as the pixels
        model.vit.attn_pool.latent *= WIDTH**0.5
    return model


def converted(reference):
    state = renamed(reference.vit.state_dict(), NAMES)
    kernel, table = "embeddings.patch_embedding.weight", "embeddings.position_embedding.weight"
    state[kernel] = state[kernel].permute(0, 2, 3, 1).flatten(1)
    state[table] = state[table].reshape(-1, WIDTH)
    for kind in ("weight", "bias"):
        for layer in each(LAYERS, "encoder.layers.{}"):
            for letter, part in zip("qkv", state.pop(f"{layer}.attn.qkv.{kind}").chunk(3)):
                state[f"{layer}.self_attn.{letter}_proj.{kind}"] = part
        parts = [state.pop(f"head.{name}.{kind}") for name in ("q", "kv")]
        state[f"head.attention.in_proj_{kind}"] = torch.cat(parts)
    return state


def build(call=cand_call, skip=None, **changes):
    from transformers import Siglip2VisionConfig, Siglip2VisionModel

    settings = {
        "hidden_size": WIDTH,
        "intermediate_size": INNER,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HEADS,
        "patch_size": PATCH,
        "num_patches": TABLE_SIDE**2,
    }
    reference = make_reference()
    torch.manual_seed(0)
    model = Siglip2VisionModel(Siglip2VisionConfig(**{**settings, **changes}))
    candidate = loaded(model, converted(reference), skip)
    inputs = normal(len(GRIDS), 3, CANVAS, CANVAS), np.array(GRIDS)
    return Case(reference, candidate, inputs, call_torch, call)


def clean_port():
    return build()


def clean_eager_on_longer_rows():
    """Every row has pads, and the attention is written out."""
    return build(cand_call_longer_rows, attn_implementation="eager")


def patch_kernel_channels_first():
    """The kernel is flattened as it lies, though the patches have their channels last."""
    case = build()
    kernel = case.reference.vit.embeds.proj.weight.detach()
    case.candidate.embeddings.patch_embedding.weight.data = kernel.flatten(1).clone()
    causes = ["weight-permuted", "weight-transposed", "layout"]
    return case.expect(["embeddings.patch_embedding"], causes)


def probe_not_loaded():
    """The pooling's query, which is a bare parameter."""
    places = ["head", "head.probe", "head.attention"]
    return build(skip=r"head\.probe").expect(places, ["weight-differs"])


def exact_gelu():
    mlps = [*each(LAYERS, "encoder.layers.{}.mlp"), "head.mlp"]
    places = [f"{mlp}{end}" for mlp in mlps for end in ("", ".activation_fn", ".fc2")]
    return build(hidden_act="gelu").expect(places, ["activation"])


def twice_the_heads():
    places = each(LAYERS, "encoder.layers.{}.self_attn", "encoder.layers.{}.self_attn.out_proj")
    return build(num_attention_heads=2 * HEADS).expect([*places, "head.attention"], ["layout"])


def grid_width_first():
    """The table of positions is resized to each image's width and height, in that order."""
    case = build()

    class WidthFirst(type(case.candidate.embeddings)):
        def forward(self, patches, grids):
            return super().forward(patches, grids.flip(1))

    rewrite(case.candidate.embeddings, WidthFirst)
    places = ["embeddings", "encoder", "encoder.layers.0", "encoder.layers.0.layer_norm1"]
    return case.expect(places, ["shift", "layout"])


def pads_pooled():
    """The blocks get the mask, and the pooling does not."""
    case = build()

    class Unmasked(type(case.candidate.head)):
        def forward(self, hidden, mask):
            return super().forward(hidden)

    rewrite(case.candidate.head, Unmasked)
    return case.expect(["head", "head.attention"], ["mask", "padding"])


BUILDERS = [
    clean_port,
    clean_eager_on_longer_rows,
    patch_kernel_channels_first,
    probe_not_loaded,
    exact_gelu,
    twice_the_heads,
    grid_width_first,
    pads_pooled,
]
