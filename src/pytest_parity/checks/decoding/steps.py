"""The verdict on the logits of each decoding step."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ...core.metrics import kl_by_row
from ...core.tensors import Tensor
from ...limits.decoding import StepLimits
from ...limits.outputs import OutputLimits
from ...limits.reruns import Outputs
from ...phrases import listed
from ...results import Check, Finding, Row, Step
from ...sides.sameness import sameness
from ...verdict.causes import RANDOM
from ..compare import Criteria, judge
from ..judging.outputs import Instead, but_for_ties, known_precision
from .stepper import Stepper, by_step

NAME = "decode"
# A later step that fails for one of these is no sign of a wrong cache.
NOT_THE_CACHE = (*RANDOM, "precision", "non-finite", "shape")


class _Logits:
    """Both sides' logits by step, and the limits that they were last held to."""

    def __init__(self, reference: Stepper, candidate: Stepper, criteria: Criteria) -> None:
        self.cand = by_step(candidate.logits)
        self.ref = by_step(reference.logits[: len(self.cand)])
        self._criteria = criteria
        self._precision = known_precision(reference.side, candidate.side)
        self._limits: StepLimits | None = None

    def judge_under(self, limits: OutputLimits, instead: Instead) -> Check:
        for path, (ref, cand) in instead.items():
            self.ref[path], self.cand[path] = ref, cand
        self._limits = StepLimits(limits, self.ref, self.cand)
        return self.judge(self.ref, self.cand)

    def judge(self, ref: Outputs, cand: Outputs) -> Check:
        return judge(NAME, NAME, ref, cand, self._criteria, self._limits, self._precision)

    def agree(self, path: str, first: Tensor, second: Tensor) -> bool:
        """Within the limit of the step at this path."""
        return self.judge({path: first}, {path: second}).ok


def judge_steps(reference: Stepper, candidate: Stepper, criteria: Criteria) -> Check:
    logits = _Logits(reference, candidate, criteria)
    # The check shows the models' own logits, also where a tie has others judged.
    own_ref = [tensor.values() for tensor in logits.ref.values()]
    own_cand = [tensor.values() for tensor in logits.cand.values()]
    if criteria.tolerance.given:
        check = logits.judge(logits.ref, logits.cand)
    else:
        check = but_for_ties(logits.judge_under, reference.reruns(), candidate.reruns())

    by_index = enumerate(zip(check.rows, logits.ref.values(), logits.cand.values()))
    steps = tuple(_step(index, row, ref, cand) for index, (row, ref, cand) in by_index)
    # A later step inherits the fault, so only the first is a finding.
    findings = (_first_fault(check, logits, candidate),) if check.findings else ()
    notes = (
        *check.notes,
        *reference.notes,
        *candidate.notes,
        *_notes_on_ties(steps),
        *sameness(reference.side, candidate.side),
    )
    return replace(check, findings=findings, notes=notes, steps=steps, ref=own_ref, cand=own_cand)


def _step(index: int, row: Row, ref: Tensor, cand: Tensor) -> Step:
    ref_tokens, cand_tokens = _likeliest(ref), _likeliest(cand)
    kl = None
    if ref.shape == cand.shape:
        kl = float(kl_by_row(ref.values(), cand.values()).max())
    top1 = float(np.mean(np.equal(ref_tokens, cand_tokens)))
    # Logits that agree can swap only where they are closer than the tolerance.
    tie = row.ok and top1 < 1
    return Step(index, row.ok, ref_tokens, cand_tokens, top1, tie=tie, kl=kl, max=row.max)


def _likeliest(logits: Tensor) -> tuple[int, ...]:
    return tuple(map(int, logits.values().argmax(-1).flat))


def _notes_on_ties(steps: tuple[Step, ...]) -> list[str]:
    tied = [str(step.index) for step in steps if step.tie]
    if not tied:
        return []
    return [f"near-tied tokens swap places, which is no fault, at step {listed(tied)}"]


def _first_fault(check: Check, logits: _Logits, candidate: Stepper) -> Finding:
    """After a prefill that agrees, the cache is tried: is the step right without one?"""
    step, row = next((index, row) for index, row in enumerate(check.rows) if not row.ok)
    finding = replace(check.findings[0], call=step)
    if step == 0 or finding.cause in NOT_THE_CACHE:
        return finding
    start = f"the prefill agrees, and step {step} is the first that does not"
    remedy = "check the positions, the mask and the counter of cached steps"
    path = row.path
    uncached = candidate.at_once(step)
    if uncached is not None and logits.agree(path, logits.ref[path], uncached):
        message = f"{start}. Given the same tokens at once, the candidate agrees; {remedy}"
        return replace(finding, cause="cache", confirmed=True, message=message)
    if uncached is not None and step > 1 and logits.agree(path, logits.cand[path], uncached):
        message = (
            f"{start}. Given the same tokens at once, the candidate differs just as much; look "
            "for what depends on the length or on the token, or at the reference's cache"
        )
        return replace(finding, cause="unknown", confirmed=False, message=message)
    return replace(finding, cause="cache", confirmed=False, message=f"{start}; {remedy}")
