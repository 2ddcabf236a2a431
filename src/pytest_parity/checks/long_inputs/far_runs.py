"""The verdict on two sides at one far length, with a limit that allows for the angles' rounding."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

import numpy as np

from ...core.relative_error import RelativeError
from ...core.thresholds import FACTOR
from ...core.tolerances import Tolerance
from ...errors import UsageError
from ...limits.far_angles import angle_noise, response_to_a_move
from ...results import Check
from ...sides.recordings.scopes import Unavailable
from ...sides.runs import RunError, RunSpec
from ...sides.side import Side, leaving_no_trace
from ...verdict.kinds import GapKind
from ..compare import Criteria, counted_values
from ..examining.examination import Examination
from ..examining.further_run import FurtherRun
from ..judging.end_to_end import attempted, end_to_end
from ..probing.attempts import has_nan
from .ways import Way

NAME = "long inputs"
NUDGED = RunSpec("to see what a move by one position does")


class FarRun:
    """Raises `Unavailable` if a recording lacks it, and `UsageError` if a side refuses it."""

    def __init__(self, examination: Examination, way: Way, length: int, *, is_kept: bool) -> None:
        self._examination, self._way, self.length = examination, way, length
        self._is_kept = is_kept
        self._positions = way.positions(length)
        self.sides = way.sides(self._positions)
        self._label = NAME, way.name, self._positions.tolist()
        self.response = self._response()

    def keep(self) -> None:
        if self.response is not None:
            self._further(self._criteria(self.response)).keep()

    def verdict(self) -> Check | None:
        """None if it says nothing of the port."""
        if self.response is None:
            return None
        criteria = self._criteria(self.response)
        check = self._judged(criteria)
        if check is None or _is_lost_in_noise(check):
            return None
        if not check.differs:
            return check
        if criteria.tolerance.given:  # which was not chosen with such rounding in mind
            criteria = replace(criteria, tolerance=Tolerance())
            measured = self._judged(criteria)
            if measured is None or _is_lost_in_noise(measured):
                return None
            if not measured.differs:
                return measured
        _, error = attempted(self.sides[1])
        if (error and error.out_of_memory) or self._may_be_a_routers_tie(criteria):
            return None
        return check

    def agrees_with(self, candidate: Side) -> bool:
        """For the candidate after a trial repair."""
        assert self.response is not None
        return not _live(self.sides[0], candidate, self._criteria(self.response)).differs

    def _criteria(self, response: RelativeError) -> Criteria:
        return replace(self._way.criteria, angle_noise=angle_noise(response, self.length))

    def _further(self, criteria: Criteria) -> FurtherRun:
        return FurtherRun(self._examination, self._label, self.sides, criteria)

    def _judged(self, criteria: Criteria) -> Check | None:
        if not self._is_kept:
            return _live(*self.sides, criteria)
        return self._further(criteria).judged(NAME, lambda: _live(*self.sides, criteria))

    def _may_be_a_routers_tie(self, criteria: Criteria) -> bool:
        """Another library's angles can tip a choice of experts, as a move by one position does."""
        interfaces = [model.interface for model in self._examination.pair.models]
        if self.response is None or interfaces[0].library == interfaces[1].library:
            return False
        settings = {**interfaces[0].settings, **interfaces[1].settings}
        if not any("expert" in name and value for name, value in settings.items()):
            return False
        check = self._judged(replace(criteria, angle_noise=self.response * (1 / FACTOR)))
        return check is not None and not check.differs

    def _response(self) -> RelativeError | None:
        """The reference's, to a move by one position. None if it refuses these positions."""
        if self._is_kept:
            label = "response", self._label
            parts = self._examination.archive.recall(label, self._measured_response)
        else:
            parts = self._measured_response()
        return None if parts is None else RelativeError(*parts)

    def _measured_response(self) -> tuple[float, float, float] | None:
        reference, criteria = self.sides[0], self._way.criteria
        positions = self._way.nudged(self._positions)
        nudged, _ = self._way.sides(positions)
        try:
            with leaving_no_trace(reference):
                before, after = reference.run().output, nudged.run(NUDGED).output
        except RunError:
            return None
        share_moved = float((np.diff(positions) != np.diff(self._positions)).mean())
        response = response_to_a_move(counted_values(before, after, criteria), share_moved)
        is_blind = self._way.must_be_felt and not response.whole
        return None if is_blind or has_nan(before, criteria.mask) else response.parts


def _is_lost_in_noise(check: Check) -> bool:
    """It passed under a limit too wide to show a fault, or failed one that was not measured."""
    if not check.differs:
        return any(gap.kind is GapKind.NOISE for gap in check._unjudged)
    limits = [row.allowed for row in check.rows if not row.ok]
    return all(allowed is not None and allowed.source == "derived" for allowed in limits)


def _live(reference: Side, candidate: Side, criteria: Criteria) -> Check:
    with leaving_no_trace(reference, candidate):
        return end_to_end(NAME, "bisect", reference, candidate, criteria)


def judged_at(
    examination: Examination, way: Way, length: int, *, is_kept: bool = True
) -> tuple[FarRun, Check] | None:
    """None if nothing could be judged there."""
    with suppress(Unavailable, UsageError):
        run = FarRun(examination, way, length, is_kept=is_kept)
        check = run.verdict()
        if check is not None:
            return run, check
    return None
