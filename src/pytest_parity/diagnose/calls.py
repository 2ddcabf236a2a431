"""Plain facts about the recorded calls of a segment, which many hypotheses ask for."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from ..backends.programs import Op, Program

RESHAPES = ("view", "reshape", "flatten", "unflatten", "view_as", "reshape_as")
# These only move values about.
MOVES = frozenset(
    "view reshape transpose permute contiguous t T mT flip roll getitem item clone detach to "  # noqa: SIM905
    "float double type type_as expand flatten cat stack split chunk unbind squeeze unsqueeze "
    "unflatten view_as reshape_as slice".split()
)
# The name of a tensor that a segment is given and does not compute: a patch, a weight or an input.
GIVEN = "given"

ArgumentKey = int | str  # a position, or a keyword


def shape_of(op: Op) -> tuple[int, ...]:
    """Empty if the result is not one tensor."""
    return op.shape or ()


def size_of(op: Op) -> int:
    return math.prod(shape_of(op))


def is_float(op: Op) -> bool:
    return "float" in op.dtype


def is_one_number(op: Op) -> bool:
    return op.shape in ((), (1,))


def is_window(op: Op) -> bool:
    """Whether it is a convolution or a pooling, in any framework's spelling."""
    name = op.name.lower()
    return "conv" in name or "pool" in name


def numbers(program: Program, op: Op) -> Iterator[tuple[ArgumentKey, float]]:
    """The arguments of a call that are one number, whether literals or tensors."""
    for key, value in op.arguments.items():
        if isinstance(value, Op) and is_one_number(value) and is_float(value):
            yield key, float(program.value(value).item())
        elif type(value) in (int, float) or isinstance(value, np.floating):
            yield key, float(value)


def first_number(program: Program, op: Op) -> float | None:
    return next((value for _, value in numbers(program, op)), None)


def segment_inputs(program: Program) -> list[Op]:
    """The given floats that are not weights, the latest first."""
    given = reversed(program.named(GIVEN))
    return [op for op in given if op.weight is None and is_float(op) and size_of(op) > 1]
