"""The limit for the logits of each decoding step."""

from __future__ import annotations

from dataclasses import replace
from functools import cache

from ..core.relative_error import relative_error
from ..core.tensors import Array, Tensor
from .ladder import among
from .measured import Measured
from .outputs import OutputLimits
from .reruns import Outputs


class StepLimits:
    """A `Measure`. Logits share most of their rounding error, so a step is like one element."""

    def __init__(self, limits: OutputLimits, ref: Outputs, cand: Outputs) -> None:
        self._limits, self._ref, self._cand = limits, ref, cand
        self._alone = cache(self._measure_alone)

    def __call__(self, path: str, ref: Tensor, cand: Tensor, mask: Array | None) -> Measured | None:
        """The limit is that of the step as it was decoded, whatever tensors are held to it."""
        measured = self._alone(path)
        if measured is None or measured.of_part:
            return measured
        peers = [step.limit for step in map(self._alone, self._ref) if step]
        return replace(measured, limit=among(measured.limit, peers))

    def _measure_alone(self, path: str) -> Measured | None:
        ref, cand = self._ref[path], self._cand[path]
        if ref.shape != cand.shape or not relative_error(ref, cand).whole:
            return None
        return self._limits(path, ref, cand, None)
