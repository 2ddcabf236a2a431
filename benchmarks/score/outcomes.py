"""What came of a case, and whether that is worse than what is stored."""

from __future__ import annotations

import json
from collections import Counter
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

FALSE_PASS = "false pass"
FALSE_ALARM = "false alarm"
CRASH = "crash"
WRONG_VERDICTS = {FALSE_PASS, FALSE_ALARM, CRASH}

UNSURE = "unsure"
MISPLACED = "misplaced"
UNCONFIRMED = "unconfirmed"
# The case has no certain answer. It is a flaw so that a case cannot drop out of the net unseen.
UNFIT = "unfit"


@dataclass(frozen=True)
class Outcome:
    """`flaws` are the ways in which the answer falls short of the known one, if any.

    `facts` are what was reported, such as places and gaps, and `runs` counts the runs of each side.
    None of them is a measured error, which would differ between processors.
    """

    flaws: list[str] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)
    runs: dict[str, int] = field(default_factory=dict)
    report: str = field(default="", compare=False)  # to be read, and never stored

    @property
    def has_wrong_verdict(self) -> bool:
        return not WRONG_VERDICTS.isdisjoint(self.flaws)

    def as_stored(self) -> dict[str, Any]:
        fields = {"flaws": self.flaws, "facts": self.facts, "runs": self.runs}
        return {name: value for name, value in fields.items() if value}

    def __str__(self) -> str:
        words = [", ".join(self.flaws) or "right"]
        for details in (self.facts, self.runs):
            if details:
                words.append(json.dumps(details))
        return "  ".join(words)


class Trend(Enum):
    WORSE = "WORSE"
    CHANGED = "CHANGED"  # other facts, and nothing to say whether they are better
    BETTER = "better"
    SAME = "as stored"
    NEW = "not stored"

    @property
    def fails(self) -> bool:
        return self in (Trend.WORSE, Trend.CHANGED)


def trend(stored: Outcome | None, now: Outcome) -> Trend:
    if stored is None:
        return Trend.WORSE if now.has_wrong_verdict else Trend.NEW
    # A wrong verdict hides the lesser flaws: a fault that passed had no place to get wrong.
    if stored.has_wrong_verdict and not now.has_wrong_verdict and UNFIT not in now.flaws:
        return Trend.BETTER
    if Counter(now.flaws) - Counter(stored.flaws):
        return Trend.WORSE
    if any(count > stored.runs.get(side, 0) for side, count in now.runs.items()):
        return Trend.WORSE
    if len(now.flaws) < len(stored.flaws):
        return Trend.BETTER
    if now.facts != stored.facts:
        return Trend.CHANGED
    if now.runs != stored.runs:
        return Trend.BETTER
    return Trend.SAME
