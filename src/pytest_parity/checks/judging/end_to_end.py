"""Runs both sides, and judges their outputs."""

from __future__ import annotations

from typing import Any

from ...errors import UsageError
from ...limits.rehearsal import rehearse_output
from ...results import Check
from ...sides.calls import NO_INPUTS, lacks_inputs
from ...sides.runs import RunError
from ...sides.side import Side
from ..compare import Criteria
from .outputs import judge_runs, raised


def end_to_end(name: str, kind: str, reference: Side, candidate: Side, criteria: Criteria) -> Check:
    ref, ref_error = attempted(reference)
    cand, cand_error = attempted(candidate)
    if ref_error and cand_error and (lacks_inputs(reference) or lacks_inputs(candidate)):
        raise UsageError(NO_INPUTS)
    if ref is not None and not criteria.tolerance.given:
        rehearse_output(reference, ref)
    if errors := [error for error in (ref_error, cand_error) if error]:
        return raised(name, kind, errors, ref, cand)
    return judge_runs(name, kind, reference, candidate, ref, cand, criteria)


def attempted(side: Side) -> tuple[Any, RunError | None]:
    """Its output, or what it raised."""
    try:
        return side.run().output, None
    except RunError as error:
        return None, error
