"""The ways in which a tensor of the candidate may hold the values of one of the reference."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from .layouts import CROP_SHARES, Cut, Shape, crop, regroups, slices, splits, squeezed, transposes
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
        if _differ_by_padding(ref, turned):
            common = tuple(map(min, ref, turned))
            for share in CROP_SHARES:
                ref_cut, cand_cut = crop(ref, common, share), crop(turned, common, share)
                yield Alignment(ref, cand, order, ref_cut, cand_cut)


def _differ_by_padding(ref: Shape, cand: Shape) -> bool:
    """Only slightly, and on one or two axes, but not on all."""
    unequal = [(a, b) for a, b in zip(ref, cand) if a != b]
    is_slight = all(abs(a - b) <= min(MAX_PADDING, a, b) for a, b in unequal)
    return is_slight and len(unequal) <= min(2, len(ref) - 1)


def windows(ref: Shape, cand: Shape, start: int) -> list[Alignment]:
    """For a candidate that takes a few steps at a time where the reference takes them all."""
    if len(cand) == len(ref):
        shapes = [cand]
    elif len(cand) == len(ref) - 1:  # it takes one step, and has no axis for that
        shapes = [(*cand[:axis], 1, *cand[axis:]) for axis in range(len(cand))]
    else:
        return []
    return list(filter(None, (_window(ref, shape, start) for shape in shapes)))


def _window(ref: Shape, cand: Shape, start: int) -> Alignment | None:
    """The steps lie on the one axis in which the shapes differ, and that is not the last."""
    unequal = [axis for axis, (a, b) in enumerate(zip(ref, cand)) if a != b]
    if len(unequal) != 1:
        return None
    axis = unequal[0]
    stop = start + cand[axis]
    if axis == len(ref) - 1 or stop > ref[axis]:
        return None
    cut = [(0, length) for length in ref]
    cut[axis] = start, stop
    return Alignment(ref, cand, tuple(range(len(ref))), tuple(cut), window=True)


def bands(total: int, width: int) -> list[range]:
    """Where one part may lie in a fused axis. Grouped keys and values are narrower than queries."""
    from_the_start = {count * width for count in range(MAX_BANDS)}
    from_the_end = {total - count * width for count in range(1, MAX_BANDS)}
    starts = sorted(from_the_start | from_the_end)
    return [range(start, start + width) for start in starts if 0 <= start <= total - width]


def match_columns(ref: Array, cand: Array, mask: Array | None) -> Alignment | None:
    """The alignment under which each channel of the narrower side is some channel of the other."""
    if min(ref.ndim, cand.ndim) < 1 or ref.shape[-1] * cand.shape[-1] > MAX_COLUMN_PAIRS:
        return None
    ref_numbers, cand_numbers = _row_numbers(ref), _row_numbers(cand)
    for rows in alignments(ref_numbers.shape, cand_numbers.shape):
        ref_rows = rows.of_ref(ref_numbers).reshape(-1)
        cand_rows = rows.of_cand(cand_numbers).reshape(-1)
        usable = np.arange(ref_rows.size)
        if mask is not None:
            usable = usable[mask.reshape(-1, ref.shape[-1])[ref_rows].all(axis=1)]
        sample = usable[:: max(1, usable.size // COLUMN_ROWS)]
        r, c = _rows_in_float64(ref, ref_rows[sample]), _rows_in_float64(cand, cand_rows[sample])
        if c.shape[1] <= r.shape[1]:
            if columns := _nearest(c, r):
                return replace(_with_last_axis(rows, len(columns)), ref_columns=columns)
        elif columns := _nearest(r, c):
            return replace(_with_last_axis(rows, len(columns)), cand_columns=columns)
    return None


def _row_numbers(array: Array) -> Array:
    """In the shape of all its axes but the last."""
    return np.arange(array.size // array.shape[-1]).reshape(array.shape[:-1])


def _rows_in_float64(array: Array, numbers: Array) -> Array:
    return array.reshape(-1, array.shape[-1])[numbers].astype(np.float64)


def _with_last_axis(rows: Alignment, width: int) -> Alignment:
    """An alignment of rows as one of whole tensors."""
    return Alignment(
        (*rows.ref_shape, width),
        (*rows.cand_shape, width),
        (*rows.order, len(rows.order)),
        (*rows.ref_cut, (0, width)) if rows.ref_cut else (),
        (*rows.cand_cut, (0, width)) if rows.cand_cut else (),
    )


def _nearest(narrow: Array, wide: Array) -> tuple[int, ...] | None:
    """For each column of `narrow`, its own column of `wide`, if all have one."""
    if not narrow.size or not (np.isfinite(narrow).all() and np.isfinite(wide).all()):
        return None
    # So few rows leave near ties, which pairing by rank resolves.
    has_few_rows = len(narrow) < COLUMN_ROWS
    if has_few_rows and narrow.shape == wide.shape and (columns := _by_rank(narrow, wide)):
        return columns
    return _by_distance(narrow, wide)


def _by_rank(first: Array, second: Array) -> tuple[int, ...] | None:
    """Sorts the columns of each by one weighted sum of their rows."""
    weights = np.random.default_rng(0).uniform(1, 2, len(first))
    columns = np.empty(first.shape[1], int)
    columns[np.argsort(weights @ first, kind="stable")] = np.argsort(
        weights @ second, kind="stable"
    )
    agree = np.abs(first - second[:, columns]).max() <= 1e-4 * np.abs(second).max()
    return tuple(columns.tolist()) if agree else None


def _by_distance(narrow: Array, wide: Array) -> tuple[int, ...] | None:
    nearest = ((wide * wide).sum(axis=0) - 2 * narrow.T @ wide).argmin(axis=1)
    apart = np.linalg.norm(narrow - wide[:, nearest], axis=0)
    are_close = (apart <= COLUMN_MATCH * np.linalg.norm(narrow, axis=0)).all()
    columns = tuple(nearest.tolist())
    are_distinct = len(set(columns)) == len(columns)
    return columns if are_close and are_distinct else None
