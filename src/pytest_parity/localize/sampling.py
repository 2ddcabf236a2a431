"""Finds, from a few elements, which activation a tensor is and how it is laid out."""

from __future__ import annotations

import bisect
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..core.alignment import Alignment, Columns, alignments, windows
from ..core.layouts import Shape
from ..core.matches import Link
from ..core.taps import END
from ..core.tensors import Array
from ..core.thresholds import CERTAIN, SENTINEL
from ..core.trace import Activation, PaddingMasks, Trace
from .gathering import Gather
from .habits import Habits

SAMPLE = 128
# Drawn so that enough are left once padding and mask values are dropped.
DRAWN = 2048
# How many unmatched activations of one shape are tried, after and before the last match. Bounding
# them keeps the search linear in depth.
AHEAD = 24
BEHIND = 8
# Within so many activations, a longer one is taken to be the shorter with something added.
SOON = 2

_DRAWS = np.random.default_rng(0).random(DRAWN)


class _Elements(NamedTuple):
    """A sample of an activation."""

    at: tuple[Array, ...]  # the indices, by axis
    values: Array


class Sampler:
    def __init__(self, trace: Trace, masks: PaddingMasks) -> None:
        self.masks = masks
        self.cursor = 0  # the index of the activation that was matched last
        self.taken: set[Activation] = set()
        self.gather: Gather | None = None  # the rows of the expert that is running
        self.habits = Habits()
        self._trace = trace
        self._free: dict[Shape, list[int]] = defaultdict(list)  # the indices of those not taken
        for activation in trace.activations:
            if activation.tap.edge != END:
                self._free[activation.shape].append(activation.index)
        self._ref_shapes: dict[Shape, list[Shape]] = {}  # those that a shape can be laid over
        self._samples: dict[Link, _Elements] = {}

    def distance(self, link: Link, cand: Array) -> float:
        """The relative L2 distance, on a sample."""
        # Where a small tensor is equal, that is quicker to see than a sample is to draw.
        is_worth_a_look = link not in self._samples and cand.size <= DRAWN
        if is_worth_a_look and (link.ref() == link.alignment.of_cand(cand)).all():
            return 0.0
        at, ref = self._sample(link)
        with np.errstate(all="ignore"):
            error = link.alignment.of_cand(cand)[at] - ref
            if not error.any():
                return 0.0
            distance = math.sqrt(error @ error / (ref @ ref))
        return math.inf if math.isnan(distance) else distance

    def unlikeness(self, link: Link, cand: Array) -> float:
        """The distance that is left once a gain and an offset are fitted, from 0 to 1."""
        at, ref = self._sample(link)
        if ref.size < SAMPLE:  # so few values are alike by chance
            return 1.0
        with np.errstate(all="ignore"):
            correlation = float(np.corrcoef(ref, link.alignment.of_cand(cand)[at])[0, 1])
        if math.isnan(correlation):
            return 1.0
        return math.sqrt(max(0.0, 1 - correlation**2))

    def nearest(self, links: Iterable[Link], cand: Array) -> tuple[Link | None, float]:
        best, least = None, math.inf
        for link in links:
            distance = self.distance(link, cand)
            if distance < least:
                best, least = link, distance
            if least <= CERTAIN:
                break
        return best, least

    def around(self, shape: Shape) -> Iterator[Link]:
        """Links to the unmatched activations near the last match: first ahead, then behind."""
        ahead, behind = self._free_near_the_cursor(shape)
        activations, size = self._trace.activations, math.prod(shape)
        same_size = [index for index in ahead if activations[index].size == size]
        for index in [*ahead, *behind]:
            activation = activations[index]
            # The reference lengthens it too, as with a class token, so that is the counterpart.
            if activation.size < size and any(0 < later - index <= SOON for later in same_size):
                continue
            for link in self.links(activation, shape):
                if _is_telling(self._sample(link).values):
                    yield link

    def _free_near_the_cursor(self, shape: Shape) -> tuple[list[int], list[int]]:
        """The indices ahead and behind, each with the nearest first."""
        if shape not in self._ref_shapes:
            self._ref_shapes[shape] = [ref for ref in self._free if alignments(ref, shape)]
        ahead, behind = [], []
        for ref_shape in self._ref_shapes[shape]:
            free = self._free[ref_shape]
            split = bisect.bisect_left(free, self.cursor)
            ahead += free[split : split + AHEAD]
            behind += free[max(0, split - BEHIND) : split]
        return sorted(ahead), sorted(behind, reverse=True)

    def links(
        self,
        activation: Activation,
        shape: Shape,
        ref_columns: Columns | None = None,
        cand_columns: Columns | None = None,
        step: int | None = None,
    ) -> list[Link]:
        """Every way to lay one over the other. `step` also allows a window that starts there."""
        ref_shape = _narrowed(activation.shape, ref_columns)
        layouts = self._layouts(ref_shape, _narrowed(shape, cand_columns), step)
        if ref_columns is not None or cand_columns is not None:
            layouts = [
                replace(layout, ref_columns=ref_columns, cand_columns=cand_columns)
                for layout in layouts
            ]
        return [Link(activation, layout) for layout in layouts]

    def _layouts(self, ref: Shape, cand: Shape, step: int | None) -> list[Alignment]:
        layouts: list[Alignment] = []
        if step is not None:
            layouts += windows(ref, cand, step)
        if not step:  # past the first step, it can only be a window
            layouts += alignments(ref, cand)
        gathered = self.gather.over(ref, cand) if self.gather else None
        if gathered is None:
            return layouts
        # An expert's rows are known, so a crop of them could fit only by chance.
        return [gathered, *(layout for layout in layouts if not layout.crops)]

    def take(self, link: Link, agrees: bool) -> None:
        """Notes a match."""
        activation = link.activation
        if activation not in self.taken:
            self.taken.add(activation)
            free = self._free[activation.shape]
            del free[bisect.bisect_left(free, activation.index)]
            self.cursor = activation.index
        if agrees and not link.alignment.gathers:
            self.gather = None  # the expert has returned
            self.habits.note(link.alignment)

    def _sample(self, link: Link) -> _Elements:
        if link not in self._samples:
            self._samples[link] = _sample_of(link.ref(), link.mask(self.masks))
        return self._samples[link]


def _narrowed(shape: Shape, columns: Columns | None) -> Shape:
    return shape if columns is None else (*shape[:-1], len(columns))


def _is_telling(values: Array) -> bool:
    """Zeros, such as a first state, and other constants are equal by no merit of their own."""
    if not values.any():
        return False
    return bool(values.size == 1 or values.min() < values.max())


def _sample_of(ref: Array, mask: Array | None) -> _Elements:
    at = np.unravel_index(_drawn_from(ref, mask), ref.shape)
    values = ref[at].astype(np.float64)
    usable = np.isfinite(values)
    if mask is not None:
        usable = usable & mask[at]
    # The fill of an attention mask would swamp the distance, so it counts only if there is no more.
    modest = usable & (np.abs(values) < SENTINEL)
    kept = np.flatnonzero(modest if modest.any() else usable)[: 2 * SAMPLE]
    return _Elements(tuple(axis[kept] for axis in at), values[kept])


def _drawn_from(ref: Array, mask: Array | None) -> Array:
    """Flat indices, among which enough are not padding."""
    if ref.size <= SAMPLE:
        return np.arange(ref.size)
    drawn: Array = (_DRAWS * ref.size).astype(int)
    if mask is None:
        # With no padding the first few will do, unless the tensor is nearly all zeros.
        return drawn[: 2 * SAMPLE] if ref.flat[drawn[:SAMPLE]].any() else drawn
    if mask.flat[drawn].sum() >= SAMPLE:
        return drawn
    real = np.flatnonzero(mask)
    return real[:: max(1, real.size // DRAWN)]
