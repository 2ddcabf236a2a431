"""The ways in which a tensor of the candidate may hold the values of one of the reference."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from .layouts import Cut, Shape, crop, regroups, slices, splits, squeezed, transposes
from .tensors import Array
from .thresholds import COLUMN_MATCH

Columns = range | tuple[int, ...]

# Padding to a multiple, or for a kernel, adds no more than this to an axis.
MAX_PADDING = 16
MAX_BANDS = 4
# Rows enough to tell columns apart, and the share of a column's length that counts as a match.
COLUMN_ROWS = 48
MAX_COLUMN_PAIRS = 1 << 26


@dataclass(frozen=True)
class Alignment:
    """Each side takes columns of its last axis, is reshaped and is cut. The candidate is turned."""

    ref_shape: Shape
    cand_shape: Shape
    order: tuple[int, ...]
    ref_cut: Cut = ()
    cand_cut: Cut = ()
    ref_columns: Columns | None = None
    cand_columns: Columns | None = None
    window: bool = False  # the cut is the next few steps of a sequence
    # In the place of a cut: the rows of the tokens that both sides gave to an expert.
    ref_rows: tuple[int, ...] | None = None
    cand_rows: tuple[int, ...] | None = None

    def of_ref(self, ref: Array) -> Array:
        cut = _take(ref, self.ref_columns).reshape(self.ref_shape)[slices(self.ref_cut)]
        return cut if self.ref_rows is None else cut[list(self.ref_rows)]

    def of_cand(self, cand: Array) -> Array:
        turned = self._turn(_take(cand, self.cand_columns))
        return turned if self.cand_rows is None else turned[list(self.cand_rows)]

    def put(self, cand: Array, values: Array, where: Array | None) -> None:
        """Write `values`, shaped as `of_ref` gives them, into a contiguous `cand`."""
        band = np.ascontiguousarray(_take(cand, self.cand_columns))
        turned = self._turn(band)
        rows = turned if self.cand_rows is None else turned[list(self.cand_rows)]
        np.copyto(rows, values, where=True if where is None else where)
        if self.cand_rows is not None:
            turned[list(self.cand_rows)] = rows
        if self.cand_columns is not None:
            cand[..., _index(self.cand_columns)] = band

    def whole(self, ref: Array, shape: Shape) -> Array:
        """`ref` as the candidate would hold it, for an alignment that covers all of that."""
        return self.of_ref(ref).transpose(np.argsort(self.order)).reshape(shape)

    @property
    def covers_candidate(self) -> bool:
        return self.cand_columns is None and self.cand_rows is None and not self.cand_cut

    @property
    def gathers(self) -> bool:
        return self.ref_rows is not None

    @property
    def crops(self) -> bool:
        return bool(self.ref_cut or self.cand_cut)

    @property
    def cut_end(self) -> int:
        """Where the cut of the reference stops, if it is on one axis."""
        stops = [b for (a, b), length in zip(self.ref_cut, self.ref_shape) if b - a < length]
        return stops[0] if len(stops) == 1 else 0

    @property
    def starts_late(self) -> bool:
        return any(start for start, _ in self.ref_cut)

    def _turn(self, band: Array) -> Array:
        return band.reshape(self.cand_shape).transpose(self.order)[slices(self.cand_cut)]


def _index(columns: Columns) -> slice | list[int]:
    return slice(columns.start, columns.stop) if isinstance(columns, range) else list(columns)


def _take(array: Array, columns: Columns | None) -> Array:
    return array if columns is None else array[..., _index(columns)]


@lru_cache(maxsize=1 << 16)
def alignments(ref: Shape, cand: Shape) -> tuple[Alignment, ...]:
    """Every transpose, reshape and crop that fits, the plainest first."""
    ref, cand = squeezed(ref), squeezed(cand)
    if math.prod(ref) == math.prod(cand):
        return tuple(dict.fromkeys(_rearrangements(ref, cand)))
    return tuple(dict.fromkeys(_crops(ref, cand)))


def _rearrangements(ref: Shape, cand: Shape) -> Iterator[Alignment]:
    straight = Alignment(ref, ref, tuple(range(len(ref))))
    if regroups(ref, cand):
        yield straight
    for order, turned in transposes(cand):
        if order != tuple(sorted(order)) and splits(turned, ref):
            yield Alignment(turned, cand, order)
    for order, turned in transposes(ref):
        if len(ref) > len(cand) and order != tuple(sorted(order)) and splits(turned, cand):
            yield Alignment(ref, turned, tuple(map(int, np.argsort(order))))
    if sorted(ref) != sorted(cand):  # a reshape that only swaps lengths is a mistaken transpose
        yield straight


def _crops(ref: Shape, cand: Shape) -> Iterator[Alignment]:
    if len(ref) != len(cand):
        return
    for order, turned in transposes(cand):
        gaps = [abs(a - b) for a, b in zip(ref, turned)]
        common = tuple(map(min, ref, turned))
        slight = all(gap <= min(MAX_PADDING, keep) for gap, keep in zip(gaps, common))
        if slight and sum(gap > 0 for gap in gaps) <= min(2, len(ref) - 1):
            for share in (0, 1, 0.5):  # of the surplus that comes first
                cuts = (crop(shape, common, share) for shape in (ref, turned))
                yield Alignment(ref, cand, order, *cuts)  # type: ignore[arg-type]


def windows(ref: Shape, cand: Shape, start: int) -> list[Alignment]:
    """For a candidate that takes a few steps at a time where the reference takes them all."""
    shapes = (
        [cand] if len(cand) == len(ref) else [(*cand[:a], 1, *cand[a:]) for a in range(len(cand))]
    )
    found = []
    for shape in shapes:
        axes = [axis for axis, (a, b) in enumerate(zip(ref, shape)) if a != b]
        if len(shape) == len(ref) and len(axes) == 1 and axes[0] < len(ref) - 1:
            cut = [(0, length) for length in ref]
            cut[axes[0]] = start, start + shape[axes[0]]
            if cut[axes[0]][1] <= ref[axes[0]]:
                order = tuple(range(len(ref)))
                found.append(Alignment(ref, shape, order, tuple(cut), window=True))
    return found


def bands(total: int, width: int) -> list[range]:
    """Where one part may lie in a fused axis. Grouped keys and values are narrower than queries."""
    starts = {k * width for k in range(MAX_BANDS)} | {
        total - k * width for k in range(1, MAX_BANDS)
    }
    return [range(s, s + width) for s in sorted(starts) if 0 <= s <= total - width]


def match_columns(ref: Array, cand: Array, mask: Array | None) -> Alignment | None:
    """The alignment under which each channel of the narrower side is some channel of the other."""
    if min(ref.ndim, cand.ndim) < 1 or ref.shape[-1] * cand.shape[-1] > MAX_COLUMN_PAIRS:
        return None
    counts = np.arange(ref.size // ref.shape[-1]).reshape(ref.shape[:-1])
    cand_counts = np.arange(cand.size // cand.shape[-1]).reshape(cand.shape[:-1])
    for rows in alignments(counts.shape, cand_counts.shape):
        ref_rows, cand_rows = rows.of_ref(counts).reshape(-1), rows.of_cand(cand_counts).reshape(-1)
        usable = np.arange(ref_rows.size)
        if mask is not None:
            usable = usable[mask.reshape(-1, ref.shape[-1])[ref_rows].all(axis=1)]
        usable = usable[:: max(1, usable.size // COLUMN_ROWS)]
        r = ref.reshape(-1, ref.shape[-1])[ref_rows[usable]].astype(np.float64)
        c = cand.reshape(-1, cand.shape[-1])[cand_rows[usable]].astype(np.float64)
        narrow_cand = c.shape[1] <= r.shape[1]
        columns = _nearest(c, r) if narrow_cand else _nearest(r, c)
        if columns is not None:
            width = len(columns)
            return Alignment(
                (*rows.ref_shape, width),
                (*rows.cand_shape, width),
                (*rows.order, len(rows.order)),
                (*rows.ref_cut, (0, width)) if rows.ref_cut else (),
                (*rows.cand_cut, (0, width)) if rows.cand_cut else (),
                columns if narrow_cand else None,
                None if narrow_cand else columns,
            )
    return None


def _nearest(narrow: Array, wide: Array) -> tuple[int, ...] | None:
    """For each column of `narrow`, its own column of `wide`, if all have one."""
    if not narrow.size or not (np.isfinite(narrow).all() and np.isfinite(wide).all()):
        return None
    if len(narrow) < COLUMN_ROWS and narrow.shape == wide.shape:
        # So few rows leave near ties, which pairing by rank resolves.
        nearest = np.empty(narrow.shape[1], int)
        mix = np.random.default_rng(0).uniform(1, 2, len(narrow))
        nearest[np.argsort(mix @ narrow, kind="stable")] = np.argsort(mix @ wide, kind="stable")
        if np.abs(narrow - wide[:, nearest]).max() <= 1e-4 * np.abs(wide).max():
            return tuple(nearest.tolist())
    nearest = ((wide * wide).sum(axis=0) - 2 * narrow.T @ wide).argmin(axis=1)
    apart = np.linalg.norm(narrow - wide[:, nearest], axis=0)
    close = (apart <= COLUMN_MATCH * np.linalg.norm(narrow, axis=0)).all()
    return tuple(nearest.tolist()) if close and len(set(nearest.tolist())) == len(nearest) else None
