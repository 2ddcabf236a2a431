"""What a hypothesis is given, what it answers, and when a trial repair counts."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import numpy as np

from ..frameworks.programs import Edits, Program
from ..numerics.tensors import Array
from .site import Site

# A repair must remove most of the error, and not only nudge a faint one under the limit.
CONFIRMING_GAIN = 4
# One that removes this much, and still fails, has found a fault but perhaps not the only one.
LIKELY_GAIN = 100
# Trials are first judged on this many elements, a quarter of them the worst.
SAMPLE = 2048
# Reruns of one stretch. A model has about as many stretches, so this is a few runs of it at most.
MAX_RERUNS = 200
COSTLY = 3  # the same, where each is a run of the whole model
# Any few numbers fit a ratio, an offset or another order.
MIN_ELEMENTS = 6
MIN_SAMPLE = 16  # the same, where one of many functions or tensors may fit


@dataclass(frozen=True)
class Explanation:
    cause: str
    message: str
    confirmed: bool = False
    weight: str | None = None  # the candidate's weight that the repair changed
    layer: str | None = None  # or the layer whose calls it changed


class Hypothesis(Protocol):
    def __call__(self, evidence: Evidence, /) -> Iterator[Explanation]:
        """The accounts that fit, narrowest first. It is not resumed after a confirmed one."""


@dataclass(eq=False)
class Evidence:
    """A wrong tensor beside the right one. Only `bisect` has a `site` and a `program`."""

    expected: Array
    actual: Array
    live: Array | None  # the elements that count, in the tensors' shape
    excess: Callable[[Array], float]  # the share of the limit that an error takes: over 1 fails
    site: Site | None = None
    program: Program | None = None
    reruns: int = 0

    @cached_property
    def error(self) -> Array:
        dtype = np.result_type(self.actual, np.float32)
        error: Array = np.subtract(self.actual, self.expected, dtype=dtype)
        error[self.actual == self.expected] = 0  # the same infinity
        return error if self.live is None else np.where(self.live, error, 0)

    @cached_property
    def sample(self) -> Array:
        """Flat indices of elements that count."""
        size = self.actual.size
        chosen = np.arange(size) if size <= SAMPLE else self._draw(size)
        chosen = chosen[np.isfinite(self.expected.flat[chosen])]
        live: Array = chosen if self.live is None else chosen[self.live.flat[chosen]]
        return live

    def _draw(self, size: int) -> Array:
        count = SAMPLE // 4
        width = size // count
        blocks = np.abs(self.error.reshape(-1)[: count * width]).reshape(count, width)
        worst = blocks.argmax(axis=1) + np.arange(count) * width
        return np.concatenate([worst, np.random.default_rng(0).integers(0, size, SAMPLE - count)])

    def residual(self, trial: Array) -> Array:
        """On the sample. `trial` may be a view in any shape, which is then never copied."""
        residual: Array = trial.flat[self.sample].astype(np.float64) - self._wanted
        return residual

    @cached_property
    def _wanted(self) -> Array:
        return self.expected.flat[self.sample].astype(np.float64)

    @cached_property
    def _before(self) -> tuple[float, float]:
        return float(np.linalg.norm(self.residual(self.actual))), self.excess(self.actual)

    def distance(self, trial: Array | None) -> float:
        """The share of the error that is left, on the sample."""
        if trial is None or trial.size != self.actual.size:
            return math.inf
        left, before = float(np.linalg.norm(self.residual(trial))), self._before[0]
        if not math.isfinite(left):
            return math.inf
        return left / before if 0 < before < math.inf else 0.0

    def repairs(self, trial: Array | None) -> bool:
        return next(self.tried(trial, "", ""), Explanation("", "")).confirmed

    def tried(self, trial: Array | None, cause: str, message: str) -> Iterator[Explanation]:
        """The explanation, if the tensor that its repair gave bears it out."""
        distance = self.distance(trial)
        if trial is None or distance > 1 / CONFIRMING_GAIN or self._before[1] <= 1:
            return
        excess = self.excess(trial.reshape(self.actual.shape))
        if excess <= 1:
            yield Explanation(cause, message, confirmed=True)
        elif 0 < distance < 1 / LIKELY_GAIN and math.isfinite(excess + self._before[0]):
            yield Explanation(cause, message)

    def rerun(self, edits: Edits) -> Array | None:
        """The stretch's result with a change, or None if it cannot be run that way."""
        if self.program is None or self.reruns >= (COSTLY if self.program.costly else MAX_RERUNS):
            return None
        self.reruns += 1
        try:
            result = self.program.run(edits)
        except Exception:  # a wrong guess may well make the candidate's code raise
            return None
        return result if result.shape == self.actual.shape else None

    def edited(self, edits: Edits, cause: str, message: str) -> Iterator[Explanation]:
        layers = {op.layer for op in edits}
        layer = layers.pop() if len(layers) == 1 else None
        return (replace(e, layer=layer) for e in self.tried(self.rerun(edits), cause, message))
