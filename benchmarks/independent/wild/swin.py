"""A small random Swin of two stages: timm against transformers. The output is class logits."""

from benchmarks.independent.calls import as_torch, call_torch, rewrite
from benchmarks.independent.case import Case
from benchmarks.independent.support import each, library, loaded, normal, randomise, renamed

NAMES = {
    r"^layers\.1\.downsample": "layers.0.downsample",
    "^layers": "swin.encoder.layers",
    "^patch_embed.proj": "swin.embeddings.patch_embeddings.projection",
    "^patch_embed.norm": "swin.embeddings.norm",
    "^norm": "swin.layernorm",
    "^head.fc": "classifier",
    "norm1": "layernorm_before",
    "norm2": "layernorm_after",
    "attn.proj": "attention.o_proj",
    "attn.relative": "attention.relative_position_bias.relative",
}
BLOCKS = each(2, "swin.encoder.layers.{}.blocks.0", "swin.encoder.layers.{}.blocks.1")
SHIFTED = BLOCKS[1::2]


def within(blocks, *parts):
    return [block + part for block in blocks for part in parts]


def cand_call(model, images):
    return model(as_torch(images, model)).logits


def thirds(fused):
    return fused.chunk(3)


def port(reference, size, split=thirds, skip=None, **changes):
    from transformers import SwinConfig, SwinForImageClassification

    sizes = {
        "image_size": size,
        "embed_dim": 32,
        "depths": [2, 2],
        "num_heads": [2, 4],
        "window_size": 4,
        "num_labels": 20,
    }
    state = renamed(reference.state_dict(), NAMES)
    for key in [key for key in state if "attn.qkv" in key]:
        for letter, part in zip("qkv", split(state.pop(key))):
            state[key.replace("attn.qkv", f"attention.{letter}_proj")] = part
    return loaded(SwinForImageClassification(SwinConfig(**sizes, **changes)), state, skip)


def build(size=64, **changes):
    timm = library("timm", "torchvision")
    sizes = {
        "img_size": size,
        "embed_dim": 32,
        "depths": (2, 2),
        "num_heads": (2, 4),
        "window_size": 4,
        "num_classes": 20,
    }
    reference = randomise(timm.models.SwinTransformer(**sizes))
    return Case(
        reference,
        port(reference, size, **changes),
        (normal(2, 3, size, size),),
        call_torch,
        cand_call,
    )


def clean_port():
    return build()


def clean_eager():
    return build(attn_implementation="eager")


def clean_bf16():
    case = build()
    case.candidate.bfloat16()
    return case


def qkv_split_by_head():
    """The fused weight is read as each head's Q, K and V in turn."""

    def by_head(fused):
        return [part.flatten(0, 1) for part in fused.unflatten(0, (-1, 3, 16)).unbind(1)]

    places = within(
        BLOCKS, ".attention", ".attention.q_proj", ".attention.k_proj", ".attention.v_proj"
    )
    return build(split=by_head).expect(places, ["weight-permuted"])


def bias_table_not_loaded():
    places = within(BLOCKS, ".attention", ".attention.relative_position_bias", ".attention.o_proj")
    places += within(BLOCKS, ".attention.relative_position_bias.relative_position_bias_table")
    return build(skip="bias_table").expect(places, ["weight-differs"])


def merged_row_first():
    """The four neighbours are joined in reading order, and not down each column."""
    from transformers.models.swin.modeling_swin import SwinPatchMerging

    class RowFirst(SwinPatchMerging):
        def forward(self, x, size):
            grid = x.unflatten(1, (size[0] // 2, 2, size[1] // 2, 2))
            return self.reduction(self.norm(grid.transpose(2, 3).flatten(3).flatten(1, 2)))

    case = build()
    rewrite(case.candidate.swin.encoder.layers[0].downsample, RowFirst)
    return case.expect(within(["swin.encoder.layers.0.downsample"], "", ".norm"), ["layout"])


def shift_mask_left_out():
    from transformers.models.swin.modeling_swin import SwinLayer

    class Unmasked(SwinLayer):
        def get_attn_mask(self, *args, **kwargs):
            return None

    case = build()
    for name in SHIFTED:
        rewrite(case.candidate.get_submodule(name), Unmasked)
    return case.expect(within(SHIFTED, "", ".attention", ".attention.o_proj"), ["mask"])


def shift_not_undone():
    from transformers.models.swin.modeling_swin import SwinLayer

    class OneWay(SwinLayer):
        def cyclic_shift(self, x, reverse=False):
            return x if reverse else super().cyclic_shift(x)

    case = build()
    for name in SHIFTED:
        rewrite(case.candidate.get_submodule(name), OneWay)
    return case.expect(
        within(SHIFTED, "", ".drop_path", ".layernorm_after"), ["shift", "missing-op", "layout"]
    )


def natural_pad_then_shift():
    """Unlisted: where windows do not fit, timm shifts first, and transformers pads first."""
    places = within(SHIFTED, "", ".attention", ".attention.q_proj")
    return build(size=72).expect(places, ["unknown", "padding", "shift"])


BUILDERS = [
    clean_port,
    clean_eager,
    clean_bf16,
    qkv_split_by_head,
    bias_table_not_loaded,
    merged_row_first,
    shift_mask_left_out,
    shift_not_undone,
    natural_pad_then_shift,
]
