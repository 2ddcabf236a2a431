"""The phrases that the messages of several causes share."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Iterator, Sequence

from ..backends.programs import Op, Stack
from ..core.trace import Activation

# A ratio is named after a length if it misses by this share of its distance from 1, or less.
_NAMED_WITHIN = 1e-3


def at(op: Op) -> str:
    """Where a call was made, as " (port.py:39)". Empty if that is not known."""
    return at_frame(op.stack)


def at_frame(stack: Stack) -> str:
    if not stack:
        return ""
    return f" ({os.path.basename(stack[0].file)}:{stack[0].number})"


def as_written(value: object) -> str:
    """An argument as it would stand in code."""
    if type(value) is tuple and len(value) > 1:
        return f"({', '.join(map(as_written, value))})"
    return f"{value:.6g}" if type(value) is float else repr(value)


def place_of(activation: Activation) -> str:
    tap = activation.tap
    edge = "input" if tap.edge == "in" else "output"
    return f"the {edge} of {tap.module or 'the model'}"


def first_few(texts: Sequence[str], most: int) -> str:
    if len(texts) > most:
        return ", ".join([*texts[:most], "..."])
    return ", ".join(texts)


def ratio_in_words(ratio: float, lengths: Iterable[int]) -> str:
    """As "0.125, which is 1/sqrt(64)", if the ratio comes from the length of an axis."""
    formula = formula_of(ratio, lengths)
    if formula is None:
        return f"{ratio:.6g}"
    return f"{ratio:.6g}, which is {formula}"


def formula_of(ratio: float, lengths: Iterable[int]) -> str | None:
    for length in sorted({length for length in lengths if length > 2}, reverse=True):
        for formula, value in _formulas(length):
            # n/(n - 1) is near 1 for every large n, so only its distance from 1 tells them apart.
            if abs(ratio - value) < _NAMED_WITHIN * abs(value - 1) * min(1, value):
                return formula
    return None


def _formulas(n: int) -> Iterator[tuple[str, float]]:
    """The scales of an attention or an embedding, of a mean, and of a variance or a deviation."""
    unbiased = n / (n - 1)
    yield f"sqrt({n})", math.sqrt(n)
    yield f"1/sqrt({n})", 1 / math.sqrt(n)
    yield f"({n}/{n - 1})", unbiased
    yield f"1/({n}/{n - 1})", 1 / unbiased
    yield f"1/{n}", 1 / n
    yield f"sqrt({n}/{n - 1})", math.sqrt(unbiased)
    yield f"1/sqrt({n}/{n - 1})", 1 / math.sqrt(unbiased)
