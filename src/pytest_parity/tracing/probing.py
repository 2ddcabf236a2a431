"""Finds, from a few elements, which value of the reference a tensor is and how it is laid out."""

from __future__ import annotations

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from ..numerics.spread import SENTINEL
from ..numerics.tensors import Array
from .alignment import Alignment, Columns, Shape, alignments, windows
from .gathering import Gather
from .pairs import Link
from .reference import Live
from .trace import END, Trace, Value

SAMPLE = 128
# Drawn so that enough are left once padding and mask values are dropped.
DRAWN = 2048
# How many unpaired values of one shape are tried, after and before the last pair. Bounding them
# keeps the search linear in depth.
AHEAD = 24
BEHIND = 8
SOON = 2
# So close that there is no point in looking for a closer one.
CERTAIN = 1e-5
# Further apart than this, two tensors have too little in common to show their layout.
RELATED = 0.8


class Prober:
    def __init__(self, trace: Trace, live: Live) -> None:
        self.cursor = 0
        self.taken: set[Value] = set()
        self.gather: Gather | None = None  # the rows of the expert that is running
        self._trace, self._live = trace, live
        self._free: dict[Shape, list[int]] = defaultdict(list)
        for value in trace.values:
            if value.origin[2] != END:
                self._free[value.shape].append(value.index)
        self._fitting: dict[Shape, list[Shape]] = {}
        self._samples: dict[Link, tuple[tuple[Array, ...], Array]] = {}
        self._habits: dict[object, int] = {}  # how often, or when last, a layout agreed
        self._clock = itertools.count()

    def distance(self, link: Link, cand: Array) -> float:
        """The relative L2 distance, on a sample."""
        at, ours = self._sample(link)
        with np.errstate(all="ignore"):
            gap = link.alignment.theirs(cand)[at] - ours
            apart = math.sqrt(gap @ gap / (ours @ ours)) if gap.any() else 0.0
        return apart if apart == apart else math.inf

    def unlikeness(self, link: Link, cand: Array) -> float:
        """The same, but for a gain and an offset."""
        at, ours = self._sample(link)
        if ours.size < SAMPLE:  # so few values are alike by chance
            return 1.0
        with np.errstate(all="ignore"):
            likeness = float(np.corrcoef(ours, link.alignment.theirs(cand)[at])[0, 1])
        return math.sqrt(max(0.0, 1 - likeness**2)) if likeness == likeness else 1.0

    def nearest(self, links: Iterable[Link], cand: Array) -> tuple[Link | None, float]:
        best, least = None, math.inf
        for link in links:
            apart = self.distance(link, cand)
            if apart < least:
                best, least = link, apart
            if least <= CERTAIN:
                break
        return best, least

    def around(self, shape: Shape) -> Iterator[Link]:
        """Links to the unpaired values near the last pair that hold more than one number."""
        if shape not in self._fitting:
            self._fitting[shape] = [ours for ours in self._free if alignments(ours, shape)]
        ahead, behind = [], []
        for ours in self._fitting[shape]:
            free = self._free[ours]
            split = bisect.bisect_left(free, self.cursor)
            ahead += free[split : split + AHEAD]
            behind += free[max(0, split - BEHIND) : split]
        values, size = self._trace.values, math.prod(shape)
        whole = [index for index in ahead if values[index].size == size]
        for index in [*sorted(ahead), *sorted(behind, reverse=True)]:
            value = values[index]
            # The reference lengthens it too, as with a class token, so that is the counterpart.
            if value.size < size and any(0 < later - index <= SOON for later in whole):
                continue
            for link in self.links(value, shape):
                sample = self._sample(link)[1]
                if sample.any() and (sample.size == 1 or sample.min() < sample.max()):
                    yield link

    def links(
        self,
        value: Value,
        shape: Shape,
        ours: Columns | None = None,
        theirs: Columns | None = None,
        step: int | None = None,
    ) -> list[Link]:
        """Every way to lay one over the other. `step` also allows a window that starts there."""
        ref = value.shape if ours is None else (*value.shape[:-1], len(ours))
        shape = shape if theirs is None else (*shape[:-1], len(theirs))
        fits = [] if step is None else windows(ref, shape, step)
        fits += [] if step else alignments(ref, shape)
        gathered = self.gather and self.gather.over(ref, shape)
        if gathered:
            fits = [gathered, *(fit for fit in fits if not fit.crops)]
        if ours is not None or theirs is not None:
            fits = [replace(fit, ref_columns=ours, cand_columns=theirs) for fit in fits]
        return [Link(value, fit) for fit in fits]

    def habitual(self, links: list[Link]) -> Link | None:
        """For values too unlike to show their layout: the one that earlier pairs had."""
        if links and links[0].alignment.gathers:
            return links[0]
        for manner in (_exact_manner, _general_manner):
            met = [link for link in links if manner(link.alignment) in self._habits]
            if met:
                return max(met, key=lambda link: self._habits[manner(link.alignment)])
        # The first window of a sequence is believed only if its values agree.
        known = [link for link in links if not link.alignment.window or link.alignment.starts_late]
        return min(known, key=lambda link: link.alignment.crops, default=None)

    def take(self, link: Link, agrees: bool) -> None:
        value = link.value
        if value not in self.taken:
            self.taken.add(value)
            free = self._free[value.shape]
            del free[bisect.bisect_left(free, value.index)]
            self.cursor = value.index
        if agrees and not link.alignment.gathers:
            self.gather = None
            # Between two given shapes the commonest counts, since the latest may be the fault.
            exact = _exact_manner(link.alignment)
            self._habits[exact] = self._habits.get(exact, 0) + 1
            self._habits[_general_manner(link.alignment)] = next(self._clock)

    def _sample(self, link: Link) -> tuple[tuple[Array, ...], Array]:
        if link not in self._samples:
            ours, live = link.ours(), link.live(self._live)
            flat = np.arange(ours.size) if ours.size <= SAMPLE else (_DRAWS * ours.size).astype(int)
            if live is not None and ours.size > SAMPLE and live.flat[flat].sum() < SAMPLE:
                flat = np.flatnonzero(live)
                flat = flat[:: max(1, flat.size // DRAWN)]
            if live is None and flat.size > 2 * SAMPLE and ours.flat[flat[:SAMPLE]].any():
                flat = flat[: 2 * SAMPLE]
            at = np.unravel_index(flat, ours.shape)
            values = ours[at].astype(np.float64)
            usable = np.isfinite(values) if live is None else np.isfinite(values) & live[at]
            modest = usable & (np.abs(values) < SENTINEL)
            kept = np.flatnonzero(modest if modest.any() else usable)[: 2 * SAMPLE]
            self._samples[link] = tuple(axis[kept] for axis in at), values[kept]
        return self._samples[link]


_DRAWS = np.random.default_rng(0).random(DRAWN)


def _exact_manner(alignment: Alignment) -> object:
    return replace(alignment, ref_columns=None, cand_columns=None)


def _general_manner(alignment: Alignment) -> object:
    cuts = (alignment.ref_cut, alignment.cand_cut)
    return alignment.order, *(tuple(start for start, _ in cut) for cut in cuts)
