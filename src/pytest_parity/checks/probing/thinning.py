"""Keeps the logits of a long input within the memory budget, by comparing some of their columns.

A fault that needs a long input lies before the head, so it shows in every column. One in a single
column shows on the short inputs, whose outputs are compared whole.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from ... import backends
from ...core.store import budget_bytes
from ...core.tensors import Tensor
from ...core.trees import map_leaves
from ...inputs.padded_outputs import Shapes

# For each element: the outputs of both sides, their reruns in float64, and the comparison.
BYTES_PER_ELEMENT = 64
# Rows, positions and columns.
_LEAST_AXES = 3


@dataclass(frozen=True)
class Thinning:
    """Keeps every `step`th column of each output that has `width` of them."""

    width: int
    step: int

    def __call__(self, output: Any) -> Any:
        return map_leaves(self._thinned, output)

    def _thinned(self, path: str, value: Any) -> Any:
        if not backends.is_tensor(value) or not _has_columns(tuple(value.shape), self.width):
            return value
        if isinstance(value, Tensor):
            return value.part((*(slice(None) for _ in value.shape[:-1]), slice(0, None, self.step)))
        return value[..., :: self.step]

    def whole(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape that an output had."""
        was_thinned = _has_columns(shape, math.ceil(self.width / self.step))
        return (*shape[:-1], self.width) if was_thinned else shape


NO_THINNING = Thinning(width=0, step=1)


def thinning_for(first_shapes: Shapes, tokens: int, growth: float) -> Thinning | None:
    """For an input `growth` times the size of the first, which had rows of so many `tokens`."""
    largest = max(first_shapes.values(), key=math.prod, default=())
    if len(largest) < _LEAST_AXES or largest[-1] == tokens:  # its last axis may be the positions
        return None
    step = math.ceil(growth * math.prod(largest) * BYTES_PER_ELEMENT / budget_bytes())
    return Thinning(largest[-1], step) if step > 1 else None


def _has_columns(shape: tuple[int, ...], width: int) -> bool:
    return len(shape) >= _LEAST_AXES and shape[-1] == width
