"""The further runs of one side, each made once, and the noise that they show in an output."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..backends.protocol import Capability
from ..backends.runs import Route
from ..core.masks import select
from ..core.relative_error import RelativeError, relative_error
from ..core.tensors import Array, Tensor, coarsest, roundoff
from ..core.thresholds import EXTRA_RUNS, FACTOR, FEW_ELEMENTS, PERTURBED_FACTOR, SINGLE, ceiling
from ..sides.arithmetic import TF32_DIGITS
from ..sides.recordings.scopes import Unavailable, extra
from ..sides.runs import Run, RunError, RunSpec
from ..sides.side import Side
from ..sides.worker.codec import stored

Outputs = dict[str, Tensor]
FOR_NOISE = "to measure its noise"
AGAIN = RunSpec("to see if it repeats itself", "again")


class Reruns:
    """`flatten` turns one of the side's outputs into tensors by path."""

    def __init__(self, side: Side, flatten: Callable[[Any], Outputs]) -> None:
        self.side = side
        self._flatten = flatten
        # The side keeps small outputs only, and these are needed for as long as they are judged.
        self._flattened: dict[RunSpec, Run] = {}

    def following(self, routes: list[Route], slack: float) -> Reruns:
        """New reruns, which make these choices where their own are tied with them."""
        other = copy.copy(self)
        other.side, other._flattened = self.side.following(routes, slack), {}
        return other

    def again(self) -> Outputs:
        return self.outputs(AGAIN)

    def in_float64(self, precision: str, attempt: int = 0, *, dither: bool = False) -> Outputs:
        """The outputs that really came out in float64."""
        if precision == "float64" or Capability.FLOAT64 not in self.side.can:
            return {}
        name = ("dithered" if dither else stored("float64"), precision, attempt)
        outputs = self.outputs(RunSpec(FOR_NOISE, name, upcast_from=precision, dither=dither))
        is_upcast = self.side.arithmetic.is_upcast
        return {path: tensor for path, tensor in outputs.items() if is_upcast(tensor.dtype)}

    def perturbed(self, seed: int) -> Outputs:
        """With the inputs moved by one ulp, or the weights where no input is a float."""
        name, can = (stored("perturbed"), seed), self.side.can
        if self.side.inputs.has_floats() and Capability.RERUN in can:
            return self.outputs(RunSpec(FOR_NOISE, name, perturb_inputs=1000 * seed))
        if Capability.WEIGHTS in can:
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


@dataclass(frozen=True)
class View:
    """One side's part in one output."""

    reruns: Reruns
    path: str
    plain: Tensor
    mask: Array | None
    part: Array | None = None  # the flat indices that count, among what the mask keeps

    @property
    def label(self) -> str:
        return self.reruns.side.label

    @property
    def precision(self) -> str:
        side = self.reruns.side
        dtype = coarsest(self.plain.dtype, side.precision, side.arithmetic.autocast)
        return {"complex64": "float32", "complex128": "float64"}.get(dtype, dtype)

    @property
    def tf32(self) -> bool:
        return self.precision == "float32" and self.reruns.side.arithmetic.tf32

    @property
    def digits(self) -> str:
        """The dtype whose rounding the side's arithmetic has."""
        return TF32_DIGITS if self.tf32 else self.precision

    @property
    def floor(self) -> RelativeError:
        return RelativeError.even(roundoff(self.precision))

    def pick(self, outputs: Outputs) -> Tensor | None:
        tensor = outputs.get(self.path)
        return tensor if tensor is not None and tensor.shape == self.plain.shape else None

    def between(self, first: Tensor, second: Tensor) -> RelativeError:
        return relative_error(self.counted(first), self.counted(second))

    def counted(self, tensor: Tensor) -> Tensor:
        kept = select(tensor, self.mask)
        return kept if self.part is None else kept.take(self.part)

    def in_float64(self) -> Tensor | None:
        upcast = self.pick(self.reruns.in_float64(self.precision))
        if upcast is None or self.between(upcast, self.plain).whole > ceiling(self.digits):
            return None
        return upcast

    def noise(self, error: RelativeError | None = None) -> RelativeError | None:
        upcast = self.in_float64()
        if upcast is None:
            return None
        noise = self.between(upcast, self.plain) | self.floor | self.fallback_noise()
        if not self.is_small() or (error is not None and error / noise <= FACTOR):
            return noise  # further runs could only raise it
        return noise | (self.sensitivity() or noise)

    def fallback_noise(self) -> RelativeError:
        """The rounding that a rerun in float64 still has, from kernels that refuse float64."""
        upcast = self.in_float64() if self.reruns.side.arithmetic.fallback else None
        other = upcast and self.pick(self.reruns.in_float64(self.precision, dither=True))
        return self.between(upcast, other) if upcast and other else RelativeError.even(0.0)

    def is_small(self) -> bool:
        return self.counted(self.plain).size < FEW_ELEMENTS

    def unseen_noise(self, upcast: Tensor) -> RelativeError:
        """The noise of a float32 core that the rerun did not reach, such as a compiled kernel.

        The sign of one is a rerun that changed nothing but the last rounding.
        """
        if self.between(upcast, self.plain).whole > self.floor.whole:
            return self.floor
        return self.sensitivity() or self.floor

    def sensitivity(self) -> RelativeError | None:
        noise = RelativeError.even(
            roundoff(self.digits)
        )  # one ulp of float32 is lost in TF32's rounding
        side = self.reruns.side
        if side.precision is None and "float32" in side.inputs.float_dtypes():
            noise |= RelativeError.even(SINGLE)  # even if the result leaves as a Python float
        for seed in range(EXTRA_RUNS if self.is_small() else 1):
            moved = self.pick(self.reruns.perturbed(seed))
            if moved is None:
                return None
            noise |= self.between(self.plain, moved)
        return noise if noise.whole <= ceiling(self.digits) else None

    def instability(self) -> float:
        """How far the side is from itself, beyond what the order of a parallel sum explains."""
        again = self.pick(self.reruns.again())
        apart = self.between(self.plain, again).whole if again is not None else 0.0
        if again is None or apart == 0:
            return 0.0
        first, second = (self.pick(self.reruns.in_float64(self.precision, n)) for n in (0, 1))
        if first is not None and second is not None:
            random = self.between(first, second).whole > max(SINGLE, self.fallback_noise().whole)
            # State that only the first run met, such as a patch not yet made, shows as well.
            later = (self.between(first, again) | self.floor).whole
            settled = apart > later * (PERTURBED_FACTOR if self.is_small() else FACTOR)
            return apart if random or settled else 0.0
        return apart if apart > PERTURBED_FACTOR * roundoff(self.digits) else 0.0
