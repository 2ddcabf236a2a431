"""`transfer` with no rules, between the models of different libraries."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.conversions.pair import converted
from benchmarks.conversions.pairs import PAIRS
from benchmarks.score.draw import Draw
from benchmarks.score.outcomes import FALSE_PASS, Outcome

DRAWN = 8
LIBRARIES = str(Path(__file__).parents[3] / ".envs" / "libraries")
FLAWS = {"converted": [], "refused": ["refused"], "WRONG": [FALSE_PASS]}


def cases(draw: Draw) -> dict[str, list[str]]:
    return {pair: ["transfer"] for pair in draw.sample(PAIRS, DRAWN)}


def score(pair: str, names: list[str]) -> Iterator[Outcome]:
    # Only in this part's processes: transformers acts otherwise when it finds these packages.
    if LIBRARIES not in sys.path:
        sys.path.insert(0, LIBRARIES)
    verdict, report = converted(PAIRS[pair]())
    yield Outcome(FLAWS[verdict], report=report)
