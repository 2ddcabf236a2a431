"""Why two weights of one shape differ. A cause is named only if undoing it makes them agree."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ..core.layouts import transposes
from ..core.tensors import HALF, Array, Tensor, is_inexact, roundoff
from ..core.thresholds import MADE_ROUNDINGS
from ..verdict.causes import Cause

Agree = Callable[[Array, Array], bool]
_Explained = tuple[Cause, str]  # a cause, and what was seen

# Any one or two numbers fit a ratio or an offset.
_TOO_FEW = 3
_ROWS_SHOWN = 6
_ORDER_SHOWN = 8


def rounding_limit(values: Array, dtype: str) -> float:
    """How far apart two right ways to compute these values can end up."""
    steps = 2 if dtype in HALF else MADE_ROUNDINGS  # halves are computed wide, and rounded once
    return steps * roundoff(dtype) * float(np.abs(values[np.isfinite(values)]).max(initial=0))


def account(ref: Tensor, cand: Tensor, agree: Agree) -> _Explained | None:
    """The narrowest change that turns `ref` into `cand`, if one is found."""
    expected, actual = ref.values(), cand.values()
    trials = [
        _transposed(expected, actual, agree),
        _blocks_permuted(expected, actual, agree),
        _rows_permuted(expected, actual),
        _shuffled(expected, actual),
    ]
    if is_inexact(ref.dtype) and expected.dtype.kind == "f":
        trials += [_rounded(ref, actual), _affine(expected, actual, ref.dtype, agree)]
    with np.errstate(all="ignore"):
        return next(itertools.chain(*trials), None)


def _transposed(ref: Array, cand: Array, agree: Agree) -> Iterator[_Explained]:
    for axes, _ in transposes(ref.shape):
        long_axes = [axis for axis in axes if ref.shape[axis] > 1]
        if long_axes == sorted(long_axes):  # no value moves
            continue
        moved = ref.transpose(axes)
        if moved.shape == cand.shape and agree(moved, cand):
            which = "transposed" if ref.ndim == 2 else f"with its axes in the order {axes}"
            yield "weight-transposed", f"the candidate holds the reference's weight {which}"
        elif ref.ndim == 2 and agree(moved.reshape(cand.shape), cand):
            yield "weight-transposed", "the candidate's weight was reshaped, not transposed"


def _blocks_permuted(ref: Array, cand: Array, agree: Agree) -> Iterator[_Explained]:
    for axis, length in enumerate(ref.shape):
        for count in (2, 3, 4):  # gate and up; Q, K and V; an LSTM's gates
            if length % count:
                continue
            blocks = np.split(ref, count, axis)
            order = [_place_among(blocks, block, agree) for block in np.split(cand, count, axis)]
            if sorted(order) == list(range(count)) and order != sorted(order):
                yield (
                    "weight-permuted",
                    f"along axis {axis}, the candidate holds the reference's {count} blocks of "
                    f"{length // count} in the order {', '.join(map(str, order))}",
                )


def _place_among(blocks: list[Array], block: Array, agree: Agree) -> int:
    return next((index for index, known in enumerate(blocks) if agree(known, block)), -1)


def _rows_permuted(ref: Array, cand: Array) -> Iterator[_Explained]:
    for axis in range(ref.ndim):
        order = _order_of_rows(ref, cand, axis)
        if not order or order == sorted(order):
            continue
        first_moved = next((index for index, row in enumerate(order) if index != row), 0)
        along = f"along axis {axis}"
        if first_moved >= _ORDER_SHOWN // 2:  # or the rows shown would be in their places
            along += f" from index {first_moved}"
            order = order[first_moved:]
        shown = _first_few(order, _ORDER_SHOWN)
        yield "weight-permuted", f"{along}, the candidate has the order {shown}"


def _order_of_rows(ref: Array, cand: Array, axis: int) -> list[int] | None:
    """For each of the candidate's rows along an axis, which of the reference's it is."""
    if not np.array_equal(np.sort(ref.max(axis), None), np.sort(cand.max(axis), None)):
        return None
    places = defaultdict(list)
    for index, row in reversed(list(enumerate(np.moveaxis(ref, axis, 0)))):
        places[row.tobytes()].append(index)
    try:
        return [places[row.tobytes()].pop() for row in np.moveaxis(cand, axis, 0)]
    except IndexError:
        return None


def _shuffled(ref: Array, cand: Array) -> Iterator[_Explained]:
    if ref.ndim > 1 and np.array_equal(np.sort(ref, None), np.sort(cand, None)):
        yield "weight-permuted", "the candidate holds the same values in another order"


def _rounded(ref: Tensor, cand: Array) -> Iterator[_Explained]:
    for dtype in (*HALF, "float32"):
        if np.array_equal(ref.astype(dtype).values(), cand):
            yield "precision", f"the candidate holds the reference's weight rounded to {dtype}"


def _affine(ref: Array, cand: Array, dtype: str, agree: Agree) -> Iterator[_Explained]:
    if np.count_nonzero(ref) < _TOO_FEW or ref.min() == ref.max() or cand.min() == cand.max():
        return
    ref, cand = ref.astype(np.float64), cand.astype(np.float64)
    ratio = float(np.vdot(ref, cand) / np.vdot(ref, ref))
    shift = float(np.mean(cand - ref))
    # The repair must account for the difference, and not merely stay within rounding of it.
    limit = min(rounding_limit(cand, dtype), np.abs(cand - ref).max() / 10)
    repairs: list[tuple[Cause, Array, str]] = [
        ("scale", ref * ratio, f"times {ratio:.6g}"),
        ("offset", ref + shift, f"{'plus' if shift > 0 else 'minus'} {abs(shift):.6g}"),
    ]
    for cause, repaired, text in repairs:
        if np.abs(repaired - cand).max() <= limit or agree(repaired, cand):
            yield cause, f"the candidate holds the reference's weight {text}"


def where(over: Array, cand: Array) -> str:
    """Which part of a weight differs, given which of its elements do."""
    if cand.size > 1 and cand.min() == cand.max() and over.mean() > 0.5:
        return f"the candidate's is all {cand.flat[0]:g}, as if it was never loaded"
    if over.ndim == 0:
        return "the values differ"
    axis, rows = _telling_axis(over)
    length = over.shape[axis]
    noun = _noun(axis, over.ndim)
    if len(rows) == length:
        return f"every {noun} differs"
    if len(rows) == 1:
        return f"only {noun} {rows[0]} of {length} differs"
    is_a_range = len(rows) > 2 and rows[-1] - rows[0] == len(rows) - 1
    shown = f"{rows[0]} to {rows[-1]}" if is_a_range else _first_few(rows, _ROWS_SHOWN)
    return f"{len(rows):,} of {length:,} differ, by {noun}: {shown}"


def _telling_axis(over: Array) -> tuple[int, list[int]]:
    """The axis that narrows the difference down most, and the indices along it that differ."""
    axes = range(over.ndim)
    differing = [np.flatnonzero(over.any(tuple(set(axes) - {axis}))).tolist() for axis in axes]
    shares = [len(indices) / length for indices, length in zip(differing, over.shape)]
    # Rows are what people look for, so another axis must narrow it down by half to be named.
    if len(differing[0]) <= _ROWS_SHOWN and shares[0] < 1:
        return 0, differing[0]
    best = min(axes, key=lambda axis: shares[axis] if axis == 0 else 2 * shares[axis])
    return best, differing[best]


def _noun(axis: int, ndim: int) -> str:
    if ndim == 1:
        return "element"
    return "row" if axis == 0 else f"axis {axis} index"


def _first_few(numbers: Sequence[int], most: int) -> str:
    shown = ", ".join(map(str, numbers[:most]))
    return f"{shown}, ..." if len(numbers) > most else shown
