"""Tries the hypotheses on a fault, in order, until one is confirmed."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..core.thresholds import SAME_FIT
from ..results import Line
from . import HYPOTHESES, OVERRIDING
from .citing.lines import lines_of
from .diff import PairedSteps
from .fault import Explanation, Fault, Hypothesis, confirm
from .grafts import narrowed
from .profile import shape_of_error
from .signs import first_steps, resizes_in_words, unread_weights

logger = logging.getLogger(__name__)

# After this many alike segments that nothing explains, the rest are not rerun.
MAX_UNEXPLAINED = 3
# Of the settings that differ, and of the weights that only one side reads.
MAX_NOTES = 3


@dataclass(frozen=True)
class Diagnosis:
    explanation: Explanation | None = None
    by: Hypothesis | None = None
    notes: tuple[str, ...] = ()
    lines: tuple[Line, ...] = ()
    layer: str | None = None  # the candidate's module in which the values first part
    ref_layer: str | None = None  # and the reference's

    @property
    def confirmed(self) -> bool:
        return self.explanation is not None and self.explanation.confirmed

    @property
    def rests_on_values(self) -> bool:
        """Whether the repair may owe something to this input, as a copied weight does not."""
        explanation = self.explanation
        return explanation is not None and not (explanation.weight or explanation.shown)

    def doubted(self, why: str) -> Diagnosis:
        """As likely, if it was confirmed."""
        if self.explanation is None or not self.confirmed:
            return self
        likely = self.explanation._replace(confirmed=False)
        return replace(self, explanation=likely, notes=(why, *self.notes))


def diagnose(fault: Fault) -> Diagnosis:
    """The first confirmed explanation, or else the first likely one, or else what can be seen."""
    diagnosis = try_in_turn(fault, HYPOTHESES)
    if diagnosis.explanation:
        return diagnosis
    settings = fault.site.other_settings()[:MAX_NOTES] if fault.site else []
    with np.errstate(all="ignore"):
        notes = (*settings, *shape_of_error(fault), *resizes_in_words(fault))
    return Diagnosis(notes=notes)


def try_in_turn(fault: Fault, hypotheses: Sequence[Hypothesis]) -> Diagnosis:
    """The first confirmed explanation, or else the first likely one."""
    likely = Diagnosis()
    for hypothesis in hypotheses:
        try:
            with np.errstate(all="ignore"):
                for explanation in _explanations(fault, hypothesis):
                    # Once other weights mend it, any change to the result would be a symptom.
                    if explanation.confirmed or (explanation.weight and explanation.mends):
                        return Diagnosis(explanation, hypothesis)
                    if likely.explanation is None:
                        likely = Diagnosis(explanation, hypothesis)
        except Exception:  # a finding must never be lost for want of its cause
            logger.debug("%s could not be tried", hypothesis.__name__, exc_info=True)
        if likely.by in OVERRIDING:
            break
    return likely


def _explanations(fault: Fault, hypothesis: Hypothesis) -> Iterator[Explanation]:
    for idea in hypothesis(fault):
        explanation = confirm(fault, idea)
        if explanation:
            verb = "confirms" if explanation.confirmed else "suggests"
            logger.debug("%s %s %s: %s", hypothesis.__name__, verb, idea.cause, idea.message)
            yield explanation


def holds_again(diagnosis: Diagnosis, fault: Fault) -> bool:
    """Whether its hypothesis confirms the same repair of the same fault on other inputs."""
    first = diagnosis.explanation
    if first is None or diagnosis.by is None:
        return False
    second = try_in_turn(fault, [diagnosis.by]).explanation
    if second is None or not second.confirmed or second.cause != first.cause:
        return False
    if not _same_fit(first.fitted, second.fitted):
        return False
    if first.wants and second.wants:
        return _same_fit(first.wants.value, second.wants.value)
    return True


def _same_fit(first: Any, second: Any) -> bool:
    inexact = (float, np.ndarray)
    if isinstance(first, inexact) and isinstance(second, inexact):
        return bool(np.linalg.norm(first - second) <= SAME_FIT * np.linalg.norm(first))
    return type(first) is type(second) and bool(first == second)


class Diagnostician:
    """Remembers what explained each kind of segment, since a fault tends to be in every layer."""

    def __init__(self) -> None:
        self._last: dict[Hashable, Diagnosis] = {}
        self._unexplained: Counter[Hashable] = Counter()

    def __call__(self, fault: Fault, shows: bool = True) -> Diagnosis:
        """Unless the error `shows` over the noise, only its lines are sought."""
        kind = _kind_of_segment(fault)
        last = self._last.get(kind, Diagnosis())
        diagnosis = _as_last_time(fault, last)
        # Where the calls have known lines, a segment of the same kind runs the very same ones.
        if diagnosis.confirmed and fault.calls and fault.calls[-1].stack:
            return replace(diagnosis, lines=last.lines)
        if self._unexplained[kind] >= MAX_UNEXPLAINED:
            if shows:
                diagnosis = diagnose(replace(fault, program=None, operations=None))
            return replace(diagnosis, lines=last.lines)

        if shows and not diagnosis.confirmed:
            diagnosis = diagnose(fault)
        diagnosis = _with_lines(fault, diagnosis)
        if not diagnosis.confirmed:
            self._unexplained[kind] += 1
        if diagnosis.confirmed or not last.confirmed:
            self._last[kind] = diagnosis
        return diagnosis


def _kind_of_segment(fault: Fault) -> Hashable:
    """Equal for the same code in two layers."""
    layer_type = fault.site.layer.type if fault.site else None
    return layer_type, tuple((op.name, op.stack[:2]) for op in fault.calls)


def _as_last_time(fault: Fault, last: Diagnosis) -> Diagnosis:
    if last.by is None or not last.confirmed:
        return Diagnosis()
    return try_in_turn(fault, [*OVERRIDING, last.by])


def _with_lines(fault: Fault, diagnosis: Diagnosis) -> Diagnosis:
    """Adds what the two sides' operations show: lines, notes, and the module where they part."""
    site = fault.site
    if site is None:
        return diagnosis
    cause = diagnosis.explanation.cause if diagnosis.explanation else "unknown"
    try:
        with np.errstate(all="ignore"):
            whole = fault.diff
            assert whole is not None  # since there is a site
            diff = narrowed(fault, whole)
        repaired = _repaired_operations(fault, diagnosis)
        lines = lines_of(site.modules, diff, repaired, cause, site)
    except Exception:
        logger.debug("the two sides' operations could not be compared", exc_info=True)
        return diagnosis

    notes = [] if diagnosis.confirmed else first_steps(diff)
    if not cause.startswith(("weight-", "buffer-")):
        notes += unread_weights(site, whole)[:MAX_NOTES]
    notes += diagnosis.notes
    layer, ref_layer = _first_layer(diff.cand, diff.ref), _first_layer(diff.ref, diff.cand)
    return replace(diagnosis, lines=lines, layer=layer, ref_layer=ref_layer, notes=tuple(notes))


def _repaired_operations(fault: Fault, diagnosis: Diagnosis) -> set[int]:
    """The indices of those that a confirmed repair changed."""
    explanation = diagnosis.explanation
    if explanation is None or not explanation.confirmed or fault.operations is None:
        return set()
    return {index for index, op in enumerate(fault.operations.ops) if op in explanation.ops}


def _first_layer(side: PairedSteps, other: PairedSteps) -> str | None:
    """With no steps of the other side's, every step is a suspect and the first says nothing."""
    if other.steps and side.first:
        return side.steps[side.first[0]].layer
    return None
