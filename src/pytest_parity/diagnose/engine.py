"""Tries the hypotheses on a fault, in order, until one is confirmed."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..core.thresholds import SAME_FIT
from ..results import Line
from . import HYPOTHESES, OVERRIDING
from .fault import Explanation, Fault, Hypothesis, confirm
from .grafts import narrowed
from .lines import lines_of
from .profile import shape_of_error
from .resizing import resizes_in_words
from .signs import first_steps, unread_weights

logger = logging.getLogger(__name__)

# After this many alike segments that nothing explains, the rest are not rerun.
MAX_VAIN = 3
# The settings that are listed beside an unknown cause.
MAX_SETTINGS = 3


@dataclass(frozen=True)
class Diagnosis:
    explanation: Explanation | None = None
    by: Hypothesis | None = None
    notes: tuple[str, ...] = ()
    lines: tuple[Line, ...] = ()
    layer: str | None = None  # the candidate's module in which the values first part

    @property
    def confirmed(self) -> bool:
        return self.explanation is not None and self.explanation.confirmed

    @property
    def rests_on_values(self) -> bool:
        found = self.explanation
        return found is not None and not (found.weight or found.shown)

    def doubted(self, why: str) -> Diagnosis:
        """As likely, if it was confirmed."""
        if self.explanation is None or not self.confirmed:
            return self
        likely = self.explanation._replace(confirmed=False)
        return replace(self, explanation=likely, notes=(why, *self.notes))


def diagnose(fault: Fault) -> Diagnosis:
    """The first confirmed explanation, or else the first likely one, or else what can be seen."""
    found = _first(fault, HYPOTHESES)
    if found.explanation:
        return found
    settings = fault.site.other_settings()[:MAX_SETTINGS] if fault.site else []
    with np.errstate(all="ignore"):
        notes = (*settings, *shape_of_error(fault), *found.notes, *resizes_in_words(fault))
    return Diagnosis(notes=notes)


def _first(fault: Fault, hypotheses: Sequence[Hypothesis]) -> Diagnosis:
    best: tuple[Explanation | None, Hypothesis | None] = None, None
    notes: list[str] = []
    for hypothesis in hypotheses:
        try:
            with np.errstate(all="ignore"):
                for found in filter(None, (confirm(fault, idea) for idea in hypothesis(fault))):
                    how = "confirms" if found.confirmed else "suggests"
                    logger.debug("%s %s %s: %s", hypothesis.__name__, how, *found[:2])
                    if found.confirmed:
                        return Diagnosis(found, hypothesis, tuple(notes))
                    best = best if best[0] else (found, hypothesis)
        except Exception as error:  # a finding must never be lost for want of its cause
            notes.append(failure(hypothesis.__name__, error))
        if best[1] in OVERRIDING:
            break
    return Diagnosis(*best, tuple(notes))


def holds_again(diagnosis: Diagnosis, fault: Fault) -> bool:
    """Whether its hypothesis confirms the same repair of the same fault on other inputs."""
    first, again = diagnosis.explanation, _first(fault, [diagnosis.by] if diagnosis.by else [])
    second = again.explanation
    if not (first and second and again.confirmed and first.cause == second.cause):
        return False
    pairs = [(first.fitted, second.fitted)]
    pairs += [(first.wants[1], second.wants[1])] if first.wants and second.wants else []
    return all(_alike(*each) for each in pairs)


def _alike(one: Any, other: Any) -> bool:
    if not all(isinstance(each, (float, np.ndarray)) for each in (one, other)):
        return type(one) is type(other) and bool(one == other)
    return bool(np.linalg.norm(one - other) <= SAME_FIT * np.linalg.norm(one))


class Diagnostician:
    """Remembers what explained each kind of segment, since a fault tends to be in every layer."""

    def __init__(self) -> None:
        self._last: dict[object, Diagnosis] = {}
        self._vain: Counter[object] = Counter()

    def __call__(self, fault: Fault, shows: bool = True) -> Diagnosis:
        """Unless the error `shows` over the noise, only its lines are sought."""
        ops = fault.program.ops if fault.program else ()
        kind = (fault.site and fault.site.layer.type, *((op.name, op.stack[:2]) for op in ops))
        last = self._last.get(kind, Diagnosis())
        found = _first(fault, [*OVERRIDING, last.by] if last.by and last.confirmed else [])
        if found.confirmed and ops and ops[-1].stack:
            return replace(found, lines=last.lines)
        if self._vain[kind] >= MAX_VAIN:
            found = diagnose(replace(fault, program=None, operations=None)) if shows else found
            return replace(found, lines=last.lines)
        found = _with_lines(fault, diagnose(fault) if shows and not found.confirmed else found)
        self._vain[kind] += not found.confirmed
        if found.confirmed or not last.confirmed:
            self._last[kind] = found
        return found


def _with_lines(fault: Fault, found: Diagnosis) -> Diagnosis:
    cause = found.explanation.cause if found.explanation else "unknown"
    changed = found.explanation.ops if found.explanation and found.confirmed else ()
    ops = fault.operations.ops if fault.operations else []
    repaired = {index for index, op in enumerate(ops) if op in changed}
    try:
        with np.errstate(all="ignore"):
            diff = narrowed(fault)
        if diff is None or fault.site is None:
            return found
        lines = lines_of(fault.site, diff, repaired, cause)
    except Exception as error:
        return replace(found, notes=(*found.notes, failure("comparing operations", error)))
    notes = [] if found.confirmed else first_steps(diff)
    if not cause.startswith(("weight-", "buffer-")):
        notes += unread_weights(fault.site, fault.diff or diff)[:MAX_SETTINGS]
    first = (diff.cand.steps[index].layer for index in diff.cand.first if diff.ref.steps)
    return replace(found, lines=lines, layer=next(first, None), notes=(*notes, *found.notes))


def failure(what: str, error: Exception) -> str:
    reason = str(error).strip().partition("\n")[0]
    return f"not tried: {what.replace('_', ' ')}, which raised {type(error).__name__}: {reason}"
