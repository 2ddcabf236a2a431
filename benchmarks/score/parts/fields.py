"""`parity check` on changed fields, of the models that it was developed on and of the others."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from benchmarks.fields import scoring
from benchmarks.fields.changes import DELETED, Change
from benchmarks.fields.oracle.effects import Effect
from benchmarks.fields.scoring import Score
from benchmarks.score.draw import Draw
from benchmarks.score.outcomes import CRASH, FALSE_PASS, UNSURE, Outcome

# Of each model.
CHANGES = 24
# DIFFERENT is not surely a false alarm: the oracle sees only inference through two libraries.
FLAWS_IF_HARMLESS = {
    scoring.SAME: [],
    scoring.DIFFERENT: ["harmless but different"],
    scoring.UNSURE: [UNSURE],
}


def cases(draw: Draw) -> dict[str, list[str]]:
    return {model: draw.sample(_changes(model), CHANGES, model) for model in scoring.MODELS}


def _changes(model: str) -> dict[str, Change]:
    """By name. A field that is changed in several ways has a number from the second on."""
    by_name = {}
    counts: Counter[str] = Counter()
    for change in scoring.changes(model):
        action = "deleted" if change.new == DELETED else "changed"
        name = f"{change.file}:{change.field} {action}"
        counts[name] += 1
        if counts[name] > 1:
            name = f"{name} {counts[name]}"
        by_name[name] = change
    return by_name


def score(model: str, names: list[str]) -> Iterator[Outcome]:
    changes = _changes(model)
    # The oracle goes first, so that nothing which the product does can change its answers.
    answers = {name: scoring.establish(changes[name]) for name in names}
    for name, answer in answers.items():
        change = changes[name]
        verdict = scoring.check(change)
        report = f"{change.old} -> {change.new}: {answer.effect.value}\n{verdict.report}"
        yield Outcome(_flaws(Score(change, answer, verdict)), report=report)


def _flaws(score: Score) -> list[str]:
    code = score.verdict.code
    if score.verdict.crashed:
        return [CRASH]
    if score.is_harmless:
        return FLAWS_IF_HARMLESS[code]
    if code == scoring.SAME:
        return [FALSE_PASS]
    if score.answer.effect is Effect.BREAKS:
        return []  # a folder that does not load or run may as well be refused
    flaws = []
    if code == scoring.UNSURE:
        flaws.append(UNSURE)
    if not score.names_the_field:
        flaws.append("field not named")
    return flaws
