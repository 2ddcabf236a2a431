"""The further runs of one side from which its rounding noise is measured. Each is made once."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

from ..backends.protocol import Capability
from ..backends.runs import Route
from ..core.tensors import Tensor
from ..runners.recordings.scopes import Unrecorded, extra
from ..runners.runner import RunError, Runner, RunSpec
from ..runners.worker.codec import stored

Outputs = dict[str, Tensor]
FOR_NOISE = "to measure its noise"


class Reruns:
    """`flatten` turns one of the side's outputs into tensors by path."""

    def __init__(self, side: Runner, flatten: Callable[[Any], Outputs]) -> None:
        self.side = side
        self._flatten = flatten
        self._made: dict[RunSpec, Outputs] = {}

    def following(self, routes: list[Route], slack: float) -> Reruns:
        """New reruns, which make these choices where their own are tied with them."""
        other = copy.copy(self)
        other.side, other._made = self.side.following(routes, slack), {}
        return other

    def again(self) -> Outputs:
        return self.run("again", RunSpec("to see if it repeats itself"))

    def in_float64(self, precision: str, attempt: int = 0, *, dither: bool = False) -> Outputs:
        """The outputs that really came out in float64."""
        if precision == "float64" or Capability.FLOAT64 not in self.side.can:
            return {}
        label = ("dithered" if dither else stored("float64"), precision, attempt)
        spec = RunSpec(FOR_NOISE, upcast_from=precision, dither=dither, attempt=attempt)
        return {p: t for p, t in self.run(label, spec).items() if self.side.is_upcast(t.dtype)}

    def perturbed(self, seed: int) -> Outputs:
        """With the inputs moved by one ulp, or the weights where no input is a float."""
        label, can = (stored("perturbed"), seed), self.side.can
        if self.side.inputs.has_floats() and Capability.RERUN in can:
            return self.run(label, RunSpec(FOR_NOISE, perturb_inputs=1000 * seed))
        if Capability.WEIGHTS in can:
            return self.run(label, RunSpec(FOR_NOISE, perturb_weights=(None, seed)))
        return {}

    def run(self, label: Any, spec: RunSpec) -> Outputs:
        """Nothing, if the side cannot be run this way. A recording keeps the run under `label`."""
        if spec not in self._made:
            with extra(label if self.side.options.routes is None else ("routed", label)):
                self._made[spec] = self._first_that_runs(spec)
        return self._made[spec]

    def _first_that_runs(self, spec: RunSpec) -> Outputs:
        """Code that refuses float64 by name, as a kernel's wrapper does, is told another dtype."""
        known = self.side.known
        searching = spec.upcast_from and known.upcasts is None
        claims = [None, spec.upcast_from, "float32"] if searching else [known.claimed_dtype]
        for claim in dict.fromkeys(claims):
            known.claimed_dtype = claim
            try:
                outputs: Outputs = self.side.run(spec, keep=self._flatten)
            except RunError:
                continue
            except Unrecorded:
                return {}
            if searching:
                known.upcasts = True
            return outputs
        if searching:
            known.upcasts, known.claimed_dtype = False, None
        return {}
