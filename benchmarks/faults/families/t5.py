"""Two encoder and two decoder layers of t5-small, with a padded source."""

from functools import cache

from benchmarks.faults.common import BF16, assign, change, language_model, tokens
from benchmarks.faults.planting import Edit, Family, bug


@cache
def reference():
    return language_model(
        "T5ForConditionalGeneration",
        "google-t5/t5-small",
        num_layers=2,
        num_decoder_layers=2,
        use_cache=False,
    )


def batch(lengths, target_length, seed=0, pad=0):
    source = tokens(lengths, pad=pad, seed=seed)["inputs"]
    target, _ = tokens([target_length] * len(lengths), seed=seed + 100)["inputs"]
    target[:, 0] = 0
    return {"inputs": (*source, target)}


case = Family(
    "t5",
    reference=reference,
    weights=lambda: reference().state_dict(),
    ref_call=lambda model, ids, real, target: model(ids, real, decoder_input_ids=target).logits,
    cand_call=lambda model, ids, real, target: model(ids, real.bool(), target),
    **batch([14, 9], 7),
).case


def store_gains_less_one(model):
    for name, parameter in model.named_parameters():
        if name.endswith(".scale"):
            parameter.data -= 1


def fold_output_scale(model):
    model.unembed.kernel.data /= 512**0.5


def heads_last(kernel):
    """The kernel as it comes out of a reshape to (model, key, heads)."""
    return kernel.reshape(512, 64, 8).transpose(1, 2)


OUTPUT_SCALE = Edit(" / math.sqrt(MODEL)", "")
ONE_PLUS_GAIN = [Edit("* self.scale", "* (1 + self.scale)"), store_gains_less_one]
FOLDED_SCALE = [OUTPUT_SCALE, fold_output_scale]
IN_PLACE = Edit("torch.relu(self.widen(x))", "self.widen(x).relu_()")
GARBAGE = [
    batch([14, 9], 7, pad=None),
    Edit("memory = self.reader_norm(x)", "memory = self.reader_norm(x) + 50 * ~real[..., None]"),
]

SCALED = ("scale", ". post", Edit("q, k) + bias", "q, k) / math.sqrt(KEY) + bias"))
GELU = ("activation", ". narrow", Edit("torch.relu(", "nn.functional.gelu("))
NO_MASK = ("mask padding", ". post", Edit("torch.where(allowed, logits.float(), -1e10)", "logits"))
TRANSPOSED = (
    "weight-transposed",
    ".",
    change("kernel", lambda kernel: kernel.reshape(512, 512).T.reshape(kernel.shape)),
)

CASES = [
    case("correct", quick=True),
    case("correct-equal-lengths", batch([5, 3, 4, 5, 2], 5, seed=1)),
    case("correct-long", batch([40], 20, seed=2)),
    case("correct-garbage-padding", GARBAGE),
    case("correct-one-plus-gain", ONE_PLUS_GAIN),
    case("correct-folded-scale", FOLDED_SCALE),
    case("correct-in-place", IN_PLACE),
    case("correct-bf16", BF16),
    case(
        "scaled-attention-every-layer",
        bug(*SCALED, at=["reader.0.own", "reader.1.own", "writer.0.own", "writer.0.cross"]),
        bug(*SCALED, at=["writer.1.own", "writer.1.cross"]),
    ),
    case("no-output-scale", bug("scale", ". unembed", OUTPUT_SCALE), quick=True),
    case("gelu-for-relu", bug(*GELU, at="writer.1.mlp")),
    case("epsilon", bug("norm-epsilon", ".", assign("floor", 1e-3), at="reader.0.own_norm")),
    case("cross-attention-sees-padding", bug(*NO_MASK, at="writer.0.cross"), quick=True),
    case("decoder-not-causal", bug("mask", *NO_MASK[1:], at="writer.1.own")),
    case("transposed-post", bug(*TRANSPOSED, at="reader.1.own.post")),
    case(
        "head-axis-last",
        bug("weight-permuted layout", ".", change("kernel", heads_last), at="writer.0.own.value"),
    ),
    case(
        "decoder-has-encoder-table",
        bug(
            "weight-differs",
            ".",
            Edit('f"{theirs}.block.0.layer.0.Self', 'f"encoder.block.0.layer.0.Self'),
            at="writer_bias",
        ),
    ),
    case(
        "distances-reversed",
        bug(
            "layout",
            ".",
            Edit("steps[:, None] - steps", "steps - steps[:, None]"),
            at="reader_bias",
        ),
    ),
    case(
        "bias-in-first-layer-only",
        bug("missing-op", ". post", Edit("q, k) + bias", "q, k)"), at="reader.1.own"),
    ),
    case(
        "norm-subtracts-mean",
        bug(
            "extra-op",
            ".",
            Edit("power = ", "x = x - x.mean(-1, keepdim=True)\n        power = "),
            at="writer.0.mlp_norm",
        ),
    ),
    case(
        "no-encoder-final-norm",
        bug(
            "missing-op",
            ". embed writer.0",
            Edit("memory = self.reader_norm(x)", "memory = x"),
        ),
    ),
    case(
        "residual-taken-after-norm",
        bug(
            "extra-op missing-op",
            ". mlp_norm",
            Edit("x = x + self.own(", "x = y + self.own("),
            at="reader.1",
        ),
    ),
    case(
        "encoder-and-decoder",
        bug(*TRANSPOSED, at="reader.0.own.query"),
        bug(*GELU, at="writer.0.mlp"),
    ),
    case(
        "one-plus-gain+applied-twice",
        ONE_PLUS_GAIN,
        bug("scale weight-differs", ".", change("scale", lambda w: w + 1), at="writer.1.own_norm"),
    ),
    case("folded-scale+gelu", FOLDED_SCALE, bug(*GELU, at="reader.0.mlp")),
    case("garbage-padding+scaled-attention", GARBAGE, bug(*SCALED, at="writer.1.cross")),
    case("bf16+sees-padding", bug(*NO_MASK, at="reader.1.own"), BF16),
]
