"""What a change does: the results of a changed folder, against those of the original."""

from __future__ import annotations

import enum
import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from benchmarks.fields.oracle.results import ROUNDING, distance, plain

Results = Iterable[tuple[str, object]]
Use = Callable[[Path], Results]


class Effect(str, enum.Enum):
    MATTERS = "matters"
    BREAKS = "breaks"
    HARMLESS = "harmless"


@dataclass(frozen=True)
class Answer:
    effect: Effect
    evidence: str = ""  # the first result that differs, or the error


def results_of(use: Use, folder: Path) -> Iterator[tuple[str, object]]:
    """Each result in turn, from the same seeds, so that sampling and dither repeat."""
    results = iter(use(folder))
    while True:
        random.seed(0)
        np.random.seed(0)
        torch.manual_seed(0)
        with torch.no_grad():
            named = next(results, None)
        if named is None:
            return
        name, result = named
        yield name, plain(result)


def answer(expected: Results, use: Use, changed: Path) -> Answer:
    """It stops at the first result that differs, so only a harmless change has every use."""
    actual = results_of(use, changed)
    for expected_name, expected_result in expected:
        try:
            name, result = next(actual, (None, None))
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # a panic in the tokenizers' Rust is no Exception
            message = str(error).replace(str(changed), "").strip().partition("\n")[0]
            return Answer(Effect.BREAKS, f"{expected_name}: {type(error).__name__}: {message:.120}")
        if name != expected_name or distance(expected_result, result) > ROUNDING:
            return Answer(Effect.MATTERS, expected_name)
    return Answer(Effect.HARMLESS)
