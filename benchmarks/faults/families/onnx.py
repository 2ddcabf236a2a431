"""Two layers of distilgpt2, exported by torch and run by onnxruntime. A place is a graph node."""

import tempfile
import warnings
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch

from benchmarks.faults.case import Fault
from benchmarks.faults.common import change, language_model, tokens
from benchmarks.faults.families import gpt2
from benchmarks.faults.planting import PORTS, Bug, Edit, Family
from pytest_parity import load

AXES = {0: "batch", 1: "time"}
TRACED = {"dynamo": False, "dynamic_axes": {"ids": AXES, "real": AXES}}
DYNAMO = {"dynamo": True, "dynamic_shapes": (AXES, AXES), "verbose": False}


@cache
def reference():
    return language_model("GPT2LMHeadModel", "distilbert/distilgpt2", n_layer=2, use_cache=False)


class Logits(torch.nn.Module):
    """The reference itself, to be exported as it is."""

    def __init__(self):
        super().__init__()
        self.lm = reference()

    def forward(self, ids, real):
        return gpt2.ref_call(self.lm, ids, real)


family = Family(
    "onnx",
    source=PORTS / "gpt2.py",
    reference=reference,
    weights=lambda: reference().state_dict(),
    ref_call=gpt2.ref_call,
    cand_call=lambda model, ids, real: model(ids, real)["logits"],
    **tokens([12, 7], left=True),
)


def case(name, *parts, lengths=(5, 3), how=TRACED, quick=False):
    """The torch port that `parts` describe, exported on a batch of other `lengths`."""
    in_torch = family.case(name, Edit("storey(x, real)", "storey(x, real.bool())"), *parts)
    sample = tuple(map(torch.tensor, tokens(lengths, left=True)["inputs"]))

    @contextmanager
    def build(omit=None):
        with in_torch.build(omit=omit) as port, tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.onnx")
            names = {"input_names": ["ids", "real"], "output_names": ["logits"]}
            with warnings.catch_warnings(action="ignore"):
                torch.onnx.export(port.candidate, sample, path, **names, **how)
            yield replace(port, candidate=load(f"onnx:{path}"))

    return replace(in_torch, build=build, quick=quick)


def bug(causes, nodes, *steps, at=""):
    """`nodes` are the right places, by their names within the module `at`."""
    scope = at.replace(".", "/").replace("tower/", "tower.")
    places = tuple("/".join(filter(None, ["/" + scope, node])) for node in nodes.split())
    return Bug(Fault(tuple(causes.split()), tuple(p.replace("//", "/") for p in places)), steps, at)


ITSELF = {"convert": lambda module, weights: Logits().eval()}
# Right in torch at every length, but a trace records only the way that its sample took.
SKIPS_MASK_FOR_ONE_TOKEN = Edit("(behind >= 0) &", "(behind >= (0 if x.shape[1] > 1 else -1024)) &")
SKIPS_POSITIONS_FOR_ONE_TOKEN = Edit(
    "self.places(positions)", "self.places(positions if ids.shape[1] > 1 else 0 * positions)"
)
ONE_TOKEN = (1, 1)
ATTENTION = "Where Softmax Einsum_1 merge/MatMul"
EXACT_GELU = ("activation", "Gelu down/MatMul", Edit(gpt2.GELU, "F.gelu(h)"))
EPSILON = ("norm-epsilon", "Mul_1", Edit("1e-5", "1e-6"))
TRANSPOSED = ("weight-transposed", "MatMul", change("weight", torch.t))

CASES = [
    case("correct", quick=True),
    case("correct-traced-transformers", ITSELF),
    case("correct-opset-14-transformers", ITSELF, how={**TRACED, "opset_version": 14}),
    case("correct-dynamo-transformers", ITSELF, how=DYNAMO),
    case("correct-branch-taken", SKIPS_MASK_FOR_ONE_TOKEN),
    case("correct-folded-scale", gpt2.FOLDED_SCALE),
    case("correct-garbage-padding", gpt2.GARBAGE),
    case(
        "frozen-mask-branch",
        bug("mask", ATTENTION, SKIPS_MASK_FOR_ONE_TOKEN, at="tower.1.mix"),
        lengths=ONE_TOKEN,
        quick=True,
    ),
    case(
        "frozen-position-branch",
        bug("shift padding unknown", "places/Gather", SKIPS_POSITIONS_FOR_ONE_TOKEN),
        lengths=ONE_TOKEN,
    ),
    case("epsilon", bug(*EPSILON, at="tower.0.pre_mix")),
    case("exact-gelu-every-layer", [bug(*EXACT_GELU, at=f"tower.{i}.ffn") for i in range(2)]),
    case("transposed-key", bug(*TRANSPOSED, at="tower.1.mix.to_k")),
    case(
        "no-attention-scale",
        bug("scale", f"Einsum {ATTENTION}", Edit(" / math.sqrt(HEAD)", ""), at="tower.0.mix"),
    ),
    case(
        "one-wrong-row",
        bug("weight-differs", "Gather", change("weight", gpt2.wrong_row), at="places"),
    ),
    case(
        "gross-then-faint",
        bug(*TRANSPOSED, at="tower.0.mix.to_v"),
        bug(*EXACT_GELU, at="tower.1.ffn"),
    ),
]
