"""The further runs of one side from which its rounding noise is measured. Each is made once."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

from ..frameworks.protocol import Model
from ..models.recordings.scopes import Unrecorded, extra
from ..models.sides import Side, SideError
from ..numerics.tensors import Tensor, is_inexact

Outputs = dict[str, Tensor]


class Reruns:
    """`flatten` turns one of the side's outputs into tensors by path."""

    def __init__(self, side: Side, flatten: Callable[[Any], Outputs]) -> None:
        self.side = side
        self._flatten = flatten
        self._made: dict[Any, Outputs] = {}

    def again(self) -> Outputs:
        return self.run("again")

    def wide(self, precision: str, attempt: int = 0) -> Outputs:
        """The outputs that really came out in float64."""
        if precision == "float64":
            return {}
        outputs = self.run(("wide", precision, attempt), wide=precision)
        return {path: t for path, t in outputs.items() if t.dtype in ("float64", "complex128")}

    def nudged(self, seed: int) -> Outputs:
        """With the inputs moved by one ulp, or the weights where no input is a float."""
        seeds = itertools.count(1000 * seed)
        if self.side.inputs.has_floats():
            return self.run(("nudged", seed), alter=lambda tensor: tensor.nudged(next(seeds)))
        if not self.side.models:
            return {}
        return self.run(("nudged", seed), within=lambda m: m.nudged(parameters(m), seed))

    def run(
        self,
        key: Any,
        within: Callable[[Model], AbstractContextManager[None]] = lambda model: nullcontext(),
        **how: Any,
    ) -> Outputs:
        """Nothing, if the side cannot be run this way."""
        if key not in self._made:
            try:
                with extra(key), ExitStack() as stack:
                    for model in self.side.models:
                        stack.enter_context(within(model))
                    self._made[key] = self._flatten(self.side.run(**how))
            except (SideError, Unrecorded):
                self._made[key] = {}
        return self._made[key]


def parameters(model: Model) -> list[str]:
    return [
        weight.name
        for layer in model.layers()
        for weight in layer.weights
        if is_inexact(weight.dtype) and not weight.buffer and not weight.tied_to
    ]
