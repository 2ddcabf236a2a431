"""A tensor of the candidate with its counterpart: how far apart they are, and the anchor."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..frameworks.protocol import Sighting
from ..numerics.spans import BLOCK, spans
from ..numerics.spread import Spread, spread
from ..numerics.tensors import Array, Tensor
from .alignment import Alignment
from .reference import Live
from .trace import Value

# Idle elements that differ this much more than the others follow another convention.
OWN_FILLING = 16


@dataclass(frozen=True)
class Link:
    value: Value
    alignment: Alignment

    def ours(self) -> Array:
        return self.alignment.ours(self.value.kept.get())

    def live(self, live: Live) -> Array | None:
        mask = live.get(self.value.index)
        return (
            None if mask is None else self.alignment.ours(np.broadcast_to(mask, self.value.shape))
        )

    def has_idle(self, live: Live) -> bool:
        mask = self.live(live)
        return mask is not None and not mask.all()

    def counted(self, cand: Array, live: Live) -> Array | None:
        """The elements that are judged. No mask stops a NaN, so it is never idle."""
        mask = self.live(live)
        if mask is None or not np.isnan(cand.max()):
            return mask
        counted: Array = mask | np.isnan(self.alignment.theirs(cand))
        return counted

    def overwritten(self, cand: Array, live: Live) -> Array | None:
        """The elements to anchor: all, unless the candidate fills the idle ones in its own way."""
        mask = self.counted(cand, live)
        if mask is None:
            return None
        ours, theirs, widest = self.ours(), self.alignment.theirs(cand), np.zeros(2)
        with np.errstate(all="ignore"):
            for _, part in spans(ours.shape, BLOCK):
                gap = np.abs(theirs[part] - ours[part])
                widest = np.maximum(widest, (gap.max(), gap.max(where=mask[part], initial=0)))
        return None if widest[0] <= OWN_FILLING * widest[1] else mask

    def error(self, cand: Array, live: Live) -> Spread:
        return self._spread(self.ours(), cand, live)

    def between(self, first: Array, second: Array, live: Live) -> Spread:
        """How far apart two runs of the candidate are."""
        return self._spread(self.alignment.theirs(first), second, live)

    def _spread(self, expected: Array, cand: Array, live: Live) -> Spread:
        parts: list[Any] = [expected, self.alignment.theirs(cand), self.counted(cand, live)]
        if parts[0].size == self.value.size:  # rows as the noise was measured
            parts = [part if part is None else part.reshape(self.value.shape) for part in parts]
        return spread(Tensor.of(parts[0]), Tensor.of(parts[1], parts[0].dtype.name), parts[2])


@dataclass(frozen=True)
class Birth:
    """Where a tensor of the candidate was first seen."""

    sighting: Sighting
    enclosing: str  # the layer whose own code was running just before


@dataclass(frozen=True, eq=False)
class Pair:
    sighting: Sighting  # where it is anchored
    born: Sighting  # where this very tensor was first seen
    birth: Birth  # where its values were, if it only rearranges an earlier tensor
    shape: tuple[int, ...]
    links: tuple[Link, ...]  # several, if the candidate fused what the reference keeps apart
    partner: str | None = None  # the reference's layer, if it was paired by weights or name
    plain: tuple[Link, ...] = ()  # the links without the reordering of channels, if there is one
    # The layer's input and its partner's, if those are different values of the reference.
    gap: tuple[Value, Value] | None = None

    def errors(self, cand: Array, live: Live) -> tuple[Spread, ...]:
        return tuple(link.error(cand, live) for link in self.links)

    def is_settled(self, live: Live) -> bool:
        """Whether the anchor owes nothing to the candidate's own values."""
        first = self.links[0]
        return first.alignment.covers_candidate and not first.has_idle(live)

    def settled(self) -> Array:
        return self.links[0].alignment.whole(self.links[0].value.kept.get(), self.shape)

    def anchor(self, cand: Array, live: Live, links: tuple[Link, ...] = ()) -> Array:
        """The reference's values in the candidate's layout."""
        links = links or self.links
        first, masks = links[0], [link.overwritten(cand, live) for link in links]
        if first.alignment.covers_candidate and masks[0] is None:
            return first.alignment.whole(first.value.kept.get(), cand.shape)
        anchored = np.array(cand, order="C", ndmin=1)
        for link, mask in zip(links, masks):
            link.alignment.put(anchored, link.ours(), mask)
        return anchored.reshape(cand.shape)


def wholly_anchored(pairs: Iterable[Pair]) -> frozenset[int]:
    """The values of which the candidate takes every column.

    Where it takes only some, as the queries of a fused projection, the rounding of the others
    reaches the places that follow, and is part of their noise.
    """
    columns: dict[Value, set[int]] = defaultdict(set)
    whole = set()
    for link in (link for pair in pairs for link in pair.links):
        if link.alignment.ref_columns is None:
            whole.add(link.value.index)
        else:
            columns[link.value].update(link.alignment.ref_columns)
    return frozenset(whole | {v.index for v, taken in columns.items() if len(taken) == v.shape[-1]})
