"""The further runs of one side, each made once, with their outputs as tensors by path."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

from ..backends.protocol import Capability
from ..backends.runs import Route
from ..core.tensors import Tensor
from ..sides.recordings.scopes import Unavailable, extra
from ..sides.runs import Run, RunError, RunSpec
from ..sides.side import Side
from ..sides.worker.codec import stored

Outputs = dict[str, Tensor]
FOR_NOISE = "to measure its noise"
AGAIN = RunSpec("to see if it repeats itself", "again")
# Each input of a perturbed run takes the next seed, so the runs start this far apart.
SEEDS_PER_RUN = 1000


class Reruns:
    """`flatten` turns one of the side's outputs into tensors by path."""

    def __init__(self, side: Side, flatten: Callable[[Any], Outputs], is_far: bool = False) -> None:
        self.side = side
        self.is_far = is_far  # its input has far positions, where 16 bits may lose every digit
        self._flatten = flatten
        # The side keeps small outputs only, and these are needed for as long as they are judged.
        self._flattened: dict[RunSpec, Run] = {}

    def following(self, routes: list[Route], slack: float) -> Reruns:
        """New reruns, which make these choices where their own are tied with them."""
        follower = copy.copy(self)
        follower.side = self.side.following(routes, slack)
        follower._flattened = {}
        return follower

    def again(self) -> Outputs:
        return self.outputs(AGAIN)

    def in_float64(self, precision: str, attempt: int = 0, *, dither: bool = False) -> Outputs:
        """The outputs that really came out in float64."""
        if precision == "float64" or Capability.FLOAT64 not in self.side.can:
            return {}
        kind = "dithered" if dither else stored("float64")
        name = (kind, precision, attempt)
        outputs = self.outputs(RunSpec(FOR_NOISE, name, upcast_from=precision, dither=dither))
        is_upcast = self.side.arithmetic.is_upcast
        return {path: tensor for path, tensor in outputs.items() if is_upcast(tensor.dtype)}

    def perturbed(self, seed: int) -> Outputs:
        """With the inputs moved by one ulp, or the weights where no input is a float."""
        name = (stored("perturbed"), seed)
        if self.side.inputs.has_floats() and Capability.RERUN in self.side.can:
            return self.outputs(RunSpec(FOR_NOISE, name, perturb_inputs=SEEDS_PER_RUN * seed))
        if Capability.WEIGHTS in self.side.can:
            return self.outputs(RunSpec(FOR_NOISE, name, perturb_weights=(None, seed)))
        return {}

    def outputs(self, spec: RunSpec) -> Outputs:
        outputs: Outputs = self.run(spec).output
        return outputs

    def run(self, spec: RunSpec) -> Run:
        """With its tensors by path for an output. There are none if the side cannot be run so."""
        if spec not in self._flattened:
            try:
                run = self.side.run(spec)
                # A recording may lack a field of the output, which only this shows.
                with extra(spec.name):
                    self._flattened[spec] = Run(self._flatten(run.output), run.log)
            except (RunError, Unavailable):
                self._flattened[spec] = Run({})
        return self._flattened[spec]
