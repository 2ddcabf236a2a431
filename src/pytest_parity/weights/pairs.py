"""What every way of matching gives: pairs of tensors in one layout, and what is left."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from ..core.names import named_by
from ..formats.checkpoint import Entry
from .transforms import FOLD, SUM

RESHAPED = "reshaped"
"""The flaw of a tensor that was reshaped where it should have been transposed."""


@dataclass(frozen=True)
class Pair:
    """`left` and `right` hold their elements in the same order, unless their shapes differ."""

    left: Entry
    right: Entry
    how: tuple[str, ...] = ()
    """Any of renamed, transposed, reshaped, split, fused, tied, summed and weight norm."""
    by_name: bool = False
    flaw: str = ""
    """What gives this pair away: crossed, transposed, reshaped or interchangeable."""

    @property
    def computed(self) -> bool:
        """Whether a side was worked out from several weights, and so carries a rounding."""
        return SUM in self.how or FOLD in self.how


@dataclass
class Matching:
    pairs: list[Pair] = field(default_factory=list)
    only_left: list[Entry] = field(default_factory=list)
    only_right: list[Entry] = field(default_factory=list)
    ruled_out: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.pairs) + len(self.only_left) + len(self.only_right)

    def selected(self, include: Sequence[str] = (), ignore: Sequence[str] = ()) -> Matching:
        """A glob may name a pair by either of its names."""

        def kept(*entries: Entry) -> bool:
            return not any(named_by(entry.name, ignore) for entry in entries) and (
                not include or any(named_by(entry.name, include) for entry in entries)
            )

        return Matching(
            [pair for pair in self.pairs if kept(pair.left, pair.right)],
            list(filter(kept, self.only_left)),
            list(filter(kept, self.only_right)),
        )
