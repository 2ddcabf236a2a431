"""Compares a loss, then each parameter's gradient, in backward order."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from ..backends import losses
from ..backends.protocol import Gradients
from ..backends.runs import current
from ..core.leaves import matches
from ..core.relative_error import relative_error
from ..core.tensors import Tensor, coarsest, roundoff
from ..core.thresholds import ROUNDING_FACTOR, ceiling
from ..errors import UsageError
from ..limits.gradients import Differentiated, GradientNoise
from ..limits.rehearsal import rehearse_output, rehearse_weights
from ..limits.reruns import Outputs, Reruns
from ..phrases import listed
from ..results import Check, Finding, Row
from ..sides.inputs import Inputs
from ..sides.models import open_model
from ..sides.proxy import remote_function
from ..sides.recordings.scopes import REHEARSING, Unavailable, extra
from ..sides.runs import STATEFUL, RunError
from ..sides.sameness import sameness
from ..sides.side import Side, leaving_no_trace
from ..verdict.causes import RANDOM
from ..weights import pair_weights
from ..weights.gradients import Entry, GradientMap
from ..weights.rules import Rules
from .batches import without_padding
from .compare import Criteria, judge, nothing_compared
from .outputs import raised

NAME = "gradients"
LOSS = "loss"
CUT = "look for a detach, no_grad or stop_gradient"
# What the comparison itself showed, which no explanation below may replace.
PLAIN = (*RANDOM, "precision", "non-finite", "dtype")


def differentiating(label: str, model: Any, loss: Any, inputs: Inputs) -> Side:
    """The side whose output is the loss and the gradients."""
    opened = open_model(model, label)
    function = remote_function(f"py:{losses.__name__}:own_loss" if loss is None else loss, model)

    def run(*args: Any, **kwargs: Any) -> Gradients:
        try:
            return opened.gradients(function, args, kwargs, current().options.upcast_from)
        except UsageError as error:
            raise UsageError(f"in the {label}, {error}") from None

    return Side.of(label, run, inputs, models=[opened])


def gradients(reference: Side, candidate: Side, rules: Rules | None, criteria: Criteria) -> Check:
    with leaving_no_trace(reference, candidate):
        try:
            ref = reference.run().output
            rehearse_weights(reference)
            rehearse_output(reference, ref)
            if REHEARSING.get():
                _apart_without_padding(reference, reference)
            cand = candidate.run().output
        except RunError as error:
            return raised(NAME, NAME, [error])
        if not any(g.values().any() for side in (ref, cand) for g in side[1].values()):
            why = "every gradient is zero" if ref[1] else "the loss reaches no parameter"
            raise UsageError(
                f"{why}, on both sides, so there is nothing to compare; compute the loss from the "
                f"model that the function is given, unfreeze its parameters, and {CUT}"
            )
        pairing = GradientMap(pair_weights(reference.models[0], candidate.models[0], rules))
        check = _compare(reference, candidate, ref, cand, pairing, criteria)
    return replace(check, notes=check.notes + sameness(reference, candidate))


def _compare(
    reference: Side,
    candidate: Side,
    of_ref: Gradients,
    of_cand: Gradients,
    pairing: GradientMap,
    criteria: Criteria,
) -> Check:
    entries = pairing.entries(list(of_ref[1]), list(of_cand[1]))
    ignored = [e for e in entries if any(matches(name, criteria.ignore) for name in e.names)]
    entries = [entry for entry in entries if entry not in ignored]
    loss = LOSS if all(entry.path != LOSS for entry in entries) else f"({LOSS})"

    def of_reference(output: Gradients) -> Outputs:
        return {loss: output[0], **pairing.carry(output[1], entries)}

    def of_candidate(output: Gradients) -> Outputs:
        return {loss: output[0], **output[1]}

    runs = (
        Differentiated(Reruns(reference, of_reference), of_reference(of_ref), loss),
        Differentiated(Reruns(candidate, of_candidate), of_candidate(of_cand), loss),
    )
    noise = GradientNoise(*runs)
    measure = None if criteria.tolerance.given else noise
    precision = coarsest(runs[0].precision, runs[1].precision)
    rows: list[Row] = []
    findings: list[Finding] = []
    notes: list[str] = []
    left_out: dict[str, list[str]] = {"ignored": [entry.path for entry in ignored]}
    for entry in [Entry(loss, (loss,), loss, True, True), *entries]:
        path = entry.path
        if entry.obstacle:
            left_out.setdefault(f"not compared, as {entry.obstacle}", []).append(path)
        elif entry.in_reference and entry.in_candidate:
            ref, cand = ({path: run.plain[path]} for run in runs)
            if not ref[path].size:
                continue
            one = judge(NAME, NAME, ref, cand, replace(criteria, ignore=()), measure, precision)
            rows += one.rows
            notes += one.notes
            findings += [replace(f, reference=entry.reference) for f in one.findings]
            if findings and findings[0].cause in RANDOM and path == loss:
                notes.append("no gradient was compared, as a side is random")
                break
        elif not entry.is_paired and runs[entry.in_candidate].is_zero(path):
            left_out.setdefault("on one side only, with a gradient of zero", []).append(path)
        else:
            message = _one_sided(entry, pairing, reached=bool(of_ref[1] and of_cand[1]))
            rows.append(Row(path, False, cause="structure", detail=message))
            findings.append(Finding(entry.reference, entry.candidate, "structure", False, message))
    if len(rows) == 1 and not findings:
        row, finding = nothing_compared("no gradient is left to compare; name fewer in ignore=")
        rows.append(row)
        findings.append(finding)
    if findings and findings[0].cause not in (*PLAIN, "structure"):
        first = findings[0]
        findings[0] = _of_gradient(first, rows, pairing) if rows[0].ok else _of_loss(first, *runs)

    left_out["zero but for rounding, on both sides"] = noise.zeros
    left_out["too noisy to be judged closely"] = noise.loose
    left_out["with no gradient on either side"] = pairing.without_gradient(entries + ignored)
    notes += [f"{len(names)} {why}: {listed(names)}" for why, names in left_out.items() if names]
    arrays = [{path: each.values() for path, each in run.plain.items()} for run in runs]
    said = tuple(dict.fromkeys(notes))
    return Check(NAME, NAME, tuple(rows), tuple(findings), said, ref=arrays[0], cand=arrays[1])


def _one_sided(entry: Entry, pairing: GradientMap, *, reached: bool) -> str:
    has, lacks = ("reference", "candidate")[:: 1 if entry.in_reference else -1]
    if not entry.is_paired:
        return (
            f"only the {has} has this parameter, and it has a gradient; pair it in rules=, or if "
            "that is expected, name it in ignore="
        )
    if pairing.is_frozen(entry):
        why = f"it is frozen in the {lacks}"
    else:
        why = f"the {lacks}'s loss {'does not reach it' if reached else 'reaches no parameter'}"
        why += f", so {CUT} after it"
    return f"only the {has} has a gradient here; {why}"


def _of_gradient(finding: Finding, rows: list[Row], pairing: GradientMap) -> Finding:
    """The loss agrees, so the fault is in the backward pass."""
    if tie := pairing.tie(finding.candidate or ""):
        return replace(finding, cause="weight-differs", confirmed=False, message=tie)
    last = rows[next(index for index, row in enumerate(rows) if not row.ok) - 1].path
    message = (
        f"the loss agrees, and going backward this is the first gradient that does not. Between "
        f"here and {last}, {CUT}, a scaled gradient or a custom backward"
    )
    return replace(finding, message="; ".join(filter(None, [finding.message, message])))


def _of_loss(finding: Finding, reference: Differentiated, candidate: Differentiated) -> Finding:
    precision = coarsest(reference.precision, candidate.precision)
    ref, cand = (run.plain[run.loss] for run in (reference, candidate))
    apart = relative_error(ref, cand).whole
    if _apart_without_padding(reference.reruns.side, candidate.reruns.side) <= min(
        apart / ROUNDING_FACTOR + roundoff(precision), ceiling(precision)
    ):
        message = (
            "the losses agree on a batch with no padding; look for pad labels that one "
            "loss counts, in its sum or in its divisor, or a mask that one side lacks"
        )
        return replace(finding, cause="padding", confirmed=False, message=message)
    ratio = float(cand.values()) / float(ref.values()) if ref.values() else 0.0
    shared = [
        path for path in reference.plain if path in candidate.plain and path != reference.loss
    ]
    errors = [
        relative_error(reference.plain[path], Tensor.of(candidate.plain[path].values() / ratio))
        for path in (shared if ratio else ())
        if reference.plain[path].shape == candidate.plain[path].shape and reference.plain[path].size
    ]
    limit = min(apart / ROUNDING_FACTOR, ceiling(precision))
    if errors and np.median([error.whole for error in errors]) <= limit:
        message = (
            f"the candidate's loss and gradients are {ratio:.6g} times the reference's; look for "
            "a sum against a mean, or another divisor"
        )
        return replace(finding, cause="scale", confirmed=True, message=message)
    message = "the losses differ, and so will the gradients; check the outputs with parity.bisect"
    return replace(finding, cause="unknown", confirmed=False, message=message)


def _apart_without_padding(reference: Side, candidate: Side) -> float:
    inputs = without_padding(reference.inputs)
    if inputs is None:
        return np.inf
    try:
        return relative_error(
            _unpadded_loss(reference, inputs), _unpadded_loss(candidate, inputs)
        ).whole
    except (RunError, UsageError, Unavailable):
        return np.inf


def _unpadded_loss(side: Side, inputs: Inputs) -> Tensor:
    with extra("unpadded", largest=1):
        loss: Tensor = side.given(inputs).run(STATEFUL).output[0]
    return loss
