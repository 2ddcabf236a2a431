"""Compares the logits of every decoding step, with both sides fed the reference's tokens."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from .. import backends
from ..core.metrics import kl_by_row
from ..core.relative_error import RelativeError, relative_error
from ..core.tensors import Array, Tensor, coarsest, option_values
from ..core.tolerances import Measure, Measured
from ..errors import UsageError
from ..limits.decoding import Stepper, by_step
from ..limits.noise import Noise
from ..limits.rehearsal import rehearse
from ..limits.reruns import Reruns
from ..phrases import listed
from ..results import Check, Finding, Row, Step
from ..sides.forks import fork
from ..sides.side import Inputs, RunError, Side, leaving_no_trace, sameness
from ..verdict.causes import RANDOM
from .compare import Criteria, judge
from .quantised import exactly
from .stage import but_for_ties, raised

NAME = "decode"


def decode_exactly(
    ref_step: Callable[..., Any],
    cand_step: Callable[..., Any],
    prompt: Any,
    steps: int,
    criteria: Criteria,
) -> Check:
    """What quantising costs is measured on the prompt, by forks that leave each cache alone."""

    def side(label: str, step: Callable[..., Any]) -> Side:
        models, pristine = Side(label, step, Inputs()).models, fork(step)
        inputs = _like(prompt, _tokens(prompt))
        return Side(label, lambda tokens: fork(pristine)(tokens), inputs, models=models)

    sides = side("reference", ref_step), side("candidate", cand_step)
    return exactly(sides, criteria, lambda *_: decode(ref_step, cand_step, prompt, steps, criteria))


def decode(
    ref_step: Callable[..., Any],
    cand_step: Callable[..., Any],
    prompt: Any,
    steps: int,
    criteria: Criteria,
) -> Check:
    if not isinstance(steps, numbers.Integral) or isinstance(steps, bool) or steps < 1:
        raise UsageError(f"steps={steps!r} decodes nothing; give a whole number, 1 or more")
    tokens = _tokens(prompt)
    rows = tokens.shape[:-1]
    reference, candidate = (
        Stepper("reference", ref_step, rows),
        Stepper("candidate", cand_step, rows),
    )
    with leaving_no_trace(reference.side, candidate.side):
        error = None
        try:
            # The reference goes first and alone, so that its calls never depend on the candidate.
            for _ in range(steps):
                chosen = reference.step(_like(prompt, tokens)).values().argmax(-1)
                tokens = np.concatenate([tokens, chosen[..., None].astype(tokens.dtype)], axis=-1)
            if not criteria.tolerance.given:
                rehearse(reference.reruns(), by_step(reference.logits))
            for fed in reference.fed:
                candidate.step(fed)
        except RunError as caught:
            error = caught
        done = len(candidate.logits)
        check = _compare(reference, candidate, criteria) if done else Check(NAME, NAME)
    if error:
        at = done if error.label == "candidate" else len(reference.logits)
        failure, path = raised(NAME, NAME, [error]), f"step {at}"
        finding = replace(failure.findings[0], reference=path, candidate=path, call=at)
        row = replace(failure.rows[0], path=path)
        return replace(check, rows=(*check.rows, row), findings=(*check.findings, finding))
    return check


def _tokens(prompt: Any) -> Array:
    tokens = option_values(prompt, backends.export)
    if tokens.dtype.kind not in "iu" or tokens.ndim not in (1, 2) or not tokens.size:
        raise UsageError(
            "the prompt must be token ids, of shape (tokens,) or (rows, tokens), and not empty; "
            "from a tokenizer, pass its input_ids"
        )
    return tokens


def _like(prompt: Any, tokens: Array) -> Inputs:
    own = backends.of_tensor(prompt)
    return Inputs((own.adopt(Tensor.of(tokens), prompt) if own else tokens.tolist(),))


def _compare(reference: Stepper, candidate: Stepper, criteria: Criteria) -> Check:
    cand = by_step(candidate.logits)
    ref = by_step(reference.logits[: len(cand)])
    known = reference.side.precision, candidate.side.precision
    precision = coarsest(*known) if any(known) else None
    measure = None

    def judged(of_ref: Any, of_cand: Any) -> Check:
        return judge(NAME, NAME, of_ref, of_cand, criteria, measure, precision)

    def measured(of_ref: Reruns, of_cand: Reruns, instead: dict[str, Any] | None = None) -> Check:
        nonlocal measure
        for path, both in (instead or {}).items():
            ref[path], cand[path] = both
        measure = _measure(Noise(of_ref, of_cand), ref, cand)
        return judged(ref, cand)

    of_ref, of_cand = ([each.values() for each in side.values()] for side in (ref, cand))
    if criteria.tolerance.given:
        check = judged(ref, cand)
    else:
        check = but_for_ties(measured, reference.reruns(), candidate.reruns())
    steps = tuple(map(_step, range(len(cand)), check.rows, ref.values(), cand.values()))
    findings = check.findings[:1]  # a later step inherits the fault
    if findings:
        bad = next(step.index for step in steps if not step.ok)
        path, finding = check.rows[bad].path, replace(findings[0], call=bad)
        if bad and finding.cause not in (*RANDOM, "precision", "non-finite", "shape"):
            fresh = candidate.at_once(bad)
            repaired = fresh is not None and judged({path: ref[path]}, {path: fresh}).ok
            same = fresh is not None and judged({path: cand[path]}, {path: fresh}).ok
            finding = _blame_cache(finding, bad, repaired, same)
        findings = (finding,)
    notes = [*check.notes, *reference.notes, *candidate.notes]
    if ties := [str(step.index) for step in steps if step.tie]:
        notes.append(f"near-tied tokens swap places, which is no fault, at step {listed(ties)}")
    notes += sameness(reference.side, candidate.side)
    return replace(
        check, findings=findings, notes=tuple(notes), steps=steps, ref=of_ref, cand=of_cand
    )


def _measure(noise: Noise, ref: dict[str, Tensor], cand: dict[str, Tensor]) -> Measure:
    @cache
    def of(path: str) -> Measured | None:
        comparable = (
            ref[path].shape == cand[path].shape and relative_error(ref[path], cand[path]).whole
        )
        return noise(path, ref[path], cand[path], None) if comparable else None

    def measure(path: str, *_: Any) -> Measured | None:
        """Logits share most of their rounding error, so one step's may be small by luck."""
        own = of(path)
        if own is None or own.of_part:
            return own
        limits = [measured.limit.parts for measured in map(of, ref) if measured]
        return replace(own, limit=own.limit | RelativeError(*np.median(limits, axis=0).tolist()))

    return measure


def _step(index: int, row: Row, ref: Tensor, cand: Tensor) -> Step:
    of_ref, of_cand = (tuple(map(int, each.values().argmax(-1).flat)) for each in (ref, cand))
    fits = ref.shape == cand.shape
    kl = float(kl_by_row(ref.values(), cand.values()).max()) if fits else None
    top1 = float(np.mean(np.equal(of_ref, of_cand)))
    # Logits that agree can swap only where they are closer than the tolerance.
    return Step(index, row.ok, of_ref, of_cand, top1, tie=row.ok and top1 < 1, kl=kl, max=row.max)


def _blame_cache(finding: Finding, bad: int, repaired: bool, same: bool) -> Finding:
    start = f"the prefill agrees, and step {bad} is the first that does not"
    remedy = "check the positions, the mask and the counter of cached steps"
    if repaired:
        message = f"{start}. Given the same tokens at once, the candidate agrees; {remedy}"
    elif same and bad > 1:
        message = (
            f"{start}. Given the same tokens at once, the candidate differs just as much; look "
            "for what depends on the length or on the token, or at the reference's cache"
        )
        return replace(finding, message=message, cause="unknown", confirmed=False)
    else:
        message = f"{start}; {remedy}"
    return replace(finding, cause="cache", confirmed=repaired, message=message)
