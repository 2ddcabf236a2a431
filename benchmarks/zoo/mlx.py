"""The zoo's language models in mlx-lm, whose ports were written apart from transformers'.

Run: python -m benchmarks.zoo.mlx [GLOB ...] [--verbose]
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import sys
import tempfile
import warnings
from collections import Counter
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
import torch
import transformers
from mlx.utils import tree_flatten
from mlx_lm.utils import MODEL_REMAPPING

from benchmarks.zoo.architectures import Architecture, Unfit, listed
from pytest_parity import Check, Parity, load

# By plain runs. Between the two, there is no certain answer.
SAME_BELOW, DIFFERENT_ABOVE = 2e-5, 1e-4
FAULT = 1.05
ALIASES = {"n_ctx": "n_positions", "rotary_emb_base": "rope_theta"}
ALIASES |= {"rotary_pct": "partial_rotary_factor"}

# Where the libraries differ, and the change to the model under which plain runs agree: see README.
DIFFERENCES = {
    "ernie4_5_moe": lambda each: each.zero("e_score_correction_bias"),
    "gemma2": lambda each: each.config.update({"sliding_window": 64}),
    "glm": lambda each: each.config.rope_parameters.update(partial_rotary_factor=1.0),
    "glm4_moe_lite": lambda each: each.config.update({"rms_norm_eps": 1e-6}),
    "jamba": lambda each: each.config.update({"num_experts_per_tok": each.config.num_experts}),
    "mistral": lambda each: each.config.update({"sliding_window": None}),
    "starcoder2": lambda each: each.config.update({"hidden_act": "gelu"}),
}


def shared() -> list[Architecture]:
    def has(name: str) -> bool:
        module = MODEL_REMAPPING.get(name, name).replace("-", "_").replace(".", "_")
        return importlib.util.find_spec(f"mlx_lm.models.{module}") is not None

    return [each for each in listed() if has(each.name)]


def logits(model, ids):
    return model(ids, use_cache=False).logits


@dataclass(frozen=True)
class MlxPort:
    reference: Any
    candidate: Any
    ids: torch.Tensor

    def error(self) -> float:
        """Of plain runs."""
        with torch.no_grad():
            ref = logits(self.reference, self.ids).numpy()
        cand = np.array(self.candidate(mx.array(self.ids.numpy())))
        return float(np.linalg.norm(ref - cand) / np.linalg.norm(ref))

    def bisect(self, verbose: bool) -> Check:
        check = Parity().bisect(self.reference, self.candidate, inputs=self.ids, ref_call=logits)
        if verbose:
            print(check)
        return check


def as_published(file: Path, config) -> None:
    """mlx-lm reads configs as the hub's checkpoints spell them, which transformers 5 does not."""
    saved = json.loads(file.read_text())
    rope = saved.get("rope_parameters") or {}
    plain = rope.get("rope_type", "default") == "default"
    older = {name: rope[name] for name in ("rope_theta", "partial_rotary_factor") if name in rope}
    older |= {alias: saved[name] for alias, name in config.attribute_map.items() if name in saved}
    older |= {"rope_scaling": None if plain else rope | {"type": rope["rope_type"]}}
    older |= {
        alias: (older | saved)[name] for alias, name in ALIASES.items() if name in older | saved
    }
    if "num_attention_heads" in saved and not saved.get("head_dim"):
        saved["head_dim"] = config.hidden_size // config.num_attention_heads
    file.write_text(json.dumps(older | saved))


def port_of(architecture: Architecture) -> MlxPort:
    """Both read one folder, as a user's would."""
    try:
        reference = architecture.build()
        with tempfile.TemporaryDirectory() as folder:
            reference.save_pretrained(folder)
            as_published(Path(folder, "config.json"), reference.config)
            candidate = load(f"mlx:{folder}")
        port = MlxPort(reference, candidate, architecture.inputs(reference)["input_ids"])
        apart = port.error()
    except Exception as refusal:  # either library may refuse so small a config
        raise Unfit(str(refusal).partition("\n")[0].rpartition("load it ")[2][:90]) from None
    if not (apart < SAME_BELOW or apart > DIFFERENT_ABOVE):
        raise Unfit(f"plain runs are {apart:.1e} apart")
    return port


def score(architecture: Architecture, verbose: bool) -> list[str]:
    """In words. A wrong verdict is in capitals."""
    outcomes = []
    if architecture.name in DIFFERENCES:
        port = port_of(architecture)
        outcomes.append(_of_a_difference(port, verbose, "differs"))
        DIFFERENCES[architecture.name](architecture)
    port = port_of(architecture)
    if port.error() > DIFFERENT_ABOVE:
        return [*outcomes, _of_a_difference(port, verbose, "UNEXPLAINED")]
    outcomes.append("same" if port.bisect(verbose).ok else "FALSE ALARM")
    layer = _plant_fault(port, architecture.seed)
    if port.error() > DIFFERENT_ABOVE:
        outcomes.append(_of_a_fault(port.bisect(verbose), layer))
    return outcomes


def _of_a_difference(port: MlxPort, verbose: bool, word: str) -> str:
    check = port.bisect(verbose)
    if check.ok:
        return "FALSE PASS"
    if not check.findings:
        return word
    first = check.findings[0]
    return f"{word} ({port.error():.0e}) at {first.candidate}: {first.cause}"


def _plant_fault(port: MlxPort, seed: int) -> str:
    """Makes one matrix too large, and gives the path of its layer."""
    weights = tree_flatten(port.candidate.parameters())
    matrices = [(name, weight) for name, weight in weights if weight.ndim == 2]
    name, matrix = matrices[seed % len(matrices)]
    matrix *= FAULT
    return name.rpartition(".")[0]


def _of_a_fault(check: Check, layer: str) -> str:
    if check.ok:
        return "FALSE PASS"
    place = check.findings[0].candidate if check.findings else None
    if place in (layer, layer.rpartition(".")[0]):
        return "placed"
    return f"seen ({layer}, {place})"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.zoo.mlx", description=__doc__)
    parser.add_argument("names", nargs="*", default=["*"], metavar="GLOB")
    parser.add_argument("--verbose", action="store_true", help="print each report")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    counts: Counter[str] = Counter()
    for each in shared():
        if any(fnmatchcase(each.name, glob) for glob in options.names):
            try:
                outcomes = score(each, options.verbose)
            except Unfit as why:
                outcomes = [f"unfit ({why})"]
            counts.update(outcome.partition(" (")[0] for outcome in outcomes)
            print(f"{each.name:24}{', '.join(outcomes)}", flush=True)
    print("\n" + ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()))
    return int(any(outcome.isupper() for outcome in counts))


if __name__ == "__main__":
    sys.exit(main())
