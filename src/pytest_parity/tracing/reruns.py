"""The further runs of one side from which its rounding noise is measured. Each is made once."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

from ..frameworks.protocol import Model, Route
from ..models.recordings.scopes import Unrecorded, extra
from ..models.sides import Side, SideError
from ..numerics.tensors import Tensor, is_inexact

Outputs = dict[str, Tensor]
Within = Callable[[Model], AbstractContextManager[None]]


class Reruns:
    """`flatten` turns one of the side's outputs into tensors by path."""

    def __init__(self, side: Side, flatten: Callable[[Any], Outputs]) -> None:
        self.side = side
        self._flatten = flatten
        self._made: dict[Any, Outputs] = {}

    def following(self, routes: list[Route], slack: float) -> Reruns:
        """New reruns, which make these choices where their own are tied with them."""
        other = copy.copy(self)
        other.side, other._made = self.side.following(routes, slack), {}
        return other

    def again(self) -> Outputs:
        return self.run("again")

    def wide(self, precision: str, attempt: int = 0, *, dither: bool = False) -> Outputs:
        """The outputs that really came out in float64."""
        if precision == "float64":
            return {}
        key = ("dithered" if dither else "wide", precision, attempt)
        outputs = self.run(key, wide=precision, dither=dither)
        return {path: t for path, t in outputs.items() if self.side.is_upcast(t.dtype)}

    def nudged(self, seed: int) -> Outputs:
        """With the inputs moved by one ulp, or the weights where no input is a float."""
        seeds = itertools.count(1000 * seed)
        if self.side.inputs.has_floats():
            return self.run(("nudged", seed), alter=lambda tensor: tensor.nudged(next(seeds)))
        if not self.side.models:
            return {}
        return self.run(("nudged", seed), within=lambda m: m.nudged(parameters(m), seed))

    def run(self, key: Any, within: Within = lambda model: nullcontext(), **how: Any) -> Outputs:
        """Nothing, if the side cannot be run this way."""
        if key not in self._made:
            label = key if self.side.options.routes is None else ("routed", key)
            with extra(label):
                self._made[key] = self._first_that_runs(within, how)
        return self._made[key]

    def _first_that_runs(self, within: Within, how: dict[str, Any]) -> Outputs:
        """Code that refuses float64 by name, as a kernel's wrapper does, is told another dtype."""
        side, wide = self.side, how.get("wide")
        searching = wide and side.known.upcasts is None
        claims = [None, wide, "float32"] if searching else [side.known.claimed_dtype]
        for claim in dict.fromkeys(claims):
            side.known.claimed_dtype = claim
            try:
                with ExitStack() as stack:
                    for model in side.models:
                        stack.enter_context(within(model))
                    stack.enter_context(side.resetting())
                    outputs = self._flatten(side.run(**how))
            except SideError:
                continue
            except Unrecorded:
                return {}
            if searching:
                side.known.upcasts = True
            return outputs
        if searching:
            side.known.upcasts, side.known.claimed_dtype = False, None
        return {}


def parameters(model: Model) -> list[str]:
    return [
        weight.name
        for layer in model.layers()
        for weight in layer.weights
        if is_inexact(weight.dtype) and not weight.buffer and not weight.tied_to
    ]
