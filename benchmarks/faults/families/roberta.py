"""Two layers of roberta-base and its masked-word head, on a batch padded on the right."""

from functools import cache

import torch
from torch import nn

from benchmarks.faults.common import BF16, assign, change, language_model, tokens
from benchmarks.faults.planting import Edit, Family, bug


@cache
def reference():
    return language_model(
        "RobertaForMaskedLM",
        "FacebookAI/roberta-base",
        num_hidden_layers=2,
        attn_implementation="eager",
    )


def ref_call(model, ids, real):
    return model(ids, attention_mask=real).logits


def cand_call(model, ids, real):
    return model(ids, real == 0)


BATCH = tokens([12, 8, 5], pad=1)
case = Family(
    "roberta",
    reference=reference,
    weights=lambda: reference().state_dict(),
    ref_call=ref_call,
    cand_call=cand_call,
    **BATCH,
).case


def mean_pooled(call):
    def pooled(model, ids, real):
        return (call(model, ids, real) * real[..., None]).sum(1) / real.sum(1, keepdim=True)

    return pooled


def use_torch_attention(model):
    for block in model.trunk:
        attention = nn.MultiheadAttention(768, 12).eval()
        attention.in_proj_weight, attention.in_proj_bias = block.sa.qkv.weight, block.sa.qkv.bias
        attention.out_proj.load_state_dict(block.sa.out.state_dict())
        block.sa = attention


def fold_segment(model):
    model.inlet.pos.weight.data += model.inlet.segment.data
    del model.inlet.segment


def wrong_word(table):
    word = BATCH["inputs"][0][1, 3]
    table[word] = table[3]
    return table


def by_head(rows):
    """Megatron's layout: Q, K and V side by side within each head."""
    return rows.unflatten(0, (3, 12, 64)).transpose(0, 1).flatten(0, 2)


def add_projection(model):
    model.head.insert(0, nn.Linear(768, 768).eval())


def epsilon(value):
    return ("norm-epsilon", ".", assign("eps", value))


TORCH_ATTENTION = [
    Edit("self.sa(x, padding)", "self.sa(x, x, x, padding, need_weights=False)[0]"),
    use_torch_attention,
]
FOLDED_SEGMENT = [Edit(" + self.segment", ""), fold_segment]
ZEROED_PADDING = Edit(
    "x = block(x, padding)", "x = block(x, padding).masked_fill(padding.T[..., None], 0)"
)
IN_PLACE = Edit("self.ln_b(x + self.ff(x))", "self.ln_b(self.ff(x).add_(x))")
POOLED = {"ref_call": mean_pooled(ref_call), "cand_call": mean_pooled(cand_call), "mask": None}
SQUARE = tokens([6, 3, 5, 6, 2, 4], pad=1, seed=3)

TANH_GELU = ("activation", ".", assign("approximate", "tanh"))
NO_MASK = ("mask padding", ". out", Edit(", attn_mask=keep", ""))
KEY_FIRST = ("weight-permuted", ".", Edit('"query", "key", "value"', '"key", "query", "value"'))
ONE_PERCENT = ("weight-differs scale", ".", change("weight", lambda weight: weight * 1.01))
NORMS = ["inlet.ln", "trunk.0.ln_a", "trunk.0.ln_b", "trunk.1.ln_a", "trunk.1.ln_b", "head.2"]

CASES = [
    case("correct"),
    case("correct-other-size", tokens([23, 17], pad=1, seed=1)),
    case("correct-square-batch", SQUARE, ZEROED_PADDING, quick=True),
    case("correct-pooled", POOLED, ZEROED_PADDING),
    case("correct-torch-attention", TORCH_ATTENTION),
    case("correct-folded-segment", FOLDED_SEGMENT),
    case("correct-in-place", IN_PLACE),
    case("correct-bf16", BF16, quick=True),
    case("bert-epsilon-every-norm", bug(*epsilon(1e-12), at=NORMS)),
    case("epsilon-late", bug(*epsilon(1e-6), at="trunk.1.ln_b")),
    case("tanh-gelu-early", bug(*TANH_GELU, at="trunk.0.ff.1")),
    case("relu-in-head", bug("activation", "head.1", lambda m: m.head.__setitem__(1, nn.ReLU()))),
    case("key-before-query", bug(*KEY_FIRST, at="trunk.1.sa.qkv"), quick=True),
    case(
        "qkv-packed-by-head",
        bug(
            "weight-permuted",
            ".",
            change("weight", by_head),
            change("bias", by_head),
            at="trunk.0.sa.qkv",
        ),
    ),
    case("transposed-head", bug("weight-transposed", ".", change("weight", torch.t), at="head.0")),
    case("head-never-tied", bug("weight-differs", ".", nn.Linear.reset_parameters, at="head.3")),
    case(
        "norm-never-loaded",
        bug("weight-differs", ".", nn.LayerNorm.reset_parameters, at="trunk.0.ln_b"),
    ),
    case(
        "one-wrong-word", bug("weight-differs", ".", change("weight", wrong_word), at="inlet.tok")
    ),
    case(
        "weight-through-bf16",
        bug(
            "precision weight-differs",
            ".",
            change("weight", lambda weight: weight.bfloat16().float()),
            at="trunk.1.ff.2",
        ),
    ),
    case("no-output-bias", bug("offset", ".", assign("bias", None), at="trunk.0.sa.out")),
    case(
        "position-offset-lost",
        bug("shift", ". pos", Edit("* is_word + PAD", "* is_word"), at="inlet"),
    ),
    case(
        "embeddings-scaled",
        bug("scale", ". pos ln", Edit("self.tok(ids)", "self.tok(ids) * DIM**0.5"), at="inlet"),
    ),
    case("mask-ignored-every-layer", bug(*NO_MASK, at=["trunk.0.sa", "trunk.1.sa"])),
    case(
        "mask-added-as-float",
        bug("mask padding", ". out", Edit("=keep)", "=keep.to(q.dtype))"), at="trunk.1.sa"),
    ),
    case(
        "view-for-transpose",
        bug(
            "layout",
            ". trunk.0 trunk.0.sa trunk.0.sa.qkv",
            Edit("inlet(ids).transpose(0, 1)", "inlet(ids).view(ids.shape[1], -1, DIM)"),
        ),
    ),
    case(
        "no-embedding-norm",
        bug(
            "missing-op",
            ". /trunk.0 /trunk.0.sa /trunk.0.sa.qkv",
            Edit("return self.ln(x)", "return x"),
            at="inlet",
        ),
    ),
    case("extra-projection", bug("extra-op", "head.0", add_projection)),
    case(
        "no-residual",
        bug("missing-op", ". ln_b", Edit("x + self.ff(x)", "self.ff(x)"), at="trunk.1"),
    ),
    case(
        "three-adjacent",
        bug(*ONE_PERCENT, at="trunk.1.ff.0"),
        bug(*TANH_GELU, at="trunk.1.ff.1"),
        bug("offset", ".", assign("bias", None), at="trunk.1.ff.2"),
        quick=True,
    ),
    case("square-batch+mask-ignored", SQUARE, ZEROED_PADDING, bug(*NO_MASK, at="trunk.1.sa")),
    case("pooled+tanh-gelu", POOLED, ZEROED_PADDING, bug(*TANH_GELU, at="trunk.1.ff.1")),
    case("folded-segment+epsilon", FOLDED_SEGMENT, bug(*epsilon(1e-12), at="inlet.ln")),
    case("in-place+one-percent", IN_PLACE, bug(*ONE_PERCENT, at="trunk.0.ff.2")),
    case(
        "torch-attention+key-before-query",
        bug(*KEY_FIRST, at="trunk.0.sa"),
        TORCH_ATTENTION,
    ),
    case("bf16+epsilon", bug(*epsilon(1e-12), at="inlet.ln"), BF16),
    case("bf16+one-percent", bug(*ONE_PERCENT, at="trunk.1.ff.0"), BF16),
]
