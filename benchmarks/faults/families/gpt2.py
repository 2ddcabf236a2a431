"""Three layers of distilgpt2, on a batch padded on the left."""

from functools import cache

import torch

from benchmarks.faults.common import BF16, FP16, change, language_model, tokens, train
from benchmarks.faults.planting import Edit, Family, bug


@cache
def reference():
    return language_model("GPT2LMHeadModel", "distilbert/distilgpt2", n_layer=3, use_cache=False)


def ref_call(model, ids, real):
    positions = (real.cumsum(-1) - 1).clamp(min=0)
    return model(ids, attention_mask=real, position_ids=positions).logits


def cand_call(model, ids, real):
    return model(ids, real.bool())


case = Family(
    "gpt2",
    reference=reference,
    weights=lambda: reference().state_dict(),
    ref_call=ref_call,
    cand_call=cand_call,
    **tokens([12, 7], left=True),
).case


def every(path):
    return [f"tower.{i}.{path}" for i in range(3)]


def fold_query_scale(model):
    for storey in model.tower:
        storey.mix.to_q.weight.data /= 8
        storey.mix.to_q.bias.data /= 8


def drop_key_bias(model):
    """Softmax cannot see it: it adds the same to every score in a row."""
    for storey in model.tower:
        storey.mix.to_k.bias = None


def fold_norm_gain(model):
    for storey in model.tower:
        norm, up = storey.pre_ffn, storey.ffn.up
        up.bias.data += up.weight.data @ norm.shift.data
        up.weight.data *= norm.gain.data
        norm.gain.data.fill_(1)
        norm.shift.data.zero_()


def wrong_row(table):
    table[9] = table[10]
    return table


FOLDED_SCALE = [Edit(" / math.sqrt(HEAD)", ""), fold_query_scale]
SQUARE = tokens([6, 4, 5, 2, 6, 3], left=True, seed=2)
GARBAGE = tokens([12, 7], pad=None, left=True)
LAST_TOKEN = {
    "ref_call": lambda *args: ref_call(*args)[:, -1],
    "cand_call": lambda *args: cand_call(*args)[:, -1],
    "mask": None,
}
ONE_PASS_VARIANCE = Edit(
    "centred.square().mean(-1, keepdim=True)",
    "wide.square().mean(-1, keepdim=True) - wide.mean(-1, keepdim=True).square()",
)

GELU = 'F.gelu(h, approximate="tanh")'
EXACT_GELU = ("activation", ". down", Edit(GELU, "F.gelu(h)"))
QUICK_GELU = ("activation", ". down", Edit(GELU, "h * torch.sigmoid(1.702 * h)"))
EPSILON = ("norm-epsilon", ".", Edit("1e-5", "1e-6"))
TRANSPOSED = ("weight-transposed", ".", change("weight", torch.t))
NO_SCALE = ("scale", ". merge", Edit(" / math.sqrt(HEAD)", ""))
SEES_NEXT = ("mask", ". merge", Edit("behind >= 0", "behind >= -1"))
POSITIONS = "(real.cumsum(-1) - 1).clamp(min=0)"

CASES = [
    case("correct", quick=True),
    case("correct-other-size", tokens([21], seed=1)),
    case("correct-square-batch", SQUARE),
    case("correct-garbage-padding", GARBAGE),
    case("correct-last-token", LAST_TOKEN),
    case("correct-folded-scale", FOLDED_SCALE, quick=True),
    case("correct-folded-gain", fold_norm_gain),
    case("correct-no-key-bias", drop_key_bias),
    case("correct-one-pass-variance", ONE_PASS_VARIANCE),
    case("correct-bf16", BF16),
    case("correct-fp16", FP16),
    case("epsilon-first", bug(*EPSILON, at="tower.0.pre_mix"), quick=True),
    case("epsilon-late", bug(*EPSILON, at="tower.2.pre_ffn")),
    case(
        "epsilon-outside-root",
        bug(
            "norm-epsilon",
            ".",
            Edit("torch.sqrt(variance + 1e-5)", "(torch.sqrt(variance) + 1e-5)"),
            at="tower.0.pre_ffn",
        ),
    ),
    case(
        "unbiased-variance",
        bug(
            "scale",
            ".",
            Edit("centred.square().mean(-1, keepdim=True)", "wide.var(-1, keepdim=True)"),
            at="tower.1.pre_mix",
        ),
    ),
    case("exact-gelu-every-layer", bug(*EXACT_GELU, at=every("ffn")), quick=True),
    case("quick-gelu-late", bug(*QUICK_GELU, at="tower.2.ffn")),
    case("transposed-merge-every-layer", bug(*TRANSPOSED, at=every("mix.merge"))),
    case("transposed-key", bug(*TRANSPOSED, at="tower.1.mix.to_k")),
    case("no-attention-scale", bug(*NO_SCALE, at="tower.1.mix")),
    case("sees-next-token", bug(*SEES_NEXT, at="tower.0.mix")),
    case("dropout-left-on", bug("training-mode", ".", train, at="tower.1.ffn.drop")),
    case("one-wrong-row", bug("weight-differs", ".", change("weight", wrong_row), at="places")),
    case(
        "bias-twice",
        bug(
            "offset",
            ". drop",
            Edit("self.down(h))", "self.down(h) + self.down.bias)"),
            at="tower.1.ffn",
        ),
    ),
    case("positions-from-one", bug("shift", ". places", Edit(POSITIONS, "real.cumsum(-1)"))),
    case(
        "pads-counted-as-positions",
        bug("padding shift", ". places", Edit(POSITIONS, "torch.arange(ids.shape[1])[None]")),
    ),
    case("no-final-norm", bug("missing-op", ".", Edit("x = self.last_norm(x)", "pass"))),
    case(
        "nan-from-masked-row",
        bug(
            "non-finite",
            ". merge",
            Edit("torch.finfo(scores.dtype).min", "-math.inf"),
            at="tower.1.mix",
        ),
    ),
    case(
        "heads-merged-in-wrong-order",
        bug("layout", ". merge", Edit("bkhd->bqhd", "bkhd->bqdh"), at="tower.2.mix"),
    ),
    case(
        "gross-then-faint",
        bug(*TRANSPOSED, at="tower.0.mix.to_v"),
        bug(*EXACT_GELU, at="tower.2.ffn"),
        quick=True,
    ),
    case(
        "adjacent-norm-and-linear",
        bug(*EPSILON, at="tower.0.pre_ffn"),
        bug("offset weight-differs", ".", change("bias", torch.zeros_like), at="tower.0.ffn.up"),
    ),
    case("folded-scale+exact-gelu", FOLDED_SCALE, bug(*EXACT_GELU, at="tower.1.ffn")),
    case(
        "folded-scale+scaled-again",
        FOLDED_SCALE,
        bug("scale", ". merge", Edit("q, k)", "q, k) / math.sqrt(HEAD)"), at="tower.1.mix"),
    ),
    case("folded-gain+epsilon", fold_norm_gain, bug(*EPSILON, at="tower.0.pre_mix")),
    case("square-batch+sees-next-token", SQUARE, bug(*SEES_NEXT, at="tower.2.mix")),
    case("last-token+quick-gelu", LAST_TOKEN, bug(*QUICK_GELU, at="tower.0.ffn")),
    case("bf16+exact-gelu", bug(*EXACT_GELU, at="tower.1.ffn"), BF16),
    case(
        "fp16+variance-overflows",
        bug("precision non-finite", ".", Edit("x.float()", "x"), at="last_norm"),
        FP16,
    ),
]
