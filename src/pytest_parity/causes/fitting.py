"""The numbers written into a stretch, fitting one of them, and naming what was found."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from ..frameworks.programs import Edits, Op, Program
from ..numerics.tensors import Array
from .evidence import Evidence

MAX_STEPS = 8
# A number is the wrong one to fit unless its first step promises to remove this much error.
PROMISE = 0.3
# Two numbers this close are the same, for the purpose of naming one.
SAME = 2e-4
# Inside a model, a fault this faint may pass for a factor: a wrong epsilon does, on even rows.
FAINT = 1e-3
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


def fit(evidence: Evidence, edit: Callable[[float], Edits], a: float, b: float) -> float | None:
    """The number that leaves the least error, by secants from two guesses."""
    first, second = evidence.rerun(edit(a)), evidence.rerun(edit(b))
    if first is None or second is None:
        return None
    before, now = evidence.residual(first), evidence.residual(second)
    for step in range(MAX_STEPS):
        if before @ before < now @ now:
            a, b, before, now = b, a, now, before
        slope = (now - before) / (b - a)
        if not 0 < slope @ slope < math.inf:
            return b if step else None
        move = -float(slope @ now / (slope @ slope))
        if move**2 * (slope @ slope) < PROMISE**2 * (now @ now) or b + move == b:
            return b if step else None
        result = evidence.rerun(edit(b + move))
        if result is None:
            return None
        a, b, before, now = b, b + move, now, evidence.residual(result)
    return b


def rows(array: Array, axis: int, live: Array | None = None) -> Array:
    """Some of the rows along `axis`, of those that count whole."""
    array = np.moveaxis(array, axis, -1)
    whole = np.ones(array.shape[:-1], bool) if live is None else live.all(axis=axis)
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
    for n in sorted({n for n in lengths if n > 2}, reverse=True):
        forms = {f"sqrt({n})": math.sqrt(n), f"({n}/{n - 1})": n / (n - 1), f"{n}": n}
        forms[f"sqrt({n}/{n - 1})"] = math.sqrt(n / (n - 1))
        for text, value in forms.items():
            for words, each in ((text, value), (f"1/{text}", 1 / value)):
                if abs(ratio - each) < SAME * 5 * abs(each - 1) * min(1, each) and words != f"{n}":
                    return f"{ratio:.6g}, which is {words}"
    return f"{ratio:.6g}"


def lengths_near(evidence: Evidence) -> set[int]:
    """The lengths of axes that a ratio may come from."""
    shapes = [op.shape or () for op in evidence.program.ops] if evidence.program else []
    if evidence.site:
        shapes += [weight.shape for weight in evidence.site.layer.weights]
    return {length for shape in (evidence.actual.shape, *shapes) for length in shape}


def at(op: Op) -> str:
    return f" ({op.source})" if op.source else ""


def given(program: Program) -> list[Op]:
    """The stretch's inputs: floats that are not weights, the latest first."""
    return [
        op
        for op in reversed(program.named("given"))
        if op.weight is None and "float" in op.dtype and math.prod(op.shape or ()) > 1
    ]
