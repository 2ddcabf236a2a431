"""What a model computes from its weights alone. An exporter folds that into a stored tensor."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from ... import backends
from ...backends.programs import Op, Program
from ...backends.protocol import Capability
from ...core.taps import END, Tap
from ...core.tensors import kind_of
from ...core.trees import leaves
from ...localize.operations import recording
from ...sides.side import Side
from ...weights.unrounding import WeightSource
from .costs import output_of


def constants_of(side: Side, sizes: Collection[int]) -> Iterator[WeightSource]:
    """Those of these sizes, such as a scaled kernel or a table of biases by position."""
    if Capability.RECORD_OPS not in side.can:
        return
    wanted = {Tap("", 0, END, path) for path in _tensors_in(output_of(side))}
    recorded, programs = recording(side, None, set(), wanted, _tensors_in)
    output_of(recorded, lambda event: None)
    seen: set[Op] = set()
    for program in programs.values():
        if not isinstance(program, Program):  # it is in another interpreter
            continue
        for op in _constant_calls(program):
            if op not in seen and math.prod(op.shape or ()) in sizes:
                seen.add(op)
                values = Program(op, program.natives).run({})
                yield WeightSource(op.layer, np.asarray(values, np.float32))


def _constant_calls(program: Program) -> Iterator[Op]:
    """Those that give floats, and that no input affects."""
    constants = {op for op in program.ops if op.weight}
    for op in program.ops:
        if op.function and constants.issuperset(op.inputs):
            constants.add(op)
            if op.shape is not None and kind_of(op.dtype) == "float":
                yield op


def _tensors_in(output: Any) -> dict[str, Any]:
    return {path: leaf for path, leaf in leaves(output).items() if backends.is_tensor(leaf)}
