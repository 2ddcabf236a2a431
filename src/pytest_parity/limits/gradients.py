"""The limit for a gradient, whose terms may cancel until only rounding is left."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cached_property

import numpy as np

from ..core.relative_error import RelativeError, relative_error
from ..core.tensors import Array, Tensor, coarsest, roundoff
from ..core.thresholds import (
    FACTOR,
    LOOSE,
    NOT_ZERO,
    REDRAWN,
    VANISHED,
    VANISHED_IN_FLOAT32,
    ceiling,
)
from .ladder import (
    CANCELLING,
    CANCELLING_ALIKE,
    FLOAT64,
    ONE_ULP,
    Limit,
    Noise,
    climb,
    limit_from,
    runs_for,
)
from .measured import REMAINS, Measured
from .outputs import OutputLimits
from .reruns import Outputs, Reruns

# Outside these, the squares of a float32 norm leave its range.
SMALLEST_NORM, LARGEST_NORM = 1e-15, 1e15


class Differentiated:
    """One side's loss and gradients, and its reruns."""

    def __init__(self, reruns: Reruns, plain: Outputs, loss: str) -> None:
        self.reruns, self.plain, self.loss = reruns, plain, loss
        side = reruns.side
        self.precision = coarsest(side.precision or plain[loss].dtype, side.arithmetic.autocast)

    @cached_property
    def is_steady(self) -> bool:
        """Whether a second run gives the same loss."""
        again = self.reruns.again().get(self.loss)
        if again is None:
            return False
        apart = relative_error(self.plain[self.loss], again).whole
        return apart <= FACTOR * roundoff(self.precision)

    def in_float64(self, path: str) -> Tensor | None:
        return self.reruns.in_float64(self.precision).get(path)

    def is_zero(self, path: str) -> bool:
        """Whether a gradient is nothing but rounding, as that of an attention key's bias is."""
        plain = self.plain[path]
        size = _norm(plain)
        if not size:
            return True
        upcast = self.in_float64(path)
        if upcast is not None:
            share = VANISHED_IN_FLOAT32 if upcast.dtype == "float32" else VANISHED
            return _norm(upcast) <= share * size
        responses = [relative_error(plain, moved).whole for moved in self._one_ulp_away(path)]
        return any(response >= REDRAWN for response in responses) and self.is_steady

    def noise(self, path: str) -> RelativeError | None:
        """However large it is, which is rounding only if the side is steady."""

        def in_float64() -> list[Tensor]:
            upcast = self.in_float64(path)
            return [] if upcast is None else [upcast]

        reruns = climb({FLOAT64: in_float64, ONE_ULP: lambda: self._one_ulp_away(path)})
        if reruns is None:
            return None
        noise = RelativeError.even(roundoff(self.precision))
        for rerun in reruns:
            noise |= relative_error(self.plain[path], rerun)
        return noise if math.isfinite(noise.whole) else None

    def _one_ulp_away(self, path: str) -> list[Tensor]:
        seeds = range(runs_for(self.plain[path].size))
        return [outputs[path] for outputs in map(self.reruns.perturbed, seeds) if path in outputs]


class GradientLimits:
    """A `Measure`. In an output, a large noise means a failed rerun. In a gradient it is usual."""

    def __init__(self, reference: Differentiated, candidate: Differentiated) -> None:
        self._reference, self._candidate = reference, candidate
        self._as_for_outputs = OutputLimits(reference.reruns, candidate.reruns)
        # The paths of the gradients that say little, for the report.
        self.zeros: list[str] = []
        self.loose: list[str] = []

    def __call__(self, path: str, ref: Tensor, cand: Tensor, mask: Array | None) -> Measured | None:
        coarse = max(self._reference, self._candidate, key=lambda side: roundoff(side.precision))
        if path != coarse.loss and self._reference.is_zero(path):
            return self._of_zero(path, ref, cand)
        size = coarse.noise(path)
        if size is None or size.whole <= ceiling(coarse.precision) or not coarse.is_steady:
            return self._as_for_outputs(path, ref, cand, mask)
        noise = Noise(size, CANCELLING, coarse.reruns.side.label)
        return self._where_terms_cancel(path, noise, relative_error(ref, cand))

    def _where_terms_cancel(self, path: str, noise: Noise, error: RelativeError) -> Measured:
        """A limit that is loose, or that the error is over, leaves the verdict to float64."""
        limit = limit_from(noise)
        is_loose = limit.value.whole > LOOSE
        if not is_loose and limit.allows(error):
            return Measured(limit)
        of_ref, of_cand = self._reference.in_float64(path), self._candidate.in_float64(path)
        if of_ref is None or of_cand is None:
            if is_loose:
                self.loose.append(path)
            return Measured(limit)
        used = relative_error(of_ref, of_cand) / (limit.value & RelativeError.even(LOOSE))
        if used > 1:
            return Measured(limit, detail=REMAINS, hidden=used)
        return Measured(limit_from(replace(noise, rung=CANCELLING_ALIKE)))

    def _of_zero(self, path: str, ref: Tensor, cand: Tensor) -> Measured:
        """An error relative to mere rounding means nothing, so the limit follows the verdict."""
        basis = "rounding alone, since the reference's gradient is zero but for it"
        if _norm(cand) <= FACTOR * _norm(ref) or self._candidate.is_zero(path):
            self.zeros.append(path)
            all_of_it = relative_error(ref, cand) | RelativeError.even(1.0)
            return Measured(replace(limit_from(Noise(all_of_it, CANCELLING)), basis=basis))
        detail = "the reference's gradient is zero but for rounding, and the candidate's is not"
        return Measured(Limit(RelativeError.even(NOT_ZERO), basis), detail=detail)


def _norm(tensor: Tensor) -> float:
    values = tensor.values().reshape(-1)
    norm = float(np.linalg.norm(values))
    if SMALLEST_NORM < norm < LARGEST_NORM:
        return norm
    return float(np.linalg.norm(np.abs(values).astype(np.float64)))
