"""The numbers written into a segment, fitting one of them, and naming what was found."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from ..backends.programs import Edits, Op, Program, Stack
from ..core.tensors import Array
from .fault import Fault

MAX_STEPS = 8
# A number is the wrong one to fit unless its first step promises to remove this much error.
PROMISE = 0.3
# Two numbers this close are the same, for the purpose of naming one.
SAME = 2e-4
# A number for each channel must be fitted to at least this many rows to prove anything.
MIN_ROWS = 4
MAX_ROWS = 256


def numbers(program: Program, op: Op) -> Iterator[tuple[int | str, float]]:
    """The arguments of a call that are one number, whether literals or tensors."""
    for key, value in op.arguments.items():
        if isinstance(value, Op) and value.shape in ((), (1,)) and "float" in value.dtype:
            yield key, float(program.value(value).item())
        elif type(value) in (int, float) or isinstance(value, np.floating):
            yield key, float(value)


def fit(fault: Fault, edit: Callable[[float], Edits], a: float, b: float) -> float | None:
    """The number that leaves the least error, by secants from two guesses."""
    first, second = fault.rerun(edit(a)), fault.rerun(edit(b))
    if first is None or second is None:
        return None
    before, now = fault.residual(first), fault.residual(second)
    for step in range(MAX_STEPS):
        if before @ before < now @ now:
            a, b, before, now = b, a, now, before
        slope = (now - before) / (b - a)
        if not 0 < slope @ slope < math.inf:
            return b if step else None
        move = -float(slope @ now / (slope @ slope))
        if move**2 * (slope @ slope) < PROMISE**2 * (now @ now) or b + move == b:
            return b if step else None
        result = fault.rerun(edit(b + move))
        if result is None:
            return None
        a, b, before, now = b, b + move, now, fault.residual(result)
    return b


def rows(array: Array, axis: int, mask: Array | None = None) -> Array:
    """Some of the rows along `axis`, of those that count whole."""
    array = np.moveaxis(array, axis, -1)
    whole = np.ones(array.shape[:-1], bool) if mask is None else mask.all(axis=axis)
    chosen = tuple(each[:: max(1, len(each) // MAX_ROWS)] for each in np.nonzero(whole))
    return array[chosen].astype(np.float64)


def lines(x: Array, y: Array) -> tuple[Array, Array]:
    """For each column, the slope and the intercept that best take `x` to `y`."""
    centred = x - x.mean(axis=0)
    slopes = (centred * y).sum(axis=0) / (centred * centred).sum(axis=0)
    return slopes, (y - slopes * x).mean(axis=0)


def same(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=SAME)


def named(ratio: float, lengths: Iterable[int]) -> str:
    """A ratio, with the length of an axis that it comes from, if one does."""
    words = from_a_length(ratio, lengths)
    return f"{ratio:.6g}" + f", which is {words}" * bool(words)


def from_a_length(ratio: float, lengths: Iterable[int]) -> str | None:
    for n in sorted({n for n in lengths if n > 2}, reverse=True):
        forms = {f"sqrt({n})": math.sqrt(n), f"({n}/{n - 1})": n / (n - 1), f"{n}": n}
        forms[f"sqrt({n}/{n - 1})"] = math.sqrt(n / (n - 1))
        for text, value in forms.items():
            for words, each in ((text, value), (f"1/{text}", 1 / value)):
                if abs(ratio - each) < SAME * 5 * abs(each - 1) * min(1, each) and words != f"{n}":
                    return words
    return None


def lengths_near(fault: Fault) -> set[int]:
    """The lengths of axes that a ratio may come from."""
    shapes = [op.shape or () for op in fault.program.ops] if fault.program else []
    if fault.site:
        shapes += [weight.shape for weight in fault.site.layer.weights]
    return {length for shape in (fault.actual.shape, *shapes) for length in shape}


def at(op: Op) -> str:
    return at_frame(op.stack)


def at_frame(stack: Stack) -> str:
    return "".join(f" ({os.path.basename(each.file)}:{each.number})" for each in stack[:1])


def given(program: Program) -> list[Op]:
    """The segment's inputs: floats that are not weights, the latest first."""
    return [
        op
        for op in reversed(program.named("given"))
        if op.weight is None and "float" in op.dtype and math.prod(op.shape or ()) > 1
    ]
