"""The fault benchmark. Its stored outcomes are its golden file, which has every case."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from benchmarks import faults
from benchmarks.faults import golden
from benchmarks.faults.scoring import Claim, Score
from benchmarks.score.draw import Draw
from benchmarks.score.outcomes import (
    CRASH,
    FALSE_ALARM,
    FALSE_PASS,
    MISPLACED,
    UNCONFIRMED,
    Outcome,
)

# Of each family's faults in float32. Every correct port runs, and every fault in 16 bits.
DRAWN = 8


def cases(draw: Draw) -> dict[str, list[str]]:
    chosen = {}
    for family in faults.family_names():
        of_family = faults.cases([family])
        always = [case.name for case in of_family if _tests_a_limit(case)]
        rest = [case.name for case in of_family if not _tests_a_limit(case)]
        chosen[family] = always + draw.sample(rest, DRAWN, family)
    return chosen


def _tests_a_limit(case: faults.Case) -> bool:
    return not case.faults or "bf16" in case.name or "fp16" in case.name


def score(family: str, names: list[str]) -> Iterator[Outcome]:
    by_name = {case.name: case for case in faults.cases([family])}
    for name in names:
        yield outcome_of(faults.score(by_name[name]))


def outcome_of(score: Score) -> Outcome:
    return Outcome(_flaws(score), golden.answer(score), report=score.report)


def _flaws(score: Score) -> list[str]:
    if score.ok is None:
        return [CRASH]
    if score.false_alarm:
        return [FALSE_ALARM]
    if score.ok and score.case.faults:
        return [FALSE_PASS]
    flaws = [MISPLACED for _ in score.missed]
    flaws += ["extra finding" for _ in score.extra]
    flaws += ["wrong cause" for _ in score.misnamed]
    flaws += [UNCONFIRMED for _, claim in score.placed if not claim.confirmed]
    return flaws


def read_golden() -> dict[str, Outcome]:
    answers = golden.read()
    outcomes = {}
    for case in faults.cases():
        if case.id in answers:
            claims = tuple(Claim(*finding) for finding in answers[case.id]["findings"])
            outcomes[case.id] = outcome_of(Score(case, answers[case.id]["ok"], claims))
    return outcomes


def update_golden(outcomes: Mapping[str, Outcome]) -> None:
    # A case that raised while it was built has no answer to write.
    answers = {case: outcome.facts for case, outcome in outcomes.items() if outcome.facts}
    golden.write(golden.read() | answers)
