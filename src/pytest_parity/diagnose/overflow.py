"""`non-finite`: a value too large for float16, in a graph that cannot be rerun with more digits.

The infinity need not reach the wrong tensor. A norm that divides by it gives zeros.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..backends.programs import Op, Program, map_nested
from .fault import Fault, Guess, Idea, Repair
from .words import at

LARGEST = float(np.finfo(np.float16).max)
# A mask's fill is the lowest number, so a score that is added to it overflows, and is meant to.
FILL = -LARGEST / 2


def overflow(fault: Fault) -> Iterator[Idea]:
    program = fault.operations or fault.program
    # The other frameworks' tensors are not numpy's. Their models are rerun in float64 instead.
    if program is None or not all(map(_is_on_arrays, program.ops)):
        return
    suspects = [op for op in program.ops if _turns_infinite(program, op)]
    if not suspects:
        return
    wide = _in_float32(program)
    first = next((op for op in suspects if np.isfinite(wide[op]).all()), None)
    if first is None:  # as a division by zero, which no dtype mends
        return
    peak = float(np.abs(wide[first]).max())
    if peak <= LARGEST:
        return
    step = "the cast" if first.name == "to" else first.name
    message = (
        f"{step}{at(first)} overflows float16, which ends at {LARGEST:,.0f}, with values of up to "
        f"{peak:.2g}; keep these in float32, with no cast to float16 until they are small again"
    )
    yield Repair(wide[program.result], "non-finite", message, ops=(first,))
    yield Guess("non-finite", message)


def _is_on_arrays(op: Op) -> bool:
    return op.function is not None or isinstance(op.native, np.ndarray)


def _turns_infinite(program: Program, op: Op) -> bool:
    if op.function is None or op.dtype != "float16" or np.isfinite(program.value(op)).all():
        return False
    given = [program.value(source) for source in op.inputs if source.shape is not None]
    if not all(np.isfinite(values).all() for values in given):
        return False
    return op.name != "add" or not any((values <= FILL).any() for values in given)


def _in_float32(program: Program) -> dict[Op, Any]:
    """The result of each call."""
    results: dict[Op, Any] = {}

    def widened(value: Any) -> Any:
        if isinstance(value, Op):
            return results[value]
        is_half = isinstance(value, np.ndarray) and value.dtype == np.float16
        return value.astype(np.float32) if is_half else value

    for op in program.ops:
        given = {key: map_nested(widened, value) for key, value in op.arguments.items()}
        results[op] = map_nested(widened, _called(op, given))
    return results


def _called(op: Op, given: dict[int | str, Any]) -> Any:
    if op.function is None:
        return op.native
    if op.name == "to" and op.dtype == "float16":
        return np.asarray(given[0], np.float32)
    args = [value for key, value in given.items() if isinstance(key, int)]
    kwargs = {key: value for key, value in given.items() if isinstance(key, str)}
    return op.function(*args, **kwargs)
