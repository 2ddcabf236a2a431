"""One side's part in one output, and what that side's reruns show of it."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ..backends.protocol import Capability
from ..core.masks import select
from ..core.relative_error import RelativeError, relative_error
from ..core.tensors import HALF, Array, Tensor, coarsest, roundoff
from ..core.thresholds import PERTURBED_FACTOR, SINGLE, ceiling
from ..sides.arithmetic import TF32_DIGITS
from ..sides.runs import RunSpec
from ..sides.side import Side
from .ladder import FLOAT64, Noise, Rung, is_few, limit_from, runs_for
from .reruns import Outputs, Reruns

_REAL_PART = {"complex64": "float32", "complex128": "float64"}


@dataclass(frozen=True)
class SideOutput:
    reruns: Reruns
    path: str
    plain: Tensor  # from the side's ordinary run
    mask: Array | None
    part: Array | None = None  # the flat indices that count, among what the mask keeps
    may_cancel: bool = False  # so that its noise has no ceiling

    @property
    def side(self) -> Side:
        return self.reruns.side

    @property
    def label(self) -> str:
        return self.side.label

    @property
    def can_be_rerun(self) -> bool:
        return Capability.RERUN in self.side.can

    @property
    def precision(self) -> str:
        dtype = coarsest(self.plain.dtype, self.side.precision, self.side.arithmetic.autocast)
        return _REAL_PART.get(dtype, dtype)

    @property
    def has_tf32(self) -> bool:
        return self.precision == "float32" and self.side.arithmetic.tf32

    @property
    def digits(self) -> str:
        """The dtype whose rounding the side's arithmetic has."""
        return TF32_DIGITS if self.has_tf32 else self.precision

    @property
    def is_lossy(self) -> bool:
        return self.digits in HALF

    @property
    def floor(self) -> RelativeError:
        """No noise is less than one rounding."""
        return RelativeError.even(roundoff(self.precision))

    @property
    def elements(self) -> int:
        return self.counted(self.plain).size

    def counted(self, tensor: Tensor) -> Tensor:
        kept = select(tensor, self.mask)
        return kept if self.part is None else kept.take(self.part)

    def between(self, first: Tensor, second: Tensor) -> RelativeError:
        return relative_error(self.counted(first), self.counted(second))

    def as_noise(self, size: RelativeError, rung: Rung, other: str = "") -> Noise:
        return Noise(size, rung, self.label, other, self.digits)

    def rerun(self, spec: RunSpec) -> Tensor | None:
        return self._pick(self.reruns.outputs(spec))

    def _pick(self, outputs: Outputs) -> Tensor | None:
        tensor = outputs.get(self.path)
        if tensor is None or tensor.shape != self.plain.shape:
            return None
        return tensor

    def _is_rounding(self, moved: RelativeError) -> bool:
        """A rerun that is further off computed something else, or the side is chaotic."""
        if self.may_cancel or (self.reruns.is_far and self.is_lossy):
            return math.isfinite(moved.whole)
        return moved.whole <= ceiling(self.digits)

    def in_float64(self) -> Tensor | None:
        upcast = self._pick(self.reruns.in_float64(self.precision))
        if upcast is None or not self._is_rounding(self.between(upcast, self.plain)):
            return None
        return upcast

    def rounding_noise(self, error: RelativeError | None = None) -> RelativeError | None:
        """How far it is from its rerun in float64. `error` spares runs that could not matter."""
        upcast = self.in_float64()
        if upcast is None:
            return None
        noise = self.between(upcast, self.plain) | self.floor | self.kernel_noise()
        if not is_few(self.elements):
            return noise
        if error is not None and limit_from(Noise(noise, FLOAT64)).allows(error):
            return noise  # further runs could only raise it
        return noise | (self.response() or noise)

    def perturbed(self, seed: int) -> Tensor | None:
        return self._pick(self.reruns.perturbed(seed))

    def response(self) -> RelativeError | None:
        """How far it moves when each input moves by one ulp."""
        # Under TF32 one ulp of float32 is lost in the rounding, so the least is TF32's own.
        response = RelativeError.even(roundoff(self.digits))
        if self.side.precision is None and "float32" in self.side.inputs.float_dtypes():
            response |= RelativeError.even(SINGLE)  # even if the result leaves as a Python float
        for seed in range(runs_for(self.elements)):
            moved = self.perturbed(seed)
            if moved is None:
                return None
            response |= self.between(self.plain, moved)
        return response if self._is_rounding(response) else None

    def kernel_noise(self) -> RelativeError:
        """The rounding that a rerun in float64 still has, from kernels that refuse float64."""
        return self._dither_noise() if self.side.arithmetic.fallback else RelativeError.even(0.0)

    def angle_noise(self) -> RelativeError:
        """What float32 does to the large angles of a 16-bit side, whose other noise hides that."""
        arithmetic = self.side.arithmetic
        # With a kernel that falls back, `kernel_noise` has the angles' too.
        if self.precision in HALF and arithmetic.has_large_angles and not arithmetic.fallback:
            return self._dither_noise()
        return RelativeError.even(0.0)

    def _dither_noise(self) -> RelativeError:
        upcast = self.in_float64()
        if upcast is None:
            return RelativeError.even(0.0)
        dithered = self._pick(self.reruns.in_float64(self.precision, dither=True))
        if dithered is None:
            return RelativeError.even(0.0)
        return self.between(upcast, dithered)

    def unreached_noise(self, upcast: Tensor) -> RelativeError:
        """The noise of a float32 core that the rerun did not reach, such as a compiled kernel.

        The sign of one is a rerun that changed nothing but the last rounding.
        """
        if self.between(upcast, self.plain).whole > self.floor.whole:
            return self.floor
        return self.response() or self.floor

    def instability(self) -> float:
        """How far the side is from itself, beyond what the order of a parallel sum explains."""
        again = self._pick(self.reruns.again())
        if again is None:
            return 0.0
        apart = self.between(self.plain, again).whole
        if apart == 0 or self._is_order_of_sums(again, apart):
            return 0.0
        return apart

    def _is_order_of_sums(self, again: Tensor, apart: float) -> bool:
        first = self._pick(self.reruns.in_float64(self.precision, attempt=0))
        second = self._pick(self.reruns.in_float64(self.precision, attempt=1))
        if first is None or second is None:
            return apart <= PERTURBED_FACTOR * roundoff(self.digits)
        # In float64 another order moves next to nothing, and randomness as much as ever.
        if self.between(first, second).whole > max(SINGLE, self.kernel_noise().whole):
            return False
        # State that only the first run met, such as a patch not yet made, shows as well.
        noise_since = self.between(first, again) | self.floor
        noise = Noise(noise_since, FLOAT64, by_luck=is_few(self.elements))
        return apart <= limit_from(noise).value.whole


@dataclass(frozen=True)
class Observed:
    """An output's noise, with the side that showed it."""

    noise: Noise
    source: SideOutput
    other: SideOutput
