"""Why two weights of one shape differ. A cause is named only if undoing it makes them agree."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator

import numpy as np

from ..core.layouts import transposes
from ..core.tensors import HALF, Array, Tensor, coarsest, is_inexact, roundoff
from ..verdict.causes import Cause
from .pairs import Pair

Agree = Callable[[Array, Array], bool]
Account = tuple[Cause, str]
"""A cause, and what was seen."""

# A sum of two weights, a norm or a scaling rounds a few times, and libraries do it differently.
ROUNDINGS = 16
# Any one or two numbers fit a ratio or an offset.
_TOO_FEW = 3
_ROWS_SHOWN = 6


def rounding_limit(values: Array, dtype: str) -> float:
    """How far apart two right ways to compute these values can end up."""
    steps = 2 if dtype in HALF else ROUNDINGS  # halves are computed wide, and rounded once
    return steps * roundoff(dtype) * float(np.abs(values[np.isfinite(values)]).max(initial=0))


def within_rounding(pair: Pair) -> bool:
    if not pair.computed:
        return False
    left, dtype = pair.left.values(), coarsest(pair.left.dtype, pair.right.dtype)
    return bool(np.abs(left - pair.right.values()).max() <= rounding_limit(left, dtype))


def is_transposed(pair: Pair) -> bool:
    square = len(pair.left.shape) == 2 and pair.left.shape == pair.left.shape[::-1]
    return square and np.array_equal(pair.left.values(), pair.right.values().T)


def account(ref: Tensor, cand: Tensor, agree: Agree) -> Account | None:
    """The narrowest change that turns `ref` into `cand`, if one is found."""
    a, b = ref.values(), cand.values()
    trials = [_transposed(a, b, agree), _permuted(a, b, agree)]
    if is_inexact(ref.dtype) and a.dtype.kind == "f":
        trials += [_rounded(ref, b), _affine(a, b, ref.dtype, agree)]
    with np.errstate(all="ignore"):
        return next(itertools.chain(*trials), None)


def _transposed(a: Array, b: Array, agree: Agree) -> Iterator[Account]:
    plain = tuple(range(a.ndim))
    for axes, _ in transposes(a.shape):
        moved = a.transpose(axes)
        if [axis for axis in axes if a.shape[axis] > 1] == [i for i in plain if a.shape[i] > 1]:
            continue
        if moved.shape == b.shape and agree(moved, b):
            which = "transposed" if a.ndim == 2 else f"with its axes in the order {axes}"
            yield "weight-transposed", f"the candidate holds the reference's weight {which}"
        elif a.ndim == 2 and agree(moved.reshape(b.shape), b):
            yield "weight-transposed", "the candidate's weight was reshaped, not transposed"


def _permuted(a: Array, b: Array, agree: Agree) -> Iterator[Account]:
    for axis, length in enumerate(a.shape):
        for count in (count for count in (2, 3, 4) if length % count == 0):
            left, right = np.split(a, count, axis), np.split(b, count, axis)
            order = [next((i for i, x in enumerate(left) if agree(x, y)), -1) for y in right]
            if sorted(order) == list(range(count)) != order:
                yield (
                    "weight-permuted",
                    f"along axis {axis}, the candidate holds the reference's {count} blocks of "
                    f"{length // count} in the order {', '.join(map(str, order))}",
                )
    for axis in range(a.ndim):
        if (rows := _order(a, b, axis)) and rows != sorted(rows):
            moved = next((i for i, row in enumerate(rows) if i != row), 0)
            first = moved if moved >= 4 else 0  # or the rows shown would be in their places
            start = ", ".join(map(str, rows[first : first + 8])) + ", ..." * (len(rows) > first + 8)
            where = f"along axis {axis}" + f" from index {first}" * bool(first)
            yield "weight-permuted", f"{where}, the candidate has the order {start}"
    if a.ndim > 1 and np.array_equal(np.sort(a, None), np.sort(b, None)):
        yield "weight-permuted", "the candidate holds the same values in another order"


def _order(a: Array, b: Array, axis: int) -> list[int] | None:
    if not np.array_equal(np.sort(a.max(axis), None), np.sort(b.max(axis), None)):
        return None
    places = defaultdict(list)
    for index, row in reversed(list(enumerate(np.moveaxis(a, axis, 0)))):
        places[row.tobytes()].append(index)
    try:
        return [places[row.tobytes()].pop() for row in np.moveaxis(b, axis, 0)]
    except IndexError:
        return None


def _rounded(ref: Tensor, b: Array) -> Iterator[Account]:
    for dtype in (*HALF, "float32"):
        if np.array_equal(ref.astype(dtype).values(), b):
            yield "precision", f"the candidate holds the reference's weight rounded to {dtype}"


def _affine(a: Array, b: Array, dtype: str, agree: Agree) -> Iterator[Account]:
    if np.count_nonzero(a) < _TOO_FEW or a.min() == a.max() or b.min() == b.max():
        return
    a, b = a.astype(np.float64), b.astype(np.float64)
    ratio, shift = float(np.vdot(a, b) / np.vdot(a, a)), float(np.mean(b - a))
    # The repair must account for the difference, and not merely stay within rounding of it.
    limit = min(rounding_limit(b, dtype), np.abs(b - a).max() / 10)
    repairs: list[tuple[Cause, Array, str]] = [
        ("scale", a * ratio, f"times {ratio:.6g}"),
        ("offset", a + shift, f"{'plus' if shift > 0 else 'minus'} {abs(shift):.6g}"),
    ]
    for cause, repaired, text in repairs:
        if np.abs(repaired - b).max() <= limit or agree(repaired, b):
            yield cause, f"the candidate holds the reference's weight {text}"


def where(over: Array, cand: Array) -> str:
    """Which part of a weight differs, given which of its elements do."""
    if cand.size > 1 and cand.min() == cand.max() and over.mean() > 0.5:
        return f"the candidate's is all {cand.flat[0]:g}, as if it was never loaded"
    if over.ndim == 0:
        return "the values differ"
    options = []
    for axis in range(over.ndim):
        rows = np.flatnonzero(over.any(tuple(i for i in range(over.ndim) if i != axis)))
        options.append((len(rows) / over.shape[axis], axis, rows))
    # Rows are what people look for, so another axis must narrow it down by half to be named.
    share, axis, rows = min(options, key=lambda option: option[0] * (2 if option[1] else 1))
    if over.ndim > 1 and len(options[0][2]) <= _ROWS_SHOWN and options[0][0] < 1:
        share, axis, rows = options[0]
    noun = "element" if over.ndim == 1 else "row" if axis == 0 else f"axis {axis} index"
    if share == 1:
        return f"every {noun} differs"
    if len(rows) == 1:
        return f"only {noun} {rows[0]} of {over.shape[axis]} differs"
    listed = ", ".join(map(str, rows[:_ROWS_SHOWN])) + ", ..." * (len(rows) > _ROWS_SHOWN)
    if rows[-1] - rows[0] == len(rows) - 1 > 1:
        listed = f"{rows[0]} to {rows[-1]}"
    return f"{len(rows):,} of {over.shape[axis]:,} differ, by {noun}: {listed}"
