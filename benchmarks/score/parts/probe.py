"""`probe` on correct ports of the zoo's architectures, where any finding is a false alarm."""

from __future__ import annotations

from collections.abc import Iterator

from benchmarks.score.draw import Draw
from benchmarks.score.outcomes import Outcome
from benchmarks.score.parts.zoo import outcome_of
from benchmarks.zoo.architectures import Architecture, listed
from benchmarks.zoo.scoring import score_all

ARCHITECTURES = 60


def cases(draw: Draw) -> dict[str, list[str]]:
    models = draw.sample([architecture.name for architecture in listed()], ARCHITECTURES, "probe")
    return {model: ["kernel"] for model in models}


def score(model: str, names: list[str]) -> Iterator[Outcome]:
    return map(outcome_of, score_all(Architecture(model), names, probe=True))
