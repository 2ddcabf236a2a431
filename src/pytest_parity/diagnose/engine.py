"""Tries the hypotheses on a fault, in order, until one is confirmed."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from . import HYPOTHESES, OVERRIDING
from .fault import Explanation, Fault, Hypothesis, confirm
from .profile import shape_of_error
from .resizing import resizes_in_words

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

    @property
    def confirmed(self) -> bool:
        return self.explanation is not None and self.explanation.confirmed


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


class Diagnostician:
    """Remembers what explained each kind of segment, since a fault tends to be in every layer."""

    def __init__(self) -> None:
        self._last: dict[object, Hypothesis] = {}
        self._vain: Counter[object] = Counter()

    def __call__(self, fault: Fault) -> Diagnosis:
        ops = fault.program.ops if fault.program else ()
        kind = (fault.site and fault.site.layer.type, *(op.name for op in ops))
        found = _first(fault, [*OVERRIDING, self._last[kind]] if kind in self._last else [])
        if not found.confirmed:
            found = diagnose(
                replace(fault, program=None) if self._vain[kind] >= MAX_VAIN else fault
            )
        if found.by and found.confirmed:
            self._last[kind] = found.by
        else:
            self._vain[kind] += 1
        return found


def failure(what: str, error: Exception) -> str:
    reason = str(error).strip().partition("\n")[0]
    return f"not tried: {what.replace('_', ' ')}, which raised {type(error).__name__}: {reason}"
