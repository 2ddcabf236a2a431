"""Three layers of SmolLM2-135M: rotary positions, grouped KV heads, and cached decoding."""

from functools import cache

import torch

from benchmarks.faults.common import BF16, FP16, assign, change, language_model, tokens
from benchmarks.faults.planting import Edit, Family, bug

DEPTH = 3
PREFILL = 6


@cache
def reference():
    return language_model(
        "LlamaForCausalLM",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        num_hidden_layers=DEPTH,
        attn_implementation="eager",
    )


def prompts(rows, length, seed=0):
    return {"inputs": tokens([length] * rows, seed=seed)["inputs"][:1]}


case = Family(
    "rotary",
    reference=reference,
    weights=lambda: reference().state_dict(),
    ref_call=lambda model, ids: model(ids, use_cache=False).logits,
    cand_call=lambda model, ids: model(ids),
    **prompts(2, 14),
).case


def pieces(ids):
    return [ids[:, :PREFILL], *ids[:, PREFILL:].split(1, dim=1)]


def ref_steps(model, ids):
    past, logits = None, []
    for piece in pieces(ids):
        output = model(piece, None, None, past, use_cache=True)
        past = output.past_key_values
        logits.append(output.logits)
    return torch.cat(logits, dim=1)


def cand_steps(model, ids):
    past = [{} for _ in range(DEPTH)]
    return torch.cat([model(piece, past) for piece in pieces(ids)], dim=1)


def to_pairs(rows):
    """Reorder each head's rows from two halves to neighbouring pairs."""
    return rows.unflatten(0, (-1, 2, 32)).transpose(1, 2).flatten(0, 2)


def permute_for_pairs(model):
    for block in model.blocks:
        for projection in (block.att.wq, block.att.wk):
            change("weight", to_pairs)(projection)


def every(path):
    return [f"blocks.{i}.{path}" for i in range(DEPTH)]


PAIRS = (
    Edit("x.chunk(2, dim=-1)", "x[..., 0::2], x[..., 1::2]"),
    Edit(
        "torch.cat((a * cos - b * sin, b * cos + a * sin), dim=-1)",
        "torch.stack((a * cos - b * sin, b * cos + a * sin), dim=-1).flatten(-2)",
    ),
)
INTERLEAVED = [*PAIRS, permute_for_pairs]
REPEAT = "k, v = (t.repeat_interleave(GROUP, dim=1) for t in (k, v))"
GROUPED_KERNEL = [Edit(REPEAT, "pass"), Edit("age >= 0", "age >= 0, enable_gqa=True")]
STEPS = [prompts(2, 9), {"ref_call": ref_steps, "cand_call": cand_steps}]
STEPS_AGAINST_WHOLE = [prompts(2, 9), {"cand_call": cand_steps}]
LONG = prompts(1, 64, seed=1)

BASE = ("rope buffer-differs", ". wo", Edit("100_000", "10_000"))
TILED = ("layout", ". wo", Edit("repeat_interleave(GROUP, dim=1)", "repeat(1, GROUP, 1, 1)"))
EPSILON = ("norm-epsilon", ".", assign("eps", 1e-6))
ANGLES = "angles = now[:, None] * self.rates"
RESTARTS = ("cache", ". wo", Edit(ANGLES, "angles = (now - start)[:, None] * self.rates"))

CASES = [
    case("correct"),
    case("correct-long", LONG),
    case("correct-interleaved", INTERLEAVED, quick=True),
    case("correct-grouped-kernel", GROUPED_KERNEL),
    case("correct-cached", STEPS),
    case("correct-cached-against-whole", STEPS_AGAINST_WHOLE),
    case("correct-bf16", BF16),
    case("correct-fp16", FP16),
    case("pairs-for-halves-every-layer", bug("rope", ". wo", *PAIRS, at=every("att"))),
    case("other-base", bug(*BASE, at="blocks.1.att"), quick=True),
    case(
        "turns-backwards",
        bug("rope", ". wo", Edit("angles.sin()", "(-angles).sin()"), at="blocks.2.att"),
    ),
    case(
        "rows-permuted-for-pairs",
        bug(
            "weight-permuted",
            ".",
            change("weight", to_pairs),
            at=["blocks.1.att.wq", "blocks.1.att.wk"],
        ),
    ),
    case(
        "rates-lost-on-load",
        bug("buffer-differs rope", ". wo", change("rates", torch.zeros_like), at="blocks.0.att"),
    ),
    case("kv-heads-tiled", bug(*TILED, at="blocks.0.att"), quick=True),
    case(
        "up-before-gate",
        bug("weight-permuted", ".", Edit('"gate", "up"', '"up", "gate"'), at="blocks.2.glu.w13"),
    ),
    case("gelu-for-silu", bug("activation", ". w2", Edit("F.silu", "F.gelu"), at="blocks.1.glu")),
    case("epsilon-first", bug(*EPSILON, at="blocks.0.n1")),
    case("default-epsilon", bug("norm-epsilon", ".", assign("eps", None), at="blocks.1.n2")),
    case(
        "window-too-short",
        LONG,
        bug("mask", ". wo", Edit("age >= 0", "(age >= 0) & (age < 48)"), at="blocks.1.att"),
    ),
    case(
        "angles-in-bf16",
        LONG,
        bug(
            "precision",
            ". wo",
            Edit(ANGLES, "angles = (now[:, None] * self.rates).bfloat16().float()"),
            at="blocks.1.att",
        ),
    ),
    case(
        "gate-through-fp16",
        bug(
            "precision",
            ". w2",
            Edit("F.silu(gate) * up", "(F.silu(gate) * up).half().to(x.dtype)"),
            at="blocks.0.glu",
        ),
    ),
    case("positions-ignore-cache", STEPS, bug(*RESTARTS, at=every("att"))),
    case(
        "cache-counter-moves-early",
        STEPS,
        bug(
            "cache",
            ". wo",
            Edit('past["k"].shape[2] if', 'past["k"].shape[2] + x.shape[1] if'),
            at="blocks.1.att",
        ),
        quick=True,
    ),
    case("cached-against-whole+positions", STEPS_AGAINST_WHOLE, bug(*RESTARTS, at="blocks.2.att")),
    case("cached+epsilon", STEPS, bug(*EPSILON, at="blocks.0.n2")),
    case("interleaved+other-base", INTERLEAVED, bug(*BASE, at="blocks.2.att")),
    case("interleaved+epsilon", INTERLEAVED, bug(*EPSILON, at="blocks.1.n1")),
    case("bf16+kv-heads-tiled", bug(*TILED, at="blocks.2.att"), BF16),
    case("fp16+epsilon", bug(*EPSILON, at="blocks.0.n1"), FP16),
    case(
        "bf16+angles-in-own-dtype",
        LONG,
        bug(
            "precision",
            ". wo",
            Edit(ANGLES, "angles = now[:, None].to(x.dtype) * self.rates.to(x.dtype)"),
            at="blocks.1.att",
        ),
        BF16,
    ),
]
