"""|reference| and |error| by rows, a piece at a time, on the device where the tensors are."""

from __future__ import annotations

import math
from typing import Any, Iterator, NamedTuple

import numpy as np

from .spans import BLOCK, SPAN, spans
from .tensors import HOST, Array, ArrayLibrary, Resident, Tensor, on_one_device

# A row of fewer elements has no steady scale, so trailing axes are merged until it has this many.
MIN_ROW = 16


class ErrorBlock(NamedTuple):
    """Some whole rows, or a part of one. Its arrays are its own, and may be written to."""

    rows: slice
    size: Any  # 0 where an element is dead or not finite
    error: Any  # 0 for the same non-finite value on both sides, and infinite for any other
    worst: float  # the largest error
    dead: Array | int  # how many elements of each row do not count
    on: ArrayLibrary


class RowErrors:
    """`mask`, which broadcasts to the tensors, says which elements count."""

    def __init__(self, ref: Tensor, cand: Tensor, mask: Array | None) -> None:
        if ref.shape != cand.shape:
            raise ValueError(f"tensors of shapes {ref.shape} and {cand.shape} have no distance")
        self._ref, self._cand = ref, cand
        self._mask = None if mask is None else np.broadcast_to(mask, ref.shape)
        self.width = _row_width(ref.shape)
        self.height = ref.size // self.width if ref.size else 0

    def plainly_none(self) -> bool:
        """A quick test for equal tensors, which stops at the first block that differs."""
        ref, cand = self._ref, self._cand
        if ref.dtype != cand.dtype or isinstance(ref, Resident) or isinstance(cand, Resident):
            return not self.height
        return all((ref.data[at] == cand.data[at]).all() for _, at in spans(ref.shape, BLOCK))

    def pieces(self, wanted: Array | None = None, *, on_host: bool = False) -> Iterator[ErrorBlock]:
        """Those that hold a `wanted` row, or all."""
        for start, index in spans(self._ref.shape, SPAN):
            ref, cand = self._ref.part(index), self._cand.part(index)
            rows = self._rows(start, ref.size)
            if wanted is not None and not wanted[rows].any():
                continue
            shape = -1, min(self.width, ref.size)
            dead = None if self._mask is None else np.reshape(~self._mask[index], shape)
            on_device = None if on_host else on_one_device(ref, cand)
            if on_device:
                r, c, arithmetic = on_device
                yield _piece(rows, r.reshape(shape), c.reshape(shape), dead, arithmetic)
            else:
                ref, cand = _in_rows(ref, shape), _in_rows(cand, shape)
                yield from self._blocks(start, ref, cand, dead, wanted)

    def _blocks(
        self, start: int, ref: Tensor, cand: Tensor, dead: Array | None, wanted: Array | None
    ) -> Iterator[ErrorBlock]:
        """On the host, a span is cut again, into blocks that fit in a core's cache."""
        for offset, index in spans(ref.shape, BLOCK):
            ref_block = ref.part(index)
            rows = self._rows(start + offset, ref_block.size)
            if wanted is None or wanted[rows].any():
                r, c = _floats(ref_block, cand.part(index))
                yield _piece(rows, r, c, None if dead is None else dead[index], HOST)

    def _rows(self, start: int, count: int) -> slice:
        return slice(start // self.width, (start + count - 1) // self.width + 1)


def _row_width(shape: tuple[int, ...]) -> int:
    width = 1
    for length in reversed(shape):
        if width >= MIN_ROW:
            break
        width *= length
    return width


def _in_rows(tensor: Tensor, shape: tuple[int, int]) -> Tensor:
    return Tensor(tensor.flattened().data.reshape(shape), tensor.dtype)


def _floats(ref: Tensor, cand: Tensor) -> tuple[Array, Array]:
    r, c = ref.values(), cand.values()
    work = np.result_type(r.dtype, c.dtype, np.float32)
    return r.astype(work, copy=False), c.astype(work, copy=False)


def _piece(rows: slice, r: Any, c: Any, dead: Array | None, on: ArrayLibrary) -> ErrorBlock:
    xp = on.library
    size, error = xp.abs(r), c - r
    error = xp.abs(error, out=error if error.dtype == size.dtype else None)  # unless complex
    count: Array | int = 0
    if dead is not None and dead.any():
        count = np.count_nonzero(dead, axis=1)
        hidden = on.send(dead, error)
        error[hidden] = size[hidden] = 0
    worst = float(error.max())
    if not math.isfinite(worst):
        not_finite = ~xp.isfinite(error)
        error[not_finite] = size[not_finite] = 0
        error[not_finite & (r != c) & ~(xp.isnan(r) & xp.isnan(c))] = math.inf
        worst = float(error.max())
    return ErrorBlock(rows, size, error, worst, count, on)
