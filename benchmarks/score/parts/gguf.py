"""llama.cpp against transformers: an exact file, a quantised one, and one with a wrong weight."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.score.draw import Draw
from benchmarks.score.outcomes import FALSE_ALARM, FALSE_PASS, MISPLACED, Outcome
from benchmarks.zoo import gguf
from fixtures import gguf_files
from pytest_parity import Check

ARCHITECTURES = 3
# llama.cpp has only the tanh form of GELU, and this model asks for the exact one.
DIFFERS = "gpt_neox"


def cases(draw: Draw) -> dict[str, list[str]]:
    return {model: list(gguf.FILES) for model in draw.sample(gguf.ARCHITECTURES, ARCHITECTURES)}


def score(model: str, names: list[str]) -> Iterator[Outcome]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        gguf_files.tiny(folder, {model: gguf.ARCHITECTURES[model]})
        files = gguf.files_of(folder, model)
        for name in names:
            check = gguf.bisected(folder / model, files[name])
            yield Outcome(_flaws(model, name, check), report=str(check))


def _flaws(model: str, name: str, check: Check) -> list[str]:
    is_faulty = name == "exchanged" or model == DIFFERS
    if not is_faulty:
        return [] if check.ok else [FALSE_ALARM]
    if check.ok:
        return [FALSE_PASS]
    if name == "exchanged" and not gguf.is_placed(check):
        return [MISPLACED]
    return []
