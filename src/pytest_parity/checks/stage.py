"""Runs two functions on the same inputs, and compares what they return."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from .. import backends
from ..backends.protocol import Capability
from ..core.alignment import Alignment, alignments
from ..core.relative_error import relative_error
from ..core.tensors import Tensor, coarsest
from ..errors import UsageError
from ..limits.noise import Noise, unless_quantised
from ..limits.rehearsal import rehearse_output
from ..limits.reruns import Outputs, Reruns
from ..limits.ties import untie
from ..results import Check, Finding, Row
from ..sides.calls import NO_INPUTS, lacks_inputs
from ..sides.side import RunError, Side, leaving_no_trace, sameness, snapshot
from ..verdict.causes import RANDOM
from .compare import Criteria, judge, tensors_of
from .inside import look_inside
from .sharded import on_every_rank

OUTPUTS_ALONE = "only its outputs are recorded; to place the fault, use bisect or --parity-live"


def stage(name: str, reference: Side, candidate: Side, criteria: Criteria) -> Check:
    def compare(seen: Side) -> Check:
        check = end_to_end(name, "stage", reference, seen, criteria)
        numeric = any(not row.ok and row.compared and row.max is not None for row in check.rows)
        between_models = len(reference.models) == len(seen.models) == 1 and not same
        if not (numeric and between_models):
            return check
        if reference.can & (Capability.KEEP | Capability.REPLAY):
            return replace(check, notes=(*check.notes, OUTPUTS_ALONE))
        return look_inside(check, reference, seen, criteria)

    same = sameness(reference, candidate)
    with leaving_no_trace(reference, candidate):
        check = on_every_rank(candidate, compare)
    return replace(check, notes=check.notes + same)


def end_to_end(name: str, kind: str, reference: Side, candidate: Side, criteria: Criteria) -> Check:
    outputs, errors = [], []
    for side in (reference, candidate):
        try:
            outputs.append(side.run(keep=snapshot))
        except RunError as error:
            outputs.append(None)
            errors.append(error)
    if len(errors) == 2 and any(map(lacks_inputs, (reference, candidate))):
        raise UsageError(NO_INPUTS)
    if outputs[0] is not None and not criteria.tolerance.given:
        rehearse_output(reference, outputs[0])
    if errors:
        return raised(name, kind, errors, *outputs)
    cand = _shaped_like(candidate, *outputs[::-1])
    ref = _shaped_like(reference, outputs[0], cand)
    return judge_runs(name, kind, reference, candidate, ref, cand, criteria)


def _shaped_like(side: Side, output: Any, other: Any) -> Any:
    """A side that was run elsewhere may have stored its output in a layout of its own."""
    if Capability.RERUN in side.can or not all(map(backends.is_tensor, (output, other))):
        return output
    wanted, function = backends.export(other), side.function
    ways = [way for way in alignments(wanted.shape, output.shape) if not way.crops]
    if wanted.shape == output.shape or not ways:
        return output

    def laid_out(way: Alignment, values: Any) -> Any:
        return way.of_cand(values).reshape(wanted.shape)

    way = min(ways, key=lambda way: relative_error(wanted, Tensor.of(laid_out(way, output))).whole)
    side.function = lambda *args, **kwargs: laid_out(way, function(*args, **kwargs))
    return laid_out(way, output)


def judge_runs(
    name: str,
    kind: str,
    reference: Side,
    candidate: Side,
    ref: Any,
    cand: Any,
    criteria: Criteria,
) -> Check:
    """Judge the outputs of two sides, which are run again if the tolerance must be measured."""

    def of_reference(output: Any) -> Outputs:
        pairs = tensors_of(snapshot(output), cand, criteria.ignore)
        return {path: both[0] for path, both in pairs.items()}

    def of_candidate(output: Any) -> Outputs:
        pairs = tensors_of(ref, snapshot(output), criteria.ignore)
        return {path: both[1] for path, both in pairs.items()}

    if criteria.tolerance.given or criteria.exact:
        return judge(name, kind, ref, cand, criteria)
    known = reference.precision or candidate.precision
    precision = known and coarsest(reference.precision, candidate.precision)

    def judged(of_ref: Reruns, of_cand: Reruns, instead: Any = None) -> Check:
        measure = unless_quantised(Noise(of_ref, of_cand), reference, candidate)
        return judge(name, kind, ref, cand, criteria, measure, precision, instead)

    return but_for_ties(judged, Reruns(reference, of_reference), Reruns(candidate, of_candidate))


def but_for_ties(judged: Callable[..., Check], reference: Reruns, candidate: Reruns) -> Check:
    """`judged(reference, candidate, instead)`, made again if rounding decided a top-k."""
    check = judged(reference, candidate)
    random = any(row.cause in RANDOM for row in check.rows)
    untied = None if random else untie(reference, candidate, check.ok)
    if untied is None:
        return check
    check = judged(untied.reference, untied.candidate, untied.outputs)
    return replace(check, notes=(*check.notes, untied.note))


def raised(
    name: str, kind: str, errors: list[RunError], ref: Any = None, cand: Any = None
) -> Check:
    """The failed check for sides that raised."""
    if any(error.wants_inputs for error in errors):
        raise UsageError(NO_INPUTS)
    messages = [f"the {error.label} raised {error.summary}" for error in errors]
    if len(errors) == 2 and len({str(error).splitlines()[-1] for error in errors}) == 1:
        messages = [
            f"both sides raised the same {errors[0].summary}; check the inputs and the call"
        ]
    sides = tuple(error.label for error in errors)
    findings = tuple(
        Finding(
            None, None, "error", False, text, details=(*str(error).splitlines(),), _raised=sides
        )
        for text, error in zip(messages, errors)
    )
    row = Row("", False, cause="error", detail=messages[0])
    return Check(name, kind, (row,), findings, ref=ref, cand=cand)
