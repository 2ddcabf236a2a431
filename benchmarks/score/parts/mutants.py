"""Seeded edits to the models that are set aside. A case is named by its number in the draw."""

from __future__ import annotations

from collections.abc import Iterator

from benchmarks.mutants import pairs
from benchmarks.mutants.scoring import ACROSS, OF_THE_ZOO, Score, score_all
from benchmarks.score.draw import Draw
from benchmarks.score.outcomes import CRASH, FALSE_PASS, MISPLACED, UNCONFIRMED, UNFIT, Outcome

ZOO_MODELS = 60
# Of each pair of libraries. These are the first ones, since each edit is drawn after the last.
FIRST_ACROSS = 8


def cases(draw: Draw) -> dict[str, list[str]]:
    across = ACROSS if draw.full else FIRST_ACROSS
    chosen = {model: _numbers(across) for model in pairs.names(across=True, aside=True)}
    for model in draw.sample(pairs.names(across=False, aside=True), ZOO_MODELS, "mutants"):
        chosen[model] = _numbers(OF_THE_ZOO)
    return chosen


def _numbers(count: int) -> list[str]:
    return [str(number) for number in range(count)]


def score(model: str, names: list[str]) -> Iterator[Outcome]:
    numbers = [int(name) for name in names]
    scores = score_all(model, max(numbers) + 1)
    for number in numbers:
        if number < len(scores):
            yield Outcome(_flaws(scores[number]), report=scores[number].report)
        else:
            yield Outcome([UNFIT], report="no edit both runs and changes the output")


def _flaws(score: Score) -> list[str]:
    if score.crashed:
        return [CRASH]
    if not score.seen:
        return [FALSE_PASS]
    flaws = {
        MISPLACED: not score.in_statement,
        "line not cited": not score.on_line,
        "several faults": not score.one_fault,
        UNCONFIRMED: not score.confirmed,
        "confirmed elsewhere": score.elsewhere,
        "weight blamed": score.wrongly,
    }
    return [flaw for flaw, present in flaws.items() if present]
