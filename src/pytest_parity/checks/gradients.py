"""Compares a loss, then each parameter's gradient, in backward order."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np

from ..backends import losses
from ..backends.protocol import Gradients
from ..backends.runs import current
from ..core.leaves import matches
from ..core.relative_error import relative_error
from ..core.tensors import Array, Tensor, coarsest, roundoff
from ..core.thresholds import ROUNDING_FACTOR, ceiling
from ..errors import UsageError
from ..limits.gradients import Differentiated, GradientLimits
from ..limits.rehearsal import rehearse_output, rehearse_weights
from ..limits.reruns import Outputs, Reruns
from ..phrases import listed
from ..results import Check, Finding, Row
from ..sides.inputs import Inputs
from ..sides.models import open_model
from ..sides.proxy import remote_function
from ..sides.recorded import archive_of
from ..sides.recordings.scopes import Unavailable, extra
from ..sides.runs import STATEFUL, RunError
from ..sides.sameness import sameness
from ..sides.side import Side, leaving_no_trace
from ..verdict.causes import RANDOM
from ..weights.models.gradients import GradientEntry, GradientMap
from ..weights.models.pair_weights import pair_weights
from ..weights.rules import Rules
from .batching.batches import without_padding
from .compare import Criteria, judge, nothing_compared
from .judging.outputs import raised

NAME = "gradients"
LOSS = "loss"
CUT = "look for a detach, no_grad or stop_gradient"
# What the comparison itself showed, which no explanation below may replace.
PLAIN = (*RANDOM, "precision", "non-finite", "dtype", "structure")


def differentiating(label: str, model: Any, loss: Any, inputs: Inputs) -> Side:
    """The side whose output is the loss and the gradients."""
    opened = open_model(model, label)
    if loss is None:
        loss = f"py:{losses.__name__}:own_loss"
    function = remote_function(loss, model)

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
            archive = archive_of(reference.models[0].native)
            archive.rehearse(lambda: _apart_without_padding(reference, reference))
            cand = candidate.run().output
        except RunError as error:
            return raised(NAME, NAME, [error])
        _require_a_gradient(ref, cand)
        pairing = GradientMap(pair_weights(reference.models[0], candidate.models[0], rules))
        check = _compare(reference, candidate, ref, cand, pairing, criteria)
    return replace(check, notes=check.notes + sameness(reference, candidate))


def _require_a_gradient(ref: Gradients, cand: Gradients) -> None:
    (_, of_ref), (_, of_cand) = ref, cand
    if any(gradient.values().any() for gradient in (*of_ref.values(), *of_cand.values())):
        return
    why = "every gradient is zero" if of_ref else "the loss reaches no parameter"
    raise UsageError(
        f"{why}, on both sides, so there is nothing to compare; compute the loss from the "
        f"model that the function is given, unfreeze its parameters, and {CUT}"
    )


def _compare(
    reference: Side,
    candidate: Side,
    ref: Gradients,
    cand: Gradients,
    pairing: GradientMap,
    criteria: Criteria,
) -> Check:
    every = pairing.entries(list(ref[1]), list(cand[1]))
    ignored = [entry for entry in every if _is_ignored(entry, criteria)]
    entries = [entry for entry in every if entry not in ignored]
    # A parameter may be called "loss" too.
    loss = f"({LOSS})" if any(entry.path == LOSS for entry in entries) else LOSS

    def of_reference(output: Gradients) -> Outputs:
        return {loss: output[0], **pairing.carry(output[1], entries)}

    def of_candidate(output: Gradients) -> Outputs:
        return {loss: output[0], **output[1]}

    backward = _BackwardPass(
        Differentiated(Reruns(reference, of_reference), of_reference(ref), loss),
        Differentiated(Reruns(candidate, of_candidate), of_candidate(cand), loss),
        pairing,
        criteria,
        both_reach=bool(ref[1] and cand[1]),
    )
    backward.left_out["ignored"] = [entry.path for entry in ignored]
    backward.judge_all(entries)
    without_gradient = pairing.without_gradient(entries + ignored)
    return backward.as_check(without_gradient)


def _is_ignored(entry: GradientEntry, criteria: Criteria) -> bool:
    return any(matches(name, criteria.ignore) for name in entry.names)


class _BackwardPass:
    """The verdicts on the loss and on each gradient, as they are made."""

    def __init__(
        self,
        ref: Differentiated,
        cand: Differentiated,
        pairing: GradientMap,
        criteria: Criteria,
        *,
        both_reach: bool,  # each side's loss reaches a parameter
    ) -> None:
        self._ref, self._cand, self._pairing = ref, cand, pairing
        self._criteria = replace(criteria, ignore=())
        self._both_reach = both_reach
        self._limits = GradientLimits(ref, cand)
        self._rows: list[Row] = []
        self._findings: list[Finding] = []
        self._notes: list[str] = []
        self.left_out: dict[str, list[str]] = defaultdict(list)  # paths, by the reason

    def judge_all(self, entries: list[GradientEntry]) -> None:
        loss = self._ref.loss
        self._judge_both(GradientEntry(loss, (loss,), loss, True, True))
        if self._findings and self._findings[0].cause in RANDOM:
            self._notes.append("no gradient was compared, as a side is random")
            return
        for entry in entries:
            if entry.obstacle:
                self.left_out[f"not compared, as {entry.obstacle}"].append(entry.path)
            elif entry.in_reference and entry.in_candidate:
                self._judge_both(entry)
            else:
                self._judge_one_sided(entry)
        if len(self._rows) == 1 and not self._findings:
            row, finding = nothing_compared("no gradient is left to compare; name fewer in ignore=")
            self._rows.append(row)
            self._findings.append(finding)

    def _judge_both(self, entry: GradientEntry) -> None:
        path = entry.path
        ref, cand = self._ref.plain[path], self._cand.plain[path]
        if not ref.size:
            return
        precision = coarsest(self._ref.precision, self._cand.precision)
        check = judge(
            NAME, NAME, {path: ref}, {path: cand}, self._criteria, self._limits, precision
        )
        self._rows += check.rows
        self._notes += check.notes
        self._findings += [replace(f, reference=entry.reference) for f in check.findings]

    def _judge_one_sided(self, entry: GradientEntry) -> None:
        holder = self._cand if entry.in_candidate else self._ref
        if not entry.is_paired and holder.is_zero(entry.path):
            self.left_out["on one side only, with a gradient of zero"].append(entry.path)
            return
        message = _why_one_sided(entry, self._pairing, both_reach=self._both_reach)
        self._rows.append(Row(entry.path, False, cause="structure", detail=message))
        self._findings.append(
            Finding(entry.reference, entry.candidate, "structure", False, message)
        )

    def as_check(self, without_gradient: list[str]) -> Check:
        left_out = {
            **self.left_out,
            "zero but for rounding, on both sides": self._limits.zeros,
            "too noisy to be judged closely": self._limits.loose,
            "with no gradient on either side": without_gradient,
        }
        omitted = [
            f"{len(paths)} {why}: {listed(paths)}" for why, paths in left_out.items() if paths
        ]
        return Check(
            NAME,
            NAME,
            tuple(self._rows),
            self._with_the_first_explained(),
            tuple(dict.fromkeys([*self._notes, *omitted])),
            ref=_arrays(self._ref.plain),
            cand=_arrays(self._cand.plain),
        )

    def _with_the_first_explained(self) -> tuple[Finding, ...]:
        if not self._findings or self._findings[0].cause in PLAIN:
            return tuple(self._findings)
        first, *rest = self._findings
        if self._rows[0].ok:
            return (_of_gradient(first, self._rows, self._pairing), *rest)
        return (_of_loss(first, self._ref, self._cand), *rest)


def _arrays(tensors: Outputs) -> dict[str, Array]:
    return {path: tensor.values() for path, tensor in tensors.items()}


def _why_one_sided(entry: GradientEntry, pairing: GradientMap, *, both_reach: bool) -> str:
    has, lacks = ("reference", "candidate") if entry.in_reference else ("candidate", "reference")
    if not entry.is_paired:
        return (
            f"only the {has} has this parameter, and it has a gradient; pair it in rules=, or if "
            "that is expected, name it in ignore="
        )
    if pairing.is_frozen(entry):
        return f"only the {has} has a gradient here; it is frozen in the {lacks}"
    reach = "does not reach it" if both_reach else "reaches no parameter"
    return f"only the {has} has a gradient here; the {lacks}'s loss {reach}, so {CUT} after it"


def _of_gradient(finding: Finding, rows: list[Row], pairing: GradientMap) -> Finding:
    """The loss agrees, so the fault is in the backward pass."""
    if tie := pairing.tie(finding.candidate or ""):
        return replace(finding, cause="weight-differs", confirmed=False, message=tie)
    first_wrong = next(index for index, row in enumerate(rows) if not row.ok)
    message = (
        "the loss agrees, and going backward this is the first gradient that does not. Between "
        f"here and {rows[first_wrong - 1].path}, {CUT}, a scaled gradient or a custom backward"
    )
    return replace(finding, message="; ".join(filter(None, [finding.message, message])))


def _of_loss(finding: Finding, ref: Differentiated, cand: Differentiated) -> Finding:
    """An explanation holds if it leaves no more of the difference than rounding could."""
    precision = coarsest(ref.precision, cand.precision)
    ref_loss, cand_loss = ref.plain[ref.loss], cand.plain[cand.loss]
    left_over = relative_error(ref_loss, cand_loss).whole / ROUNDING_FACTOR

    unpadded = _apart_without_padding(ref.reruns.side, cand.reruns.side)
    if unpadded <= min(left_over + roundoff(precision), ceiling(precision)):
        message = (
            "the losses agree on a batch with no padding; look for pad labels that one "
            "loss counts, in its sum or in its divisor, or a mask that one side lacks"
        )
        return replace(finding, cause="padding", confirmed=False, message=message)

    ratio = float(cand_loss.values()) / float(ref_loss.values()) if ref_loss.values() else 0.0
    if ratio and _apart_but_for(ratio, ref, cand) <= min(left_over, ceiling(precision)):
        message = (
            f"the candidate's loss and gradients are {ratio:.6g} times the reference's; look for "
            "a sum against a mean, or another divisor"
        )
        return replace(finding, cause="scale", confirmed=True, message=message)

    message = "the losses differ, and so will the gradients; check the outputs with parity.bisect"
    return replace(finding, cause="unknown", confirmed=False, message=message)


def _apart_but_for(ratio: float, ref: Differentiated, cand: Differentiated) -> float:
    """The median error of the gradients, once the candidate's are divided by `ratio`."""
    errors = []
    for path, of_ref in ref.plain.items():
        of_cand = cand.plain.get(path)
        if path != ref.loss and of_cand and of_cand.shape == of_ref.shape and of_ref.size:
            errors.append(relative_error(of_ref, Tensor.of(of_cand.values() / ratio)).whole)
    return float(np.median(errors)) if errors else np.inf


def _apart_without_padding(reference: Side, candidate: Side) -> float:
    inputs = without_padding(reference.inputs)
    if inputs is None:
        return np.inf
    try:
        ref_loss = _unpadded_loss(reference, inputs)
        cand_loss = _unpadded_loss(candidate, inputs)
    except (RunError, UsageError, Unavailable):
        return np.inf
    return relative_error(ref_loss, cand_loss).whole


def _unpadded_loss(side: Side, inputs: Inputs) -> Tensor:
    with extra("unpadded", largest=1):
        loss: Tensor = side.given(inputs).run(STATEFUL).output[0]
    return loss
