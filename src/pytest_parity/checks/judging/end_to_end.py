"""Runs both sides, and judges their outputs."""

from __future__ import annotations

from typing import Any

from ... import backends
from ...backends.protocol import Capability
from ...core.alignment import Alignment, alignments
from ...core.relative_error import relative_error
from ...core.tensors import Tensor
from ...errors import UsageError
from ...limits.rehearsal import rehearse_output
from ...results import Check
from ...sides.calls import NO_INPUTS, lacks_inputs
from ...sides.runs import RunError
from ...sides.side import Side
from ..compare import Criteria
from .outputs import judge_runs, raised


def end_to_end(name: str, kind: str, reference: Side, candidate: Side, criteria: Criteria) -> Check:
    ref, ref_error = _attempted(reference)
    cand, cand_error = _attempted(candidate)
    if ref_error and cand_error and (lacks_inputs(reference) or lacks_inputs(candidate)):
        raise UsageError(NO_INPUTS)
    if ref is not None and not criteria.tolerance.given:
        rehearse_output(reference, ref)
    if errors := [error for error in (ref_error, cand_error) if error]:
        return raised(name, kind, errors, ref, cand)
    return judge_runs(name, kind, reference, candidate, ref, cand, criteria)


def _attempted(side: Side) -> tuple[Any, RunError | None]:
    """Its output, or what it raised."""
    try:
        return side.run().output, None
    except RunError as error:
        return None, error


def in_one_layout(reference: Side, candidate: Side) -> tuple[Side, Side]:
    """A side that was run elsewhere may have stored its output in a layout of its own."""
    candidate = _laid_out_like(candidate, reference)
    return _laid_out_like(reference, candidate), candidate


def _laid_out_like(side: Side, other: Side) -> Side:
    if Capability.RERUN in side.can:
        return side
    output, _ = _attempted(side)
    other_output, _ = _attempted(other)
    if not (backends.is_tensor(output) and backends.is_tensor(other_output)):
        return side
    wanted = backends.export(other_output)
    ways = [way for way in alignments(wanted.shape, output.shape) if not way.crops]
    if wanted.shape == output.shape or not ways:
        return side

    def laid_out(way: Alignment, values: Any) -> Any:
        return way.of_cand(values).reshape(wanted.shape)

    def error_of(way: Alignment) -> float:
        return relative_error(wanted, Tensor.of(laid_out(way, output))).whole

    best = min(ways, key=error_of)
    return side.seen_through(lambda values: laid_out(best, values))
