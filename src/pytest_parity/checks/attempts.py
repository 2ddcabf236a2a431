"""Two sides' verdict on each variation of an input, reached once and within a budget of runs."""

from __future__ import annotations

import logging
import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..core.masks import select
from ..core.relative_error import relative_error
from ..core.tensors import Tensor, is_inexact
from ..core.thresholds import CLOSE_IN_HALF
from ..errors import WorkerError
from ..inputs.fields import MASKS, Given
from ..inputs.padded_outputs import Shapes, real_positions
from ..inputs.variations import Maker, Variation
from ..results import Check, Outcome
from ..sides.inputs import Inputs
from ..sides.runs import Allowance, RunError, RunSpec
from ..sides.side import Side
from ..sides.specs import is_alive
from .compare import Criteria, tensors_of
from .outputs import judge_runs, raised

logger = logging.getLogger(__name__)

NAME = "probe"
GIVEN = "the given input"
# The elements of an output. Judging one takes about 30 bytes for each.
MAX_OUTPUT = 1 << 28


@dataclass(frozen=True)
class Attempt:
    outcome: Outcome
    check: Check | None = None
    mask: Any = None
    shapes: Shapes | None = None  # of the reference's outputs
    why: str = ""


class Attempts:
    """The variation None is the given input, which is tried whatever the budget."""

    def __init__(
        self, reference: Side, candidate: Side, criteria: Criteria, given: Given, budget: int
    ) -> None:
        self.unlimited, self.criteria, self.given = (reference, candidate), criteria, given
        self._budget, self._allowances = budget, (Allowance(), Allowance())
        self.sides = reference.within(self._allowances[0]), candidate.within(self._allowances[1])
        self.maker = Maker(given, {}, reference.seed or 0)
        self.made: dict[Variation | None, Attempt] = {}

    def __getitem__(self, variation: Variation | None) -> Attempt:
        """Raises `OverBudget`."""
        if variation not in self.made:
            try:
                attempt = self._judge(variation)
            except (MemoryError, WorkerError):  # a worker that takes too much is killed
                attempt = Attempt("out of memory", why="the comparison")
            logger.debug("%s: %s %s", variation or GIVEN, attempt.outcome, attempt.why)
            if variation and attempt.check:  # the outputs would fill the memory
                attempt = replace(attempt, check=replace(attempt.check, ref=None, cand=None))
            self.made[variation] = attempt
        return self.made[variation]

    def differs(self, variation: Variation) -> bool | None:
        return {"differs": True, "agrees": False}.get(self[variation].outcome)

    def inputs(self, variation: Variation | None) -> Inputs:
        return self.maker.inputs(variation) if variation else self.given.inputs

    @property
    def alive(self) -> bool:
        return all(is_alive(side.models[0].native) for side in self.sides)

    def allow(self) -> None:
        """Half of what is left to each side, so that together they cannot pass the budget."""
        left = max(self._budget - sum(allowance.spent for allowance in self._allowances), 0)
        for allowance in self._allowances:
            allowance.left = left // 2

    def _judge(self, variation: Variation | None) -> Attempt:
        if variation and self._is_too_large(variation):
            return Attempt("too large")
        other, inputs = self._shapes_at_another_length(variation), self.inputs(variation)
        reference, candidate = (side.given(inputs) for side in self.sides)
        mask, shapes = self.criteria.mask, None
        if variation:
            self.allow()
        try:
            ref = reference.run().output
            shapes = _shapes(ref)
            mask = self._mask(variation, shapes, other)
            if variation and _has_nan(ref, mask):
                return Attempt("refused", why="NaN")
            cand = candidate.run().output
        except RunError as error:
            failure = raised(NAME, NAME, [error])
            if error.out_of_memory or not self.alive:
                return Attempt("out of memory", failure, why=f"the {error.label}")
            outcome: Outcome = "refused" if error.label == reference.label else "differs"
            return Attempt(outcome, failure, mask, shapes, error.summary)
        criteria = replace(self.criteria, mask=mask)
        check = judge_runs(NAME, "bisect", reference, candidate, ref, cand, criteria)
        if not check.ok and variation and self._is_misled(variation, ref, check, mask):
            return Attempt("refused", why="its own result changes with padding on the left")
        return Attempt("agrees" if check.ok else "differs", check, mask, shapes)

    def _is_misled(self, variation: Variation, ref: Any, check: Check, mask: Any) -> bool:
        """An output that is pooled at the first position is not meant for padding on the left."""
        real, padding = variation.real(), variation.padding
        failed = [row.path for row in check.rows if not row.ok]
        pooled = isinstance(mask, dict) and mask.keys().isdisjoint(failed)
        if real is None or padding is None or padding.side != "left" or not pooled:
            return False
        cut = replace(variation, padding=None).resized(padding.axis, int(real[1].sum()))
        self.allow()
        with suppress(RunError):
            spec = RunSpec("to see if padding changes it")
            plain = self.sides[0].given(self.inputs(cut)).run(spec).output
            pairs = (both for path, both in tensors_of(plain, ref).items() if path in failed)
            rows = (
                [Tensor.of(t.values()[1]) for t in both]
                for both in pairs
                if both[0].shape[:1] == (len(real),)
            )
            return any(
                a.shape == b.shape and relative_error(a, b).whole > CLOSE_IN_HALF for a, b in rows
            )
        return False

    def _shapes_at_another_length(self, variation: Variation | None) -> Shapes | None:
        """They show which axes of an output are positions."""
        if variation is None or variation.padding is None:
            return None
        axis = variation.padding.axis
        unpadded = Variation(variation.rows)
        if variation.size(axis) == axis.size:
            unpadded = unpadded.resized(axis, (axis.size + 1) // 2)
        if unpadded in self.made:
            return self.made[unpadded].shapes
        self.allow()
        with suppress(RunError):
            spec = RunSpec("to see which axes are positions")
            return _shapes(self.sides[0].given(self.inputs(unpadded)).run(spec).output)
        return None

    def _mask(self, variation: Variation | None, shapes: Shapes, other: Shapes | None) -> Any:
        """The user's is for the given input, unless it is a function of the output."""
        own = self.criteria.mask
        if variation is not None:
            real, own = variation.real(), own if callable(own) else None
        else:
            padded = (a.real for a in self.given.axes if own is None and a.having(*MASKS))
            real = next((each for each in padded if each is not None), None)
        masks = {} if real is None else real_positions(shapes, real, other)
        return own if real is None else masks.get("", masks)

    def _is_too_large(self, variation: Variation) -> bool:
        """Its output would be, or no larger an input has run out of memory."""
        growth, shapes = self._growth(variation), self.made[None].shapes or {}
        failed = (v for v, each in self.made.items() if v and each.outcome == "out of memory")
        largest = max(map(math.prod, shapes.values()), default=0)
        return largest * growth > MAX_OUTPUT or any(self._growth(v) <= growth for v in failed)

    def _growth(self, variation: Variation) -> float:
        sizes = (size / axis.size for axis, size in variation.sizes)
        return math.prod(sizes) * variation.rows / max(self.given.rows, 1)


def _shapes(output: Any) -> Shapes:
    return {path: both[0].shape for path, both in tensors_of(output, output).items()}


def _has_nan(output: Any, mask: Any) -> bool:
    """An infinity may be a mask's fill, but a NaN is the reference's way to refuse."""
    for path, (tensor, _) in tensors_of(output, output).items():
        own = mask.get(path) if isinstance(mask, dict) else None if callable(mask) else mask
        if is_inexact(tensor.dtype) and np.isnan(select(tensor, own).values()).any():
            return True
    return False
