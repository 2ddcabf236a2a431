"""One side's part in one output, and the noise that its reruns show there."""

from __future__ import annotations

from dataclasses import dataclass

from ..core.masks import select
from ..core.relative_error import RelativeError, relative_error
from ..core.tensors import Array, Tensor, coarsest, roundoff
from ..core.thresholds import EXTRA_RUNS, FACTOR, FEW_ELEMENTS, PERTURBED_FACTOR, SINGLE, ceiling
from ..runners.runner import TF32_DIGITS
from .reruns import Outputs, Reruns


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
        dtype = coarsest(self.plain.dtype, side.precision, side.known.log.autocast)
        return {"complex64": "float32", "complex128": "float64"}.get(dtype, dtype)

    @property
    def tf32(self) -> bool:
        return self.precision == "float32" and self.reruns.side.tf32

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
        upcast = self.in_float64() if self.reruns.side.fallback else None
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
