"""`bisect` on ports in which both sides are other people's code. Those set aside are left out."""

from __future__ import annotations

from collections.abc import Iterator

from benchmarks.independent import catalogue
from benchmarks.independent.scoring import bisected, flaws_of, tally
from benchmarks.score.draw import Draw
from benchmarks.score.outcomes import Outcome

# Of each pair, beside its plain correct port.
DRAWN = 2


def cases(draw: Draw) -> dict[str, list[str]]:
    chosen = {}
    # The Flax pairs of `further` go first: one in `wild` sets a mesh for its whole process.
    for pair in catalogue.pairs(("further", "wild")):
        others = [name for name in catalogue.builders(pair) if name != "clean-port"]
        chosen[pair] = ["clean-port", *draw.sample(others, DRAWN, pair)]
    return chosen


def score(pair: str, names: list[str]) -> Iterator[Outcome]:
    catalogue.use_libraries()
    for name in names:
        case = catalogue.builders(pair)[name]()
        check = bisected(case)
        yield Outcome(flaws_of(tally(case, check)), report=str(check))
