"""What a hypothesis is given, what it answers, and when a trial repair counts."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ..backends.programs import Edits, Op, Program
from ..core.relative_error import SENTINEL
from ..core.tensors import Array
from ..core.thresholds import CONFIRMING_GAIN, LIKELY_GAIN
from ..verdict.causes import Cause
from .diff import Diff, diff_of
from .site import Site

# Trials are first judged on this many elements, a quarter of them the worst.
SAMPLE = 2048
# Reruns of one segment. A model has about as many segments, so this is a few runs of it at most.
MAX_RERUNS = 400
COSTLY = 3  # the same, where each is a run of the whole model
# Any few numbers fit a ratio, an offset or another order.
MIN_ELEMENTS = 6
MIN_SAMPLE = 16  # the same, where one of many functions or tensors may fit


# For a config: a pattern for the name of the field that would do this, or "=" and the value that
# the field has now; and the value that it needs.
Wanted = tuple[str, Any]
FACTOR_WANTED = "*"  # in the place of a pattern: any number, times this


class Repair(NamedTuple):
    """A change that would mend the fault, if this is its cause. `confirm` tries it."""

    trial: Array | Edits | None  # the mended tensor, or the edits to the segment that give it
    cause: Cause
    message: str
    weight: str | None = None  # the candidate's weight that it changes
    ambiguous: bool = False  # another cause would be mended alike, so it is at best likely
    shown: bool = False  # a run that the search has made is its trial
    ops: tuple[Op, ...] = ()  # the calls that it changes, if the trial does not show them
    wants: Wanted | None = None
    fitted: Array | None = (
        None  # the numbers that it took from the values, if the message lacks them
    )


class Guess(NamedTuple):
    """A cause that fits, with nothing to try."""

    cause: Cause
    message: str


class Explanation(NamedTuple):
    cause: Cause
    message: str
    confirmed: bool = False
    weight: str | None = None  # the candidate's weight that the repair changed
    layer: str | None = None  # or the module whose calls it changed
    ops: tuple[Op, ...] = ()
    wants: Wanted | None = None
    fitted: Array | None = None
    shown: bool = False


Idea = Repair | Guess


@dataclass(frozen=True, eq=False)
class Fault:
    """A wrong tensor beside the right one. Only `bisect` has a `site` and a `program`."""

    expected: Array
    actual: Array
    mask: Array | None  # the elements that count, in the tensors' shape
    excess: Callable[[Array], float]  # the share of the limit that an error takes: over 1 fails
    site: Site | None = None
    program: Program | None = None  # in the calls that the named causes know
    operations: Program | None = None  # as its framework ran it

    @cached_property
    def diff(self) -> Diff | None:
        """Where the two sides' operations part."""
        size = np.linalg.norm(self._wanted[np.abs(self._wanted) < SENTINEL])
        return diff_of(self.site, self.before[0] / size) if self.site else None

    @cached_property
    def error(self) -> Array:
        dtype = np.result_type(self.actual, np.float32)
        error: Array = np.subtract(self.actual, self.expected, dtype=dtype)
        error[self.actual == self.expected] = 0  # the same infinity
        return error if self.mask is None else np.where(self.mask, error, 0)

    @cached_property
    def sample(self) -> Array:
        """Flat indices of elements that count."""
        size = self.actual.size
        chosen = np.arange(size) if size <= SAMPLE else self._draw(size)
        chosen = chosen[np.isfinite(self.expected.flat[chosen])]
        counted: Array = chosen if self.mask is None else chosen[self.mask.flat[chosen]]
        return counted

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
    def before(self) -> tuple[float, float]:
        return float(np.linalg.norm(self.residual(self.actual))), self.excess(self.actual)

    def distance(self, trial: Array | None) -> float:
        """The share of the error that is left, on the sample."""
        if trial is None or trial.size != self.actual.size:
            return math.inf
        left, before = float(np.linalg.norm(self.residual(trial))), self.before[0]
        if not math.isfinite(left):
            return math.inf
        return left / before if 0 < before < math.inf else 0.0

    def repairs(self, trial: Array | None) -> bool:
        found = confirm(self, Repair(trial, "unknown", ""))
        return found is not None and found.confirmed

    def rerun(self, edits: Edits) -> Array | None:
        """The segment's result with a change, or None if it cannot be run that way."""
        fine = self.operations and edits and next(iter(edits)) in self.operations.ops
        program = self.operations if fine else self.program
        if program is None or next(program.reruns) >= (COSTLY if program.costly else MAX_RERUNS):
            return None
        try:
            result = program.run(edits)
        except Exception:  # a wrong guess may well make the candidate's code raise
            return None
        return result if result.shape == self.actual.shape else None


# The ideas that fit, narrowest first. It is not resumed after one that is confirmed.
Hypothesis = Callable[[Fault], Iterator[Idea]]


def confirm(fault: Fault, idea: Idea) -> Explanation | None:
    """The only way to "confirmed". None for a repair that its trial does not bear out."""
    if isinstance(idea, Guess):
        return Explanation(*idea)
    trial, ops, layers = idea.trial, idea.ops, set()
    if idea.shown:
        return Explanation(idea.cause, idea.message, confirmed=True, shown=True)
    if isinstance(trial, dict):
        ops, layers = (*trial,), {op.layer for op in trial}
        trial = fault.rerun(trial)
    distance, (size, before) = fault.distance(trial), fault.before
    if trial is None or distance > 1 / CONFIRMING_GAIN or before <= 1:
        return None
    excess = fault.excess(trial.reshape(fault.actual.shape))
    if excess <= 1 or (0 < distance < 1 / LIKELY_GAIN and math.isfinite(excess + size)):
        confirmed = excess <= 1 and not idea.ambiguous
        layer = layers.pop() if len(layers) == 1 else None
        return Explanation(
            idea.cause, idea.message, confirmed, idea.weight, layer, ops, idea.wants, idea.fitted
        )
    return None
