"""`probe` on faults that the first input hides, and on the correct port beside each."""

from __future__ import annotations

from collections.abc import Iterator

from benchmarks.hidden.case import probed, verify
from benchmarks.hidden.cases import CASES
from benchmarks.score.draw import Draw
from benchmarks.score.outcomes import FALSE_ALARM, FALSE_PASS, Outcome

# Every faulty port runs. A correct one costs more, since no finding ends the search early.
CORRECT_PORTS = 20


def cases(draw: Draw) -> dict[str, list[str]]:
    chosen = {model: ["faulty"] for model in CASES}
    for model in draw.sample(CASES, CORRECT_PORTS):
        chosen[model].append("correct")
    return chosen


def score(model: str, names: list[str]) -> Iterator[Outcome]:
    case = CASES[model]()
    verify(case)
    for name in names:
        if name == "faulty":
            check = probed(case, case.candidate)
            flaws = [FALSE_PASS] if check.ok else []
        else:
            check = probed(case, case.correct)
            flaws = [] if check.ok else [FALSE_ALARM]
        yield Outcome(flaws, report=str(check))
