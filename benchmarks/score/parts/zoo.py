"""`bisect` on a few variants of every architecture in the zoo, most of all in 16 bits."""

from __future__ import annotations

from collections.abc import Iterator

from benchmarks.score.draw import Draw
from benchmarks.score.outcomes import MISPLACED, UNCONFIRMED, Outcome
from benchmarks.zoo.architectures import Architecture
from benchmarks.zoo.scoring import MIN_JUDGED, Score, score_all
from benchmarks.zoo.towers import TowerArchitecture, whole_zoo
from benchmarks.zoo.variants import IN_A_TOWER, VARIANTS, variants_of

# Of each architecture's variants.
DRAWN = {"correct in float32": 1, "correct in 16 bits": 2, "faulty": 1}
# A model with a tower takes twice as long, and its text model is in the zoo by itself.
DRAWN_WITH_A_TOWER = {"correct in 16 bits": 1, "faulty in a tower": 1}


def cases(draw: Draw) -> dict[str, list[str]]:
    return {name: _variants(draw, model) for name, model in whole_zoo().items()}


def _variants(draw: Draw, model: Architecture) -> list[str]:
    if draw.full:
        return variants_of(model)
    chosen = []
    drawn = DRAWN_WITH_A_TOWER if isinstance(model, TowerArchitecture) else DRAWN
    for group, count in drawn.items():
        names = [name for name in variants_of(model) if _group(name) == group]
        chosen += draw.sample(names, count, model.name)
    return chosen


def _group(name: str) -> str:
    variant = VARIANTS[name]
    if variant.fault in IN_A_TOWER:
        return "faulty in a tower"
    if variant.fault:
        return "faulty"
    if variant.reference.precision == variant.candidate.precision == "float32":
        return "correct in float32"
    return "correct in 16 bits"


def score(model: str, names: list[str]) -> Iterator[Outcome]:
    return map(outcome_of, score_all(whole_zoo()[model], names))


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
