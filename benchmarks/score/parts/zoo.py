"""`bisect` on a few variants of every architecture in the zoo, most of all in 16 bits."""

from __future__ import annotations

from collections.abc import Iterator

from benchmarks.score.draw import Draw
from benchmarks.score.outcomes import MISPLACED, UNCONFIRMED, Outcome
from benchmarks.zoo.architectures import Architecture, listed
from benchmarks.zoo.scoring import MIN_JUDGED, Score, score_all
from benchmarks.zoo.variants import VARIANTS

# Of each architecture's variants.
DRAWN = {"correct in float32": 1, "correct in 16 bits": 2, "faulty": 1}


def cases(draw: Draw) -> dict[str, list[str]]:
    return {model.name: _variants(draw, model.name) for model in listed()}


def _variants(draw: Draw, model: str) -> list[str]:
    chosen = []
    for group, count in DRAWN.items():
        chosen += draw.sample([name for name in VARIANTS if _group(name) == group], count, model)
    return chosen


def _group(name: str) -> str:
    variant = VARIANTS[name]
    if variant.fault:
        return "faulty"
    if variant.reference.precision == variant.candidate.precision == "float32":
        return "correct in float32"
    return "correct in 16 bits"


def score(model: str, names: list[str]) -> Iterator[Outcome]:
    return map(outcome_of, score_all(Architecture(model), names))


def outcome_of(score: Score) -> Outcome:
    return Outcome(_flaws(score), report=score.report)


def _flaws(score: Score) -> list[str]:
    if score.verdict != "right":
        return [score.verdict]
    flaws = []
    if score.placed is False:
        flaws.append(MISPLACED)
    if score.confirmed is False:
        flaws.append(UNCONFIRMED)
    if score.judged is not None and score.judged < MIN_JUDGED:
        flaws.append("partly judged")
    return flaws
