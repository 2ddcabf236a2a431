"""Each case's verdict, places and causes as they were last accepted, so that a change shows."""

from __future__ import annotations

import json
import random
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.faults.case import Case
from benchmarks.faults.scoring import Score
from pytest_parity.files import write_atomically

PATH = Path(__file__).with_name("golden.json")
# Of each family, on top of its quick cases.
DRAWN = 1

Answer = dict[str, Any]


def answer(score: Score) -> Answer:
    findings = [[claim.place, claim.cause, claim.confirmed] for claim in score.claims]
    return {"ok": score.ok, "findings": findings}


def read() -> dict[str, Answer]:
    return json.loads(PATH.read_text())


def write(answers: Mapping[str, Answer]) -> None:
    """A line for each case, so that a diff names the cases that changed."""
    lines = [f"{json.dumps(case)}: {json.dumps(answers[case])}" for case in sorted(answers)]
    write_atomically(PATH, "{\n" + ",\n".join(lines) + "\n}\n")


def changes(scores: Sequence[Score], golden: Mapping[str, Answer]) -> list[str]:
    return [
        f"{score.case.id}\n  was {json.dumps(golden.get(score.case.id))}"
        f"\n  now {json.dumps(answer(score))}"
        for score in scores
        if answer(score) != golden.get(score.case.id)
    ]


def tested_slice(cases: Sequence[Case]) -> list[Case]:
    """The quick cases, and a seeded draw of the other faulty ones from every family."""
    drawn = []
    for family in sorted({case.family for case in cases}):
        rest = [c for c in cases if c.family == family and c.faults and not c.quick]
        drawn += random.Random(family).sample(rest, DRAWN)
    return [case for case in cases if case.quick or case in drawn]
