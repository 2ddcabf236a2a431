"""The verdict on the logits of each decoding step."""

from __future__ import annotations

from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from ..core.metrics import kl_by_row
from ..core.relative_error import RelativeError, relative_error
from ..core.tensors import Tensor, coarsest
from ..core.tolerances import Measure, Measured
from ..limits.noise import Noise
from ..limits.reruns import Reruns
from ..phrases import listed
from ..results import Check, Finding, Row, Step
from ..sides.sameness import sameness
from ..verdict.causes import RANDOM
from .compare import Criteria, judge
from .outputs import but_for_ties
from .stepper import Stepper, by_step

NAME = "decode"


def judge_steps(reference: Stepper, candidate: Stepper, criteria: Criteria) -> Check:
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
