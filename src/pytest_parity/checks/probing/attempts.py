"""Two sides' verdict on each variation of an input, reached once and within a budget of runs."""

from __future__ import annotations

import logging
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...core.masks import select
from ...core.relative_error import relative_error
from ...core.tensors import Tensor, is_inexact
from ...core.thresholds import CLOSE_IN_HALF
from ...errors import WorkerError
from ...inputs.fields import IDS, MASKS, Given
from ...inputs.padded_outputs import Shapes, real_positions
from ...inputs.variations import Maker, Variation
from ...limits.rehearsal import rehearse_output
from ...results import Check, Tried, TriedOutcome
from ...sides.inputs import Inputs
from ...sides.runs import Allowance, RunError, RunSpec
from ...sides.side import Side, is_worth_keeping
from ...sides.specs import is_alive
from ..compare import Criteria, tensors_of
from ..judging.outputs import judge_runs, raised
from .thinning import NO_THINNING, Thinning, thinning_for

logger = logging.getLogger(__name__)

NAME = "probe"
GIVEN = "the given input"
# The elements of an output, which a plain run must hold.
MAX_OUTPUT = 1 << 28


@dataclass(frozen=True)
class ProbeAttempt:
    tried: Tried
    check: Check | None = None
    mask: Any = None
    shapes: Shapes | None = None  # of the reference's outputs
    tokens: int = 0  # the longest row of them, where that was changed

    @property
    def outcome(self) -> TriedOutcome:
        return self.tried.outcome

    @property
    def was_judged(self) -> bool:
        return self.outcome in ("agrees", "differs")


class ProbeAttempts:
    """The variation None is the given input, which is tried whatever the budget."""

    def __init__(
        self, reference: Side, candidate: Side, criteria: Criteria, given: Given, budget: float
    ) -> None:
        self.criteria, self.given, self.budget = criteria, given, budget
        self.unlimited = reference, candidate
        self._allowances = Allowance(), Allowance()
        self.sides = reference.within(self._allowances[0]), candidate.within(self._allowances[1])
        self.maker = Maker(given, {}, reference.seed or 0)
        self.made: dict[Variation | None, ProbeAttempt] = {}
        self._shapes_alone: dict[Variation, Shapes | None] = {}  # of runs that were not judged
        # The latest variation that differed, with its sides, since it is likely to be bisected.
        self._latest_failure: tuple[Variation, Side, Side] | None = None

    def __getitem__(self, variation: Variation | None) -> ProbeAttempt:
        """Raises `OverBudget`."""
        if variation not in self.made:
            try:
                attempt = self._judge(variation)
            except (MemoryError, WorkerError):  # a worker that takes too much is killed
                attempt = ProbeAttempt(_tried(variation, "out of memory", "the comparison"))
            logger.debug("%s: %s %s", attempt.tried.input, attempt.outcome, attempt.tried.why)
            if variation is not None and attempt.check is not None:
                # The outputs would fill the memory.
                check = replace(attempt.check, ref=None, cand=None)
                attempt = replace(attempt, check=check, tokens=_tokens_in(variation))
            self.made[variation] = attempt
        return self.made[variation]

    def differs(self, variation: Variation) -> bool | None:
        """None for one that cannot be judged."""
        attempt = self[variation]
        return attempt.outcome == "differs" if attempt.was_judged else None

    def inputs(self, variation: Variation | None) -> Inputs:
        return self.maker.inputs(variation) if variation else self.given.inputs

    def sides_on(self, variation: Variation | None) -> tuple[Side, Side]:
        """With no limit on their runs, and with those that they have made."""
        if variation is None:
            return self.unlimited
        if self._latest_failure and self._latest_failure[0] == variation:
            _, reference, candidate = self._latest_failure
            return reference.within(Allowance()), candidate.within(Allowance())
        inputs = self.inputs(variation)
        return self.unlimited[0].given(inputs), self.unlimited[1].given(inputs)

    @property
    def alive(self) -> bool:
        return all(is_alive(side.models[0].native) for side in self.sides)

    def share_out_the_budget(self) -> None:
        """Half of what is left to each side, so that together they cannot pass it."""
        left = max(self.budget - sum(allowance.spent for allowance in self._allowances), 0)
        for allowance in self._allowances:
            allowance.left = left / 2

    def _judge(self, variation: Variation | None) -> ProbeAttempt:
        if variation is None:
            return self._compare(None, *self.sides, other_shapes=None)
        if known := self.made.get(_without_idle_sizes(variation)):
            return replace(known, tried=_tried(variation, known.outcome, known.tried.why))
        if self._is_too_large(variation):
            return ProbeAttempt(_tried(variation, "too large"))
        other_shapes = self._shapes_at_another_length(variation)
        inputs = self.inputs(variation)
        reference, candidate = (side.given(inputs) for side in self.sides)
        self.share_out_the_budget()
        if thinning := self._thinning(variation):
            reference, candidate = (side.seen_through(thinning) for side in (reference, candidate))
            return self._compare(variation, reference, candidate, other_shapes, thinning)
        attempt = self._compare(variation, reference, candidate, other_shapes)
        if attempt.outcome == "differs" and is_worth_keeping(reference.run().elements):
            self._latest_failure = variation, reference, candidate
        return attempt

    def _thinning(self, variation: Variation) -> Thinning | None:
        """Only for more tokens, and not under a mask that the user makes from the whole output."""
        longer = [axis for axis, size in variation.sizes if size > axis.size]
        if len(longer) != 1 or longer[0].main.role not in IDS or callable(self.criteria.mask):
            return None
        return thinning_for(self.made[None].shapes or {}, longer[0].size, self._growth(variation))

    def _compare(
        self,
        variation: Variation | None,
        reference: Side,
        candidate: Side,
        other_shapes: Shapes | None,
        thinning: Thinning = NO_THINNING,
    ) -> ProbeAttempt:
        try:
            ref = reference.run().output
        except RunError as error:
            return self._failure(variation, error, "refused")
        shapes = _whole_shapes(ref, thinning)
        mask = self._mask(variation, shapes, other_shapes)
        if variation and has_nan(ref, mask):
            return ProbeAttempt(_tried(variation, "refused", "NaN"))
        if variation is None and not self.criteria.tolerance.given:
            rehearse_output(reference, ref)
        try:
            cand = candidate.run().output
        except RunError as error:
            return replace(self._failure(variation, error, "differs"), mask=mask, shapes=shapes)
        criteria = replace(self.criteria, mask=mask)
        check = judge_runs(NAME, "bisect", reference, candidate, ref, cand, criteria)
        check = _with_whole_shapes(check, thinning)
        if not check.ok and variation and self._is_misled(variation, ref, check, mask):
            why = "its own result changes with padding on the left"
            return ProbeAttempt(_tried(variation, "refused", why))
        return ProbeAttempt(
            _tried(variation, "agrees" if check.ok else "differs"), check, mask, shapes
        )

    def _failure(
        self, variation: Variation | None, error: RunError, outcome: TriedOutcome
    ) -> ProbeAttempt:
        check = raised(NAME, NAME, [error])
        if error.out_of_memory or not self.alive:
            return ProbeAttempt(_tried(variation, "out of memory", f"the {error.label}"), check)
        return ProbeAttempt(_tried(variation, outcome, error.summary), check)

    def _is_misled(self, variation: Variation, ref: Any, check: Check, mask: Any) -> bool:
        """An output that is pooled at the first position is not meant for padding on the left."""
        real, padding = variation.real(), variation.padding
        if real is None or padding is None or padding.side != "left":
            return False
        failed = [row.path for row in check.rows if not row.ok]
        is_pooled = isinstance(mask, dict) and mask.keys().isdisjoint(failed)
        if not is_pooled:
            return False
        # The second row is the first that is padded.
        cut = replace(variation, padding=None).resized(padding.axis, int(real[1].sum()))
        unpadded = self._reference_on(cut, "to see if padding changes it")
        if unpadded is None:
            return False
        return any(
            _second_row_moved(*tensors, rows=len(real))
            for path, tensors in tensors_of(unpadded, ref).items()
            if path in failed
        )

    def _shapes_at_another_length(self, variation: Variation) -> Shapes | None:
        """They show which axes of an output are positions."""
        if variation.padding is None:
            return None
        axis = variation.padding.axis
        unpadded = Variation(variation.rows)
        if variation.size(axis) == axis.size:
            unpadded = unpadded.resized(axis, (axis.size + 1) // 2)
        if unpadded in self.made:
            return self.made[unpadded].shapes
        if unpadded not in self._shapes_alone:
            output = self._reference_on(unpadded, "to see which axes are positions")
            self._shapes_alone[unpadded] = None if output is None else _shapes(output)
        return self._shapes_alone[unpadded]

    def _reference_on(self, variation: Variation, why: str) -> Any:
        """Its output, or None if it raises."""
        self.share_out_the_budget()
        try:
            return self.sides[0].given(self.inputs(variation)).run(RunSpec(why)).output
        except RunError:
            return None

    def _mask(self, variation: Variation | None, shapes: Shapes, other: Shapes | None) -> Any:
        """The user's is for the given input, unless it is a function of the output."""
        users = self.criteria.mask
        if variation is not None:
            real = variation.real()
            users = users if callable(users) else None
        elif users is None:
            masked = [axis for axis in self.given.axes if axis.having(*MASKS)]
            real = next((axis.real for axis in masked if axis.real is not None), None)
        else:
            real = None
        if real is None:
            return users
        masks = real_positions(shapes, real, other)
        return masks.get("", masks)

    def _is_too_large(self, variation: Variation) -> bool:
        """Its output would be, or no larger an input has run out of memory."""
        growth = self._growth(variation)
        first_shapes = self.made[None].shapes or {}
        if growth * max(map(math.prod, first_shapes.values()), default=0) > MAX_OUTPUT:
            return True
        return any(
            earlier and attempt.outcome == "out of memory" and self._growth(earlier) <= growth
            for earlier, attempt in self.made.items()
        )

    def _growth(self, variation: Variation) -> float:
        sizes = (size / axis.size for axis, size in variation.sizes)
        return math.prod(sizes) * variation.rows / max(self.given.rows, 1)


def _tried(variation: Variation | None, outcome: TriedOutcome, why: str = "") -> Tried:
    if variation is None:
        return Tried(GIVEN, outcome, why)
    length, unit = variation.only_length() or (None, "")
    return Tried(str(variation), outcome, why, length, unit)


def _without_idle_sizes(variation: Variation) -> Variation:
    """The same input: an axis that is given its own size stays as it is."""
    sizes = tuple((axis, size) for axis, size in variation.sizes if size != axis.size)
    return replace(variation, sizes=sizes)


def _tokens_in(variation: Variation) -> int:
    return max((size for axis, size in variation.sizes if axis.main.role in IDS), default=0)


def _shapes(output: Any) -> Shapes:
    return {path: tensor.shape for path, (tensor, _) in tensors_of(output, output).items()}


def _whole_shapes(output: Any, thinning: Thinning) -> Shapes:
    return {path: thinning.whole(shape) for path, shape in _shapes(output).items()}


def _with_whole_shapes(check: Check, thinning: Thinning) -> Check:
    def whole(shape: tuple[int, ...] | None) -> tuple[int, ...] | None:
        return shape and thinning.whole(shape)

    rows = (
        replace(row, shape=whole(row.shape), cand_shape=whole(row.cand_shape)) for row in check.rows
    )
    return replace(check, rows=tuple(rows))


def _second_row_moved(unpadded: Tensor, padded: Tensor, rows: int) -> bool:
    if unpadded.shape[:1] != (rows,) or unpadded.shape[1:] != padded.shape[1:]:
        return False
    error = relative_error(Tensor.of(unpadded.values()[1]), Tensor.of(padded.values()[1]))
    return error.whole > CLOSE_IN_HALF


def has_nan(output: Any, mask: Any) -> bool:
    """An infinity may be a mask's fill, but a NaN is the reference's way to refuse."""
    if callable(mask):
        mask = None
    for path, (tensor, _) in tensors_of(output, output).items():
        counted = select(tensor, mask.get(path) if isinstance(mask, dict) else mask)
        if is_inexact(tensor.dtype) and np.isnan(counted.values()).any():
            return True
    return False
