"""The verdict on two sides' outputs, with a limit that is measured by running them again."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ..core.tensors import coarsest
from ..errors import UsageError
from ..limits.noise import Noise, unless_quantised
from ..limits.reruns import Outputs, Reruns
from ..limits.ties import untie
from ..results import Check, Finding, Row
from ..sides.calls import NO_INPUTS
from ..sides.runs import RunError
from ..sides.side import Side
from ..verdict.causes import RANDOM
from .compare import Criteria, judge, tensors_of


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
        pairs = tensors_of(output, cand, criteria.ignore)
        return {path: both[0] for path, both in pairs.items()}

    def of_candidate(output: Any) -> Outputs:
        pairs = tensors_of(ref, output, criteria.ignore)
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
