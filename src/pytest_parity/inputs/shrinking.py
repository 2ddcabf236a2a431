"""From a variation on which two sides differ to a smaller one on which they still do."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from ..core.settings import Length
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
        while simpler := self._simpler_that_differs():
            self.smallest = simpler
        for axis in self._given.axes:
            if self._may_shorten(axis) and not self.boundary:
                self._shorten(axis)

    def _simpler_that_differs(self) -> Variation | None:
        return next(filter(self._differs, _simpler(self.smallest)), None)

    def _may_shorten(self, axis: Axis) -> bool:
        """The axis was resized, or there is nothing else left to take out."""
        if axis.main.role == "image":
            return False
        return axis in dict(self.smallest.sizes) or self.smallest == Variation()

    def _shorten(self, axis: Axis) -> None:
        """Closes in on the first length that differs."""
        start = self.smallest
        bad = start.size(axis)
        good = axis.size if bad > axis.size else TELLING
        if bad <= good or self._differs(start.resized(axis, good)) is not False:
            return
        while bad - good > 1:
            # This stands if the work ends early.
            self.boundary = f"agrees at {count(good, axis.unit)}, differs at {bad:,}"
            size = size_between(good, bad, self._clues.lengths)
            differs = self._differs(start.resized(axis, size))
            if differs is None:
                return
            if differs:
                bad = size
            else:
                good = size
            self.smallest = start.resized(axis, bad)
        self.boundary = boundary(good, bad, axis.unit)


def size_between(good: int, bad: int, named: Iterable[Length]) -> int:
    """At or beside a length that the models name, such as a window, or else halfway."""
    for length in named:
        for size in (length.value, length.value + 1, length.value - 1):
            if good < size < bad:
                return size
    return (good + bad) // 2


def boundary(good: int, bad: int, unit: str) -> str:
    return f"agrees up to {count(good, unit)}, differs from {bad:,}"


def _simpler(variation: Variation) -> Iterator[Variation]:
    """Each with one thing less."""
    padding = variation.padding
    if padding:
        yield replace(variation, padding=None)
        if variation.sizes:
            yield replace(variation, sizes=())
        if padding.amount is None:
            yield replace(variation, rows=2, padding=replace(padding, amount=1))
    fewest_rows = 2 if padding else 1  # the first row is never padded
    for rows in range(fewest_rows, min(variation.rows, 3)):
        yield replace(variation, rows=rows)
    for field, ids in variation.ids:
        if len(ids) > 1:
            middle = len(ids) // 2
            yield replace(variation, ids=((field, ids[:middle]),))
            yield replace(variation, ids=((field, ids[middle:]),))
    if len(variation.sizes) > 1:
        for size in variation.sizes:
            yield replace(variation, sizes=(size,))
