"""The correct ports whose candidates are edited: the zoo's, and fairseq's to transformers."""

from __future__ import annotations

import copy
import hashlib
import sys
from types import ModuleType
from typing import Any

from benchmarks.mutants.drawing import Pair
from benchmarks.zoo.architectures import Architecture, listed
from benchmarks.zoo.variants import main_output
from fixtures.fairseq_ports import FAIRSEQ, PORTED, port_of
from pytest_parity import load


def names(across: bool, aside: bool) -> list[str]:
    """Half of the models, by a hash of their names."""
    every = [f"fairseq/{name}" for name in PORTED] if across else [a.name for a in listed()]
    every.sort(key=lambda name: hashlib.sha256(name.encode()).digest())
    return sorted(every[len(every) // 2 :] if aside else every[: len(every) // 2])


def pair_named(name: str) -> Pair:
    library, _, kind = name.rpartition("/")
    return ported(kind) if library else _of_the_zoo(Architecture(name))


def _of_the_zoo(architecture: Architecture) -> Pair:
    reference, eager = architecture.build(), architecture.build(eager=True)
    inputs = architecture.inputs(reference)
    return Pair(reference, *_builder(eager), inputs, main_output, main_output)


def ported(kind: str, **changes: Any) -> Pair:
    """`changes` are made to the candidate's config."""
    about = PORTED[kind]
    reference = load("py:fixtures.fairseq_models:build", python=str(FAIRSEQ), kind=kind)
    port = port_of(kind, reference, **changes)
    tokens = about.inputs.get("target", about.inputs.get("source"))
    mask = None if tokens is None else tokens != 1
    return Pair(reference, *_builder(port), about.inputs, _fairseq, _transformers, mask)


def _builder(model: Any) -> tuple[ModuleType, Any]:
    def build(module: ModuleType) -> Any:
        made = getattr(module, type(model).__name__)(copy.deepcopy(model.config))
        made.load_state_dict(model.state_dict())
        return made.eval()

    return sys.modules[type(model).__module__], build


def _fairseq(model: Any, source: Any = None, target: Any = None, wave: Any = None) -> Any:
    if wave is not None:
        return model(wave, mask=False, features_only=True)["x"]
    return (model(source) if target is None else model(source, (source != 1).sum(1), target))[0]


def _transformers(model: Any, source: Any = None, target: Any = None, wave: Any = None) -> Any:
    if wave is not None:
        return model(wave).last_hidden_state
    decoder = {} if target is None else {"decoder_input_ids": target, "use_cache": False}
    return model(source, attention_mask=(source != 1).long(), **decoder).logits
