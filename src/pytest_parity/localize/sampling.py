"""Finds, from a few elements, which activation a tensor is and how it is laid out."""

from __future__ import annotations

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from ..core.alignment import Alignment, Columns, alignments, windows
from ..core.layouts import Shape
from ..core.matches import Link
from ..core.relative_error import SENTINEL
from ..core.taps import END
from ..core.tensors import Array
from ..core.thresholds import CERTAIN
from ..core.trace import Activation, PaddingMasks, Trace
from .gathering import Gather

SAMPLE = 128
# Drawn so that enough are left once padding and mask values are dropped.
DRAWN = 2048
# How many unpaired values of one shape are tried, after and before the last pair. Bounding them
# keeps the search linear in depth.
AHEAD = 24
BEHIND = 8
SOON = 2


class Sampler:
    def __init__(self, trace: Trace, masks: PaddingMasks) -> None:
        self.cursor = 0
        self.taken: set[Activation] = set()
        self.gather: Gather | None = None  # the rows of the expert that is running
        self._trace, self.masks = trace, masks
        self._free: dict[Shape, list[int]] = defaultdict(list)
        for activation in trace.activations:
            if activation.tap.edge != END:
                self._free[activation.shape].append(activation.index)
        self._fitting: dict[Shape, list[Shape]] = {}
        self._samples: dict[Link, tuple[tuple[Array, ...], Array]] = {}
        self._habits: dict[object, int] = {}  # how often, or when last, a layout agreed
        self._clock = itertools.count()

    def distance(self, link: Link, cand: Array) -> float:
        """The relative L2 distance, on a sample."""
        first = link not in self._samples and cand.size <= DRAWN
        if first and (link.ref() == link.alignment.of_cand(cand)).all():
            return 0.0  # which is quicker to see than a sample is to draw
        at, ref = self._sample(link)
        with np.errstate(all="ignore"):
            gap = link.alignment.of_cand(cand)[at] - ref
            apart = math.sqrt(gap @ gap / (ref @ ref)) if gap.any() else 0.0
        return apart if apart == apart else math.inf

    def unlikeness(self, link: Link, cand: Array) -> float:
        """The same, but for a gain and an offset."""
        at, ref = self._sample(link)
        if ref.size < SAMPLE:  # so few values are alike by chance
            return 1.0
        with np.errstate(all="ignore"):
            likeness = float(np.corrcoef(ref, link.alignment.of_cand(cand)[at])[0, 1])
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
            self._fitting[shape] = [ref for ref in self._free if alignments(ref, shape)]
        ahead, behind = [], []
        for ref in self._fitting[shape]:
            free = self._free[ref]
            split = bisect.bisect_left(free, self.cursor)
            ahead += free[split : split + AHEAD]
            behind += free[max(0, split - BEHIND) : split]
        known, size = self._trace.activations, math.prod(shape)
        whole = [index for index in ahead if known[index].size == size]
        for index in [*sorted(ahead), *sorted(behind, reverse=True)]:
            activation = known[index]
            # The reference lengthens it too, as with a class token, so that is the counterpart.
            if activation.size < size and any(0 < later - index <= SOON for later in whole):
                continue
            for link in self.links(activation, shape):
                sample = self._sample(link)[1]
                if sample.any() and (sample.size == 1 or sample.min() < sample.max()):
                    yield link

    def links(
        self,
        activation: Activation,
        shape: Shape,
        ref_columns: Columns | None = None,
        cand_columns: Columns | None = None,
        step: int | None = None,
    ) -> list[Link]:
        """Every way to lay one over the other. `step` also allows a window that starts there."""
        ref = (
            activation.shape if ref_columns is None else (*activation.shape[:-1], len(ref_columns))
        )
        shape = shape if cand_columns is None else (*shape[:-1], len(cand_columns))
        fits = [] if step is None else windows(ref, shape, step)
        fits += [] if step else alignments(ref, shape)
        gathered = self.gather and self.gather.over(ref, shape)
        if gathered:
            fits = [gathered, *(fit for fit in fits if not fit.crops)]
        if ref_columns is not None or cand_columns is not None:
            fits = [
                replace(fit, ref_columns=ref_columns, cand_columns=cand_columns) for fit in fits
            ]
        return [Link(activation, fit) for fit in fits]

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
        activation = link.activation
        if activation not in self.taken:
            self.taken.add(activation)
            free = self._free[activation.shape]
            del free[bisect.bisect_left(free, activation.index)]
            self.cursor = activation.index
        if agrees and not link.alignment.gathers:
            self.gather = None
            # Between two given shapes the commonest counts, since the latest may be the fault.
            exact = _exact_manner(link.alignment)
            self._habits[exact] = self._habits.get(exact, 0) + 1
            self._habits[_general_manner(link.alignment)] = next(self._clock)

    def _sample(self, link: Link) -> tuple[tuple[Array, ...], Array]:
        if link not in self._samples:
            ref, mask = link.ref(), link.mask(self.masks)
            flat = np.arange(ref.size) if ref.size <= SAMPLE else (_DRAWS * ref.size).astype(int)
            if mask is not None and ref.size > SAMPLE and mask.flat[flat].sum() < SAMPLE:
                flat = np.flatnonzero(mask)
                flat = flat[:: max(1, flat.size // DRAWN)]
            if mask is None and flat.size > 2 * SAMPLE and ref.flat[flat[:SAMPLE]].any():
                flat = flat[: 2 * SAMPLE]
            at = np.unravel_index(flat, ref.shape)
            values = ref[at].astype(np.float64)
            usable = np.isfinite(values) if mask is None else np.isfinite(values) & mask[at]
            modest = usable & (np.abs(values) < SENTINEL)
            kept = np.flatnonzero(modest if modest.any() else usable)[: 2 * SAMPLE]
            self._samples[link] = tuple(axis[kept] for axis in at), values[kept]
        return self._samples[link]


_DRAWS = np.random.default_rng(0).random(DRAWN)


def _exact_manner(alignment: Alignment) -> object:
    if alignment.ref_columns is None and alignment.cand_columns is None:
        return alignment
    return replace(alignment, ref_columns=None, cand_columns=None)


def _general_manner(alignment: Alignment) -> object:
    cuts = (alignment.ref_cut, alignment.cand_cut)
    return alignment.order, *(tuple(start for start, _ in cut) for cut in cuts)
