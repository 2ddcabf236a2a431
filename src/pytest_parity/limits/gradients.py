"""The measured tolerance for gradients, whose terms may cancel until only rounding is left."""

from __future__ import annotations

import math
from functools import cache

import numpy as np

from ..core.relative_error import RelativeError, relative_error
from ..core.tensors import Array, Tensor, coarsest, roundoff
from ..core.thresholds import (
    EXTRA_RUNS,
    FACTOR,
    FEW_ELEMENTS,
    LOOSE,
    PERTURBED_FACTOR,
    REDRAWN,
    VANISHED,
    VANISHED_IN_FLOAT32,
    ceiling,
)
from ..core.tolerances import Measured
from .noise import Noise
from .reruns import Outputs, Reruns


class Differentiated:
    """One side's loss and gradients, and its reruns."""

    def __init__(self, reruns: Reruns, plain: Outputs, loss: str) -> None:
        self.reruns, self.plain, self.loss = reruns, plain, loss
        side = reruns.side
        self.precision = coarsest(side.precision or plain[loss].dtype, side.arithmetic.autocast)
        self.is_steady = cache(self._is_steady)

    def in_float64(self, path: str) -> Tensor | None:
        return self.reruns.in_float64(self.precision).get(path)

    def is_zero(self, path: str) -> bool:
        """Whether a gradient is nothing but rounding, as that of an attention key's bias is."""
        plain = self.plain[path]
        if not (size := _norm(plain)):
            return True
        upcast = self.in_float64(path)
        if upcast is not None:
            share = VANISHED_IN_FLOAT32 if upcast.dtype == "float32" else VANISHED
            return _norm(upcast) <= share * size
        return any(
            relative_error(plain, moved).whole >= REDRAWN for moved in self._moved(path)
        ) and (self.is_steady())

    def noise(self, path: str) -> RelativeError | None:
        """However large it is, provided that the side is not random."""
        upcast = self.in_float64(path)
        others = self._moved(path) if upcast is None else [upcast]
        if not others:
            return None
        noise = RelativeError.even(roundoff(self.precision))
        for other in others:
            noise |= relative_error(self.plain[path], other)
        return noise if math.isfinite(noise.whole) else None

    def _moved(self, path: str) -> list[Tensor]:
        runs = EXTRA_RUNS if self.plain[path].size < FEW_ELEMENTS else 1
        return [run[path] for run in map(self.reruns.perturbed, range(runs)) if path in run]

    def _is_steady(self) -> bool:
        again = self.reruns.again().get(self.loss)
        limit = FACTOR * roundoff(self.precision)
        return again is not None and relative_error(self.plain[self.loss], again).whole <= limit


class GradientNoise:
    """`Noise` takes a large relative noise for a failed rerun. In a gradient it is ordinary."""

    def __init__(self, reference: Differentiated, candidate: Differentiated) -> None:
        self.reference, self.candidate = reference, candidate
        self.zeros: list[str] = []
        self.loose: list[str] = []
        self._usual = Noise(reference.reruns, candidate.reruns)

    def __call__(self, path: str, ref: Tensor, cand: Tensor, mask: Array | None) -> Measured | None:
        runs = self.reference, self.candidate
        coarse = max(runs, key=lambda run: roundoff(run.precision))
        if path != coarse.loss and self.reference.is_zero(path):
            return self._of_zero(path, ref, cand)
        noise = coarse.noise(path)
        if noise is None or noise.whole <= ceiling(coarse.precision) or not coarse.is_steady():
            return self._usual(path, ref, cand, mask)
        label = coarse.reruns.side.label
        limit = noise * FACTOR
        basis = f"{FACTOR} times the {label}'s rounding noise, which is large where terms cancel"
        if limit.whole <= LOOSE and relative_error(ref, cand) / limit <= 1:
            return Measured(limit, basis)
        of_ref, of_cand = (run.in_float64(path) for run in runs)
        if of_ref is None or of_cand is None:
            self.loose += [path] * (limit.whole > LOOSE)
            return Measured(limit, basis)
        logic = relative_error(of_ref, of_cand) / (limit & RelativeError.even(LOOSE))
        if logic > 1:
            detail = "the difference remains when both sides run in float64"
            return Measured(limit, basis, detail=detail, hidden=logic)
        basis = (
            f"{PERTURBED_FACTOR} times the {label}'s rounding noise, as the two agree in float64"
        )
        return Measured(noise * PERTURBED_FACTOR, basis)

    def _of_zero(self, path: str, ref: Tensor, cand: Tensor) -> Measured:
        basis = "rounding alone, since the reference's gradient is zero but for it"
        error = relative_error(ref, cand)
        if _norm(cand) <= FACTOR * _norm(ref) or self.candidate.is_zero(path):
            self.zeros.append(path)
            return Measured((error | RelativeError.even(1.0)) * FACTOR, basis)
        detail = "the reference's gradient is zero but for rounding, and the candidate's is not"
        return Measured(RelativeError.even(0.5), basis, detail=detail)


def _norm(tensor: Tensor) -> float:
    values = tensor.values().reshape(-1)
    size = float(np.linalg.norm(values))
    # Squares of float32 leave its range outside these.
    return size if 1e-15 < size < 1e15 else float(np.linalg.norm(np.abs(values).astype(np.float64)))
