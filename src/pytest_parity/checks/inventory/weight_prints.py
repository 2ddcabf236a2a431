"""What a recording keeps in the place of a weight, and whether a weight still fits that.

A checksum will do for a weight that is loaded. A table that the code computes, such as a rotary
one, may round otherwise on another machine. So it also gets grids, which let rounding pass and
still cover every value. Recordings hold all of this, so how a print is read never changes.
"""

from __future__ import annotations

import zlib
from typing import Any, Literal, NamedTuple

import numpy as np

from ...core.tensors import Array, Tensor, is_inexact, kind_of, roundoff
from ...core.thresholds import COARSE_RADIANS, FACTOR, NEXT_VALUE, SENTINEL, SINGLE

SAMPLE = 64
SHARE_OF_GRIDS = 1 / 32  # of a recording's budget
GRID_BITS = 2  # for each value of a table: one in each of its two grids
# Numbers that stand for the values which are not finite. No float32 comes near them.
_INFINITY, _NAN = 1e100, 1e200
_LEAST_SCALE = 1e-30  # for a table of zeros

# "near" may be another machine's rounding or faint damage, and only the values could tell which.
Likeness = Literal["same", "near", "other"]


class Leeway(NamedTuple):
    """Stored data. A value may move by the larger of these two, at least."""

    absolute: float
    relative: float

    def in_digits_of(self, dtype: str) -> Leeway:
        """A table is computed in float32. In 16 bits, its rounding may tip a value to the next."""
        return self._replace(relative=max(self.relative, NEXT_VALUE * roundoff(dtype)))

    def count_beyond(self, values: Array, moved: Array) -> int:
        is_within = np.isclose(moved, values, self.relative, self.absolute, equal_nan=True)
        return int(np.count_nonzero(~is_within))

    def cells(self, values: Array) -> Array:
        """The values on a scale whose unit is four times their leeway."""
        bounded = np.nan_to_num(np.clip(values, -_INFINITY, _INFINITY), nan=_NAN)
        # This is linear near zero, where the leeway is absolute, and a logarithm further out.
        stretched = np.arcsinh(bounded * (self.relative / self.absolute))
        return np.asarray(stretched / (4 * self.relative))


class Leeways(NamedTuple):
    """For a table's values, by how they were computed."""

    fine: Leeway  # each in a few operations
    # The sine of position n, and a running product of n terms, are off by up to n roundings.
    coarse: Leeway

    @classmethod
    def of(cls, table: Tensor) -> Leeways:
        scale, longest = _scale_of(_real_values(table)), max(table.shape, default=1)
        few = FACTOR * SINGLE
        many = min(few * longest, COARSE_RADIANS)  # or a very long table could hold anything
        return cls(Leeway(few * scale, few), Leeway(many * scale, many).in_digits_of(table.dtype))


class Grid(NamedTuple):
    """Stored data. A checksum of the cells in which the values lie.

    A value near the edge of its cell is first shifted by half a cell, and one bit remembers that.
    So each value may move by a quarter of a cell, and none by more than three quarters.
    """

    leeway: Leeway
    shifted: Array  # the bits, packed
    checksum: int

    @classmethod
    def of(cls, values: Array, leeway: Leeway) -> Grid:
        cells = leeway.cells(values)
        is_near_an_edge = np.abs(cells - np.round(cells)) > 1 / 4
        return cls(leeway, np.packbits(is_near_an_edge), _checksum_of(cells, is_near_an_edge))

    @classmethod
    def restored(cls, stored: Any) -> Grid:
        leeway, shifted, checksum = stored
        return cls(Leeway(*leeway), shifted, checksum)

    def holds(self, values: Array) -> bool:
        is_shifted = np.unpackbits(self.shifted, count=values.size)
        return _checksum_of(self.leeway.cells(values), is_shifted) == self.checksum


def _checksum_of(cells: Array, is_shifted: Array) -> int:
    centred = np.where(is_shifted, cells + 1 / 2, cells)
    return zlib.crc32(np.round(centred).astype("<i8").tobytes())


class Print(NamedTuple):
    """Stored data. Unlike the search's fingerprint, this changes when two rows change places."""

    shape: tuple[int, ...]
    dtype: str  # in which it is compared: floats with more digits are rounded to it
    checksum: int
    sample: Array
    leeway: Leeway | None = None  # of a computed table: the most that rounding could move a value
    grids: tuple[Grid, Grid] | None = None  # a fine one, and one with that leeway, if they had room

    @classmethod
    def restored(cls, stored: Any) -> Print:
        """A recording gives back plain tuples."""
        shape, dtype, checksum, sample, leeway, grids = stored
        return cls(
            shape,
            dtype,
            checksum,
            sample,
            Leeway(*leeway) if leeway else None,
            (Grid.restored(grids[0]), Grid.restored(grids[1])) if grids else None,
        )

    def can_judge(self, tensor: Tensor) -> bool:
        """Not a float that has lost some of the digits that were printed."""
        has_lost_digits = is_inexact(self.dtype) and roundoff(tensor.dtype) > roundoff(self.dtype)
        return tensor.shape == self.shape and not has_lost_digits

    def likeness(self, tensor: Tensor) -> Likeness:
        if tensor.shape != self.shape:
            return "other"
        tensor = as_printed(tensor, self.dtype)
        if checksum_of(tensor) == self.checksum:
            return "same"
        if self.leeway is None:
            return "other"
        if self.grids is None:
            return "other" if self.share_changed(tensor, beyond_rounding=True) else "near"
        values, (fine, coarse) = _real_values(tensor), self.grids
        if fine.holds(values):
            return "same"
        return "near" if coarse.holds(values) else "other"

    def share_changed(self, tensor: Tensor, beyond_rounding: bool) -> float:
        """As far as the sample tells."""
        leeway = self.leeway if self.leeway and beyond_rounding else Leeway(0, 0)
        sample = as_printed(_sample_of(tensor), self.dtype).values()
        return leeway.count_beyond(self.sample, sample) / max(self.sample.size, 1)


def as_printed(tensor: Tensor, dtype: str) -> Tensor:
    """A float is given this dtype, and any whole number the widest."""
    if kind_of(tensor.dtype) == kind_of(dtype) == "float":
        return tensor.astype(dtype)
    if kind_of(tensor.dtype) in ("integer", "boolean"):  # whose width each framework chooses
        return Tensor.of(tensor.data.astype(np.int64))
    return tensor


def checksum_of(tensor: Tensor) -> int:
    flat = np.ascontiguousarray(tensor.data).reshape(-1)
    return zlib.crc32(flat.view(np.uint8).data)


def print_of(tensor: Tensor) -> Print:
    return Print(tensor.shape, tensor.dtype, checksum_of(tensor), _sample_of(tensor).values())


class TablePrinter:
    """Gives computed tables their grids while there is room. Equal tables are stored once."""

    def __init__(self, bits: float) -> None:
        self._bits_left = bits
        self._prints: dict[tuple[tuple[int, ...], int], Print] = {}

    @classmethod
    def within(cls, budget: int) -> TablePrinter:
        return cls(bits=8 * SHARE_OF_GRIDS * budget)

    def print_of(self, table: Tensor) -> Print:
        plain = print_of(table)
        if not is_inexact(table.dtype):
            return plain
        content = plain.shape, plain.checksum
        if content not in self._prints:
            leeways = Leeways.of(table)
            grids = self._grids(_real_values(table), leeways)
            self._prints[content] = plain._replace(leeway=leeways.coarse, grids=grids)
        return self._prints[content]

    def _grids(self, values: Array, leeways: Leeways) -> tuple[Grid, Grid] | None:
        if GRID_BITS * values.size > self._bits_left:
            return None
        self._bits_left -= GRID_BITS * values.size
        return Grid.of(values, leeways.fine), Grid.of(values, leeways.coarse)


def _scale_of(values: Array) -> float:
    """The size that a small value's error is relative to."""
    sizes = np.abs(values)
    sizes = sizes[sizes < SENTINEL]  # without a mask's fill
    # Frequencies fall towards zero, and keep all their digits. A wave crosses zero, and does not.
    has_one_sign = (values > 0).all() or (values < 0).all()
    scale = sizes.min(initial=SENTINEL) if has_one_sign else sizes.max(initial=0)
    return max(float(scale), _LEAST_SCALE)


def _real_values(tensor: Tensor) -> Array:
    values = tensor.values().reshape(-1)
    if kind_of(tensor.dtype) == "complex":
        values = np.concatenate([values.real, values.imag])
    return values.astype(np.float64)


def _sample_of(tensor: Tensor) -> Tensor:
    if tensor.size <= SAMPLE:
        return tensor.take(np.arange(tensor.size))
    # A prime step, so that the sample does not fall into a few columns.
    return tensor.take(np.arange(SAMPLE) * 1_000_003 % tensor.size)
