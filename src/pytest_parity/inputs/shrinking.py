"""From a variation on which two sides differ to a smaller one on which they still do."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from ..phrases import count
from .clues import Clues
from .fields import Axis, Given
from .variations import Variation

# With fewer positions than this, many faults look alike, and their causes do not show.
TELLING = 4


class Shrinker:
    """`differs` gives None for an input that cannot be judged. It may raise, to end the work."""

    def __init__(
        self, failing: Variation, given: Given, clues: Clues, differs: Callable[..., bool | None]
    ) -> None:
        self.smallest, self.boundary = failing, ""
        self._given, self._clues, self._differs = given, clues, differs

    def run(self) -> None:
        while next(filter(self._keep, self._simpler(self.smallest)), None):
            pass
        for axis in self._given.axes:
            sized = axis in dict(self.smallest.sizes) or self.smallest == Variation()
            if sized and axis.main.role != "image" and not self.boundary:
                self._shorten(axis)

    def _keep(self, variation: Variation) -> bool:
        if self._differs(variation):
            self.smallest = variation
        return self.smallest is variation

    def _simpler(self, now: Variation) -> Iterator[Variation]:
        if now.padding:
            yield replace(now, padding=None)
            if now.sizes:
                yield replace(now, sizes=())
            if now.padding.amount is None:
                yield replace(now, rows=2, padding=replace(now.padding, amount=1))
        for rows in range(2 if now.padding else 1, min(now.rows, 3)):
            yield replace(now, rows=rows)
        for field, ids in now.ids:
            for half in (ids[: len(ids) // 2], ids[len(ids) // 2 :]) if len(ids) > 1 else ():
                yield replace(now, ids=((field, half),))
        for size in now.sizes if len(now.sizes) > 1 else ():
            yield replace(now, sizes=(size,))

    def _shorten(self, axis: Axis) -> None:
        """By halving, after the lengths that the models name."""
        start = self.smallest
        bad = start.size(axis)
        good = axis.size if bad > axis.size else TELLING
        if bad <= good or self._differs(start.resized(axis, good)) is not False:
            return
        named = [each.value + step for each in self._clues.lengths for step in (0, 1, -1)]
        while bad - good > 1:
            self.boundary = f"agrees at {count(good, axis.unit)}, differs at {bad:,}"
            size = next((each for each in named if good < each < bad), (good + bad) // 2)
            verdict = self._differs(start.resized(axis, size))
            if verdict is None:
                return
            good, bad = (good, size) if verdict else (size, bad)
            self.smallest = start.resized(axis, bad)
        self.boundary = f"agrees up to {count(good, axis.unit)}, differs from {bad:,}"
