"""What a hypothesis is given, what it answers, and when a trial repair counts."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ..backends.programs import Edits, Op, Program
from ..core.tensors import Array
from ..core.thresholds import CONFIRMING_GAIN, LIKELY_GAIN, SENTINEL
from ..verdict.causes import Cause
from .calls import shape_of
from .diff import Diff, diff_of
from .site import Site

# Trials are first judged on this many elements, a quarter of them the worst.
SAMPLE = 2048
# Reruns of one segment. A model has about as many segments, so this is a few runs of it at most.
MAX_RERUNS = 400
MAX_COSTLY_RERUNS = 3  # the same, where each is a run of the whole model
# Any few numbers fit a ratio, an offset or another order.
MIN_ELEMENTS = 6
MIN_SAMPLE = 16  # the same, where one of many functions or tensors may fit


class FieldNamed(NamedTuple):
    """A field of the config whose name has this pattern may need this value."""

    pattern: str
    value: Any


class FieldHolding(NamedTuple):
    """A field of the config that now has the wrong value may need this one."""

    wrong: Any
    value: Any


class FieldFactor(NamedTuple):
    """Some float of the config may be off by this factor."""

    value: float


# How a change to the candidate's config might make a repair. `settings.py` looks for the field.
Wanted = FieldNamed | FieldHolding | FieldFactor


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
    fitted: Array | None = None  # numbers taken from the values, which a second input must repeat
    edits: Edits | None = None  # those that gave the trial, if it is a tensor
    belongs_in: str | None = None  # the candidate's module to mend, if no changed call shows it


class Guess(NamedTuple):
    """A cause that fits, with nothing to try."""

    cause: Cause
    message: str


Idea = Repair | Guess


class Explanation(NamedTuple):
    """An idea that `confirm` has accepted, as confirmed or as likely."""

    cause: Cause
    message: str
    confirmed: bool = False
    weight: str | None = None  # the candidate's weight that the repair changed
    layer: str | None = None  # or the module whose calls it changed
    ops: tuple[Op, ...] = ()
    wants: Wanted | None = None
    fitted: Array | None = None
    shown: bool = False
    mends: bool = False  # its trial passed, though another cause may do as well
    edits: Edits | None = None  # of its trial, if that changed calls
    belongs_in: str | None = None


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

    @property
    def calls(self) -> list[Op]:
        """Those of the `program`, or none if there is none."""
        return self.program.ops if self.program else []

    def calls_named(self, *names: str) -> list[Op]:
        return self.program.named(*names) if self.program else []

    @cached_property
    def diff(self) -> Diff | None:
        """Where the two sides' operations part."""
        if self.site is None:
            return None
        expected = self.expected_sample
        size = np.linalg.norm(expected[np.abs(expected) < SENTINEL])
        return diff_of(self.site, self.error_size / size)

    @cached_property
    def nearby_lengths(self) -> set[int]:
        """The lengths of axes that a wrong factor may come from."""
        shapes = [self.actual.shape, *map(shape_of, self.calls)]
        if self.site:
            shapes += [weight.shape for weight in self.site.layer.weights]
        return {length for shape in shapes for length in shape}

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
        """The worst element of each block, so that one wrong row is seen, and others at random."""
        count = SAMPLE // 4
        width = size // count
        blocks = np.abs(self.error.reshape(-1)[: count * width]).reshape(count, width)
        worst = blocks.argmax(axis=1) + np.arange(count) * width
        return np.concatenate([worst, np.random.default_rng(0).integers(0, size, SAMPLE - count)])

    def sample_of(self, values: Array) -> Array:
        """In float64. `values` may be a view in any shape, which is then never copied."""
        return values.flat[self.sample].astype(np.float64)

    @cached_property
    def expected_sample(self) -> Array:
        return self.sample_of(self.expected)

    def residual(self, trial: Array) -> Array:
        """The error that a trial leaves, on the sample."""
        residual: Array = self.sample_of(trial) - self.expected_sample
        return residual

    @cached_property
    def error_size(self) -> float:
        """The norm of the candidate's error, on the sample."""
        return float(np.linalg.norm(self.residual(self.actual)))

    @cached_property
    def is_within_limit(self) -> bool:
        """Whether the candidate's own values pass, so that a trial which passes shows nothing."""
        return self.excess(self.actual) <= 1

    def distance(self, trial: Array | None) -> float:
        """The share of the error that is left, on the sample."""
        if trial is None or trial.size != self.actual.size:
            return math.inf
        left = float(np.linalg.norm(self.residual(trial)))
        if not math.isfinite(left):
            return math.inf
        return left / self.error_size if 0 < self.error_size < math.inf else 0.0

    def repairs(self, trial: Array | None) -> bool:
        explanation = confirm(self, Repair(trial, "unknown", ""))
        return explanation is not None and explanation.confirmed

    def rerun(self, edits: Edits) -> Array | None:
        """The segment's result with a change, or None if it cannot be run that way."""
        program = self._program_of(edits)
        if program is None:
            return None
        if next(program.reruns) >= (MAX_COSTLY_RERUNS if program.costly else MAX_RERUNS):
            return None
        try:
            result = program.run(edits)
        except Exception:  # a wrong guess may well make the candidate's code raise
            return None
        return result if result.shape == self.actual.shape else None

    def _program_of(self, edits: Edits) -> Program | None:
        """The one whose calls are edited."""
        if self.operations and edits and next(iter(edits)) in self.operations.ops:
            return self.operations
        return self.program


# The ideas that fit, narrowest first. It is not resumed after one that is confirmed.
Hypothesis = Callable[[Fault], Iterator[Idea]]


def confirm(fault: Fault, idea: Idea) -> Explanation | None:
    """The only way to "confirmed". None for a repair that its trial does not bear out."""
    if isinstance(idea, Guess):
        return Explanation(idea.cause, idea.message)
    if idea.shown:
        return Explanation(
            idea.cause, idea.message, confirmed=True, shown=True, belongs_in=idea.belongs_in
        )
    if isinstance(idea.trial, dict):
        trial, ops, layer = fault.rerun(idea.trial), tuple(idea.trial), only_layer(idea.trial)
    else:
        trial, ops, layer = idea.trial, idea.ops, None

    left = fault.distance(trial)
    if trial is None or left > 1 / CONFIRMING_GAIN or fault.is_within_limit:
        return None
    excess = fault.excess(trial.reshape(fault.actual.shape))
    passes = excess <= 1
    nearly_passes = 0 < left < 1 / LIKELY_GAIN and math.isfinite(excess + fault.error_size)
    if not (passes or nearly_passes):
        return None
    confirmed = passes and not idea.ambiguous
    explanation = Explanation(
        idea.cause, idea.message, confirmed, idea.weight, layer, ops, idea.wants, idea.fitted
    )
    edits = idea.trial if isinstance(idea.trial, dict) else idea.edits
    return explanation._replace(mends=passes, edits=edits, belongs_in=idea.belongs_in)


def only_layer(calls: Iterable[Op]) -> str | None:
    """The module that makes all these calls, if one does."""
    layers = {op.layer for op in calls}
    return layers.pop() if len(layers) == 1 else None
