"""What every way of matching gives: pairs of tensors in one layout, and what is left."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from ...core.layouts import squeezed
from ...core.names import named_by, normal
from ...formats.checkpoint import Entry
from ..formulas.combined import FOLD, SUM
from .derived import extent_of, permuted

End = Literal["left", "right"]
ENDS: tuple[End, End] = ("left", "right")
OPPOSITE: dict[End, End] = {"left": "right", "right": "left"}

RESHAPED = "reshaped"
"""The flaw of a tensor that was reshaped where it should have been transposed."""
# So many first values tell nearly all tensors apart, and the rest need not be read.
HEAD = 64


@dataclass(frozen=True)
class TensorPair:
    """`left` and `right` hold their elements in the same order, unless their shapes differ."""

    left: Entry
    right: Entry
    how: tuple[str, ...] = ()
    """Any of renamed, transposed, reshaped, split, fused, tied, summed and weight norm."""
    by_name: bool = False
    flaw: str = ""
    """What gives this pair away: crossed, transposed, reshaped or interchangeable."""

    def at(self, end: End) -> Entry:
        return self.left if end == "left" else self.right

    @property
    def right_as_stored(self) -> Entry:
        """In its own layout, where it is read here in the left's."""
        return self.right.base or self.right

    @property
    def computed(self) -> bool:
        """Whether a side was worked out from several weights, and so carries a rounding."""
        return SUM in self.how or FOLD in self.how


def leaf_of(name: str) -> str:
    return normal(name).rpartition(".")[2]


def in_order(end: End, entry: Entry, opposite: Entry) -> tuple[Entry, Entry]:
    """Left and right, given the entry at one end and the entry opposite."""
    return (entry, opposite) if end == "left" else (opposite, entry)


def aligned(left: Entry, right: Entry, axes: tuple[int, ...]) -> TensorPair:
    """The pair of two entries whose elements agree in order once `right` has these axes."""
    moved_shape = tuple(right.shape[axis] for axis in axes)
    flaw = RESHAPED if _is_scrambled(left.shape, moved_shape) else ""
    return TensorPair(left, permuted(right, axes, left.shape), _how(left, right, axes), flaw=flaw)


def _how(left: Entry, right: Entry, axes: tuple[int, ...]) -> tuple[str, ...]:
    how = []
    if extent_of(left):
        how.append("split")
    if extent_of(right):
        how.append("fused")
    if not how and normal(left.name) != normal(right.name):
        how.append("renamed")
    long_axes = [axis for axis in axes if right.shape[axis] != 1]
    if long_axes != sorted(long_axes):
        how.append("transposed")
    if tuple(right.shape[axis] for axis in axes) != left.shape:
        how.append("reshaped")
    return tuple(how)


def _is_scrambled(left: tuple[int, ...], right: tuple[int, ...]) -> bool:
    """A reshape may split or merge axes. One that only reorders them scrambles the weight."""
    left, right = squeezed(left), squeezed(right)
    return left != right and sorted(left) == sorted(right)


@dataclass
class Matching:
    pairs: list[TensorPair] = field(default_factory=list)
    only_left: list[Entry] = field(default_factory=list)
    only_right: list[Entry] = field(default_factory=list)
    ruled_out: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.pairs) + len(self.only_left) + len(self.only_right)

    def unmatched(self, end: End) -> list[Entry]:
        """The list itself, and no copy."""
        return self.only_left if end == "left" else self.only_right

    def add(self, pair: TensorPair, *used: Entry) -> None:
        self.pairs.append(pair)
        self.discard(used)

    def discard(self, entries: Sequence[Entry]) -> None:
        gone = set(entries)
        for unmatched in (self.only_left, self.only_right):
            unmatched[:] = [entry for entry in unmatched if entry not in gone]

    def selected(self, include: Sequence[str] = (), ignore: Sequence[str] = ()) -> Matching:
        """A glob may name a pair by either of its names."""

        def is_kept(*entries: Entry) -> bool:
            if any(named_by(entry.name, ignore) for entry in entries):
                return False
            return not include or any(named_by(entry.name, include) for entry in entries)

        return Matching(
            [pair for pair in self.pairs if is_kept(pair.left, pair.right)],
            list(filter(is_kept, self.only_left)),
            list(filter(is_kept, self.only_right)),
        )
