"""The verdict on two sides' outputs, with a limit that is measured by running them again."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ...core.tensors import Tensor, coarsest
from ...errors import UsageError
from ...limits.far_angles import beside_angle_noise
from ...limits.outputs import OutputLimits, unless_quantised
from ...limits.reruns import Outputs, Reruns
from ...limits.ties import untie
from ...results import Check, Finding, Row
from ...sides.calls import NO_INPUTS
from ...sides.runs import RunError
from ...sides.side import Side
from ...verdict.causes import RANDOM
from ..compare import Criteria, judge, tensors_of

# Both sides' tensors by path, to be judged in the place of their own outputs.
Instead = dict[str, tuple[Tensor, Tensor]]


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

    if criteria.tolerance.given or criteria.exact:
        return judge(name, kind, ref, cand, criteria)
    precision = known_precision(reference, candidate)

    def of_reference(output: Any) -> Outputs:
        pairs = tensors_of(output, cand, criteria.ignore)
        return {path: tensor for path, (tensor, _) in pairs.items()}

    def of_candidate(output: Any) -> Outputs:
        pairs = tensors_of(ref, output, criteria.ignore)
        return {path: tensor for path, (_, tensor) in pairs.items()}

    def judge_under(limits: OutputLimits, instead: Instead) -> Check:
        measure = unless_quantised(limits, reference, candidate)
        measure = beside_angle_noise(measure, criteria.angle_noise)
        return judge(name, kind, ref, cand, criteria, measure, precision, instead)

    is_far = criteria.angle_noise is not None
    reruns = Reruns(reference, of_reference, is_far), Reruns(candidate, of_candidate, is_far)
    return but_for_ties(judge_under, *reruns)


def known_precision(reference: Side, candidate: Side) -> str | None:
    """The coarser side's, if either has a model to tell."""
    if reference.precision is None and candidate.precision is None:
        return None
    return coarsest(reference.precision, candidate.precision)


def but_for_ties(
    judge_under: Callable[[OutputLimits, Instead], Check], reference: Reruns, candidate: Reruns
) -> Check:
    """The verdict, made again on other outputs if rounding decided a top-k."""
    check = judge_under(OutputLimits(reference, candidate), {})
    if any(row.cause in RANDOM for row in check.rows):
        return check
    untied = untie(reference, candidate, check.ok)
    if untied is None:
        return check
    check = judge_under(OutputLimits(untied.reference, untied.candidate), untied.outputs)
    return replace(check, notes=(*check.notes, untied.note))


def raised(
    name: str, kind: str, errors: list[RunError], ref: Any = None, cand: Any = None
) -> Check:
    """The failed check for sides that raised."""
    if any(error.wants_inputs for error in errors):
        raise UsageError(NO_INPUTS)
    last_lines = {str(error).splitlines()[-1] for error in errors}
    if len(errors) == 2 and len(last_lines) == 1:
        summary = errors[0].summary
        messages = [f"both sides raised the same {summary}; check the inputs and the call"]
    else:
        messages = [f"the {error.label} raised {error.summary}" for error in errors]
    sides = tuple(error.label for error in errors)
    findings = []
    for message, error in zip(messages, errors):
        traceback = tuple(str(error).splitlines())
        findings.append(
            Finding(None, None, "error", False, message, details=traceback, _raised=sides)
        )
    row = Row("", False, cause="error", detail=messages[0])
    return Check(name, kind, (row,), tuple(findings), ref=ref, cand=cand)
