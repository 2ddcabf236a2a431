"""The measured tolerance for gradients, whose terms may cancel until only rounding is left."""

from __future__ import annotations

import math
from functools import cache

import numpy as np

from ..numerics.spread import Spread, spread
from ..numerics.tensors import Array, Tensor, coarsest, roundoff
from ..numerics.tolerances import Measured
from .limits import EXTRA_RUNS, FACTOR, FEW_ELEMENTS, NUDGE_FACTOR, ceiling
from .noise import Noise
from .reruns import Outputs, Reruns

# A relative limit over this says little, so the two are also held to it in float64, if they can be.
LOOSE = 0.05
# In float64 a true zero shrinks by 2^-29. A small gradient stays, however noisy it was.
VANISHED = 1e-5
# On a device with no float64, from float16 to float32, it shrinks by 2^-13.
VANISHED_IN_FLOAT32 = 1e-2
# Two draws of pure noise differ by about 1.4 times their size.
REDRAWN = 0.5


class Run:
    """One side's loss and gradients, and its reruns."""

    def __init__(self, reruns: Reruns, plain: Outputs, loss: str) -> None:
        self.reruns, self.plain, self.loss = reruns, plain, loss
        side = reruns.side
        self.precision = coarsest(side.precision or plain[loss].dtype, side.known.log.autocast)
        self.is_steady = cache(self._is_steady)

    def wide(self, path: str) -> Tensor | None:
        return self.reruns.wide(self.precision).get(path)

    def is_zero(self, path: str) -> bool:
        """Whether a gradient is nothing but rounding, as that of an attention key's bias is."""
        plain = self.plain[path]
        if not (size := _norm(plain)):
            return True
        wide = self.wide(path)
        if wide is not None:
            share = VANISHED_IN_FLOAT32 if wide.dtype == "float32" else VANISHED
            return _norm(wide) <= share * size
        return any(spread(plain, moved).whole >= REDRAWN for moved in self._moved(path)) and (
            self.is_steady()
        )

    def noise(self, path: str) -> Spread | None:
        """However large it is, provided that the side is not random."""
        wide = self.wide(path)
        others = self._moved(path) if wide is None else [wide]
        if not others:
            return None
        noise = Spread.even(roundoff(self.precision))
        for other in others:
            noise |= spread(self.plain[path], other)
        return noise if math.isfinite(noise.whole) else None

    def _moved(self, path: str) -> list[Tensor]:
        runs = EXTRA_RUNS if self.plain[path].size < FEW_ELEMENTS else 1
        return [run[path] for run in map(self.reruns.nudged, range(runs)) if path in run]

    def _is_steady(self) -> bool:
        again = self.reruns.again().get(self.loss)
        limit = FACTOR * roundoff(self.precision)
        return again is not None and spread(self.plain[self.loss], again).whole <= limit


class GradientNoise:
    """`Noise` takes a large relative noise for a failed rerun. In a gradient it is ordinary."""

    def __init__(self, reference: Run, candidate: Run) -> None:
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
        if limit.whole <= LOOSE and spread(ref, cand) / limit <= 1:
            return Measured(limit, basis)
        ours, theirs = (run.wide(path) for run in runs)
        if ours is None or theirs is None:
            self.loose += [path] * (limit.whole > LOOSE)
            return Measured(limit, basis)
        logic = spread(ours, theirs) / (limit & Spread.even(LOOSE))
        if logic > 1:
            detail = "the difference remains when both sides run in float64"
            return Measured(limit, basis, detail=detail, hidden=logic)
        basis = f"{NUDGE_FACTOR} times the {label}'s rounding noise, as the two agree in float64"
        return Measured(noise * NUDGE_FACTOR, basis)

    def _of_zero(self, path: str, ref: Tensor, cand: Tensor) -> Measured:
        basis = "rounding alone, since the reference's gradient is zero but for it"
        error = spread(ref, cand)
        if _norm(cand) <= FACTOR * _norm(ref) or self.candidate.is_zero(path):
            self.zeros.append(path)
            return Measured((error | Spread.even(1.0)) * FACTOR, basis)
        detail = "the reference's gradient is zero but for rounding, and the candidate's is not"
        return Measured(Spread.even(0.5), basis, detail=detail)


def _norm(tensor: Tensor) -> float:
    values = tensor.values().reshape(-1)
    size = float(np.linalg.norm(values))
    # Squares of float32 leave its range outside these.
    return size if 1e-15 < size < 1e15 else float(np.linalg.norm(np.abs(values).astype(np.float64)))
