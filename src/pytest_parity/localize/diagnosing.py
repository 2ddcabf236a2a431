"""Asks `diagnose` for the cause of each faulty place, and doubts the repairs that may be luck."""

from __future__ import annotations

import logging
from itertools import pairwise

from ..core.matches import Match
from ..diagnose.engine import Diagnosis, Diagnostician
from .blame import Blame
from .comparison import Comparison
from .faults import ReferenceOperations, fault_at
from .second_input import repairs_that_fail
from .segments import Segment, segments
from .trials import Trials

logger = logging.getLogger(__name__)

NOT_DOWNSTREAM = "the next place is wrong as well, so the repair was not shown to hold there"
NOT_AGAIN = "the same repair did not hold on a second input"

Diagnoses = dict[Match, Diagnosis]


def diagnose_each(blamed: list[Blame], comparison: Comparison, trials: Trials) -> list[Diagnosis]:
    """A repair stays confirmed only if it holds at the next place, and on a second input."""
    if not blamed:
        return []
    diagnoses = _diagnose(blamed, comparison, trials)
    diagnoses |= _doubts_from_the_next_place(diagnoses, comparison)
    diagnoses |= _doubts_from_a_second_input(blamed, diagnoses, comparison, trials)
    return list(diagnoses.values())


def _diagnose(blamed: list[Blame], comparison: Comparison, trials: Trials) -> Diagnoses:
    """A finding is never lost for want of its cause, so an exception here is only logged."""
    matches = [blame.match for blame in blamed]
    try:
        recorded = segments(comparison, trials, matches)
    except Exception:
        logger.debug("the faulty segments could not be recorded", exc_info=True)
        recorded = {}
    ref_operations = ReferenceOperations(comparison, trials, matches)
    diagnose = Diagnostician()
    diagnoses = {}
    for blame in blamed:
        # Another epsilon that lies within the noise of these runs could be shown by no trial.
        shows_over_the_noise = blame.verdict.kind == "fault"
        try:
            segment = recorded.pop(blame.match, Segment())
            fault = fault_at(blame, comparison, trials, segment, ref_operations)
            diagnosis = diagnose(fault, shows_over_the_noise) if fault else Diagnosis()
        except Exception:
            logger.debug("%s could not be explained", blame.match.tap, exc_info=True)
            diagnosis = Diagnosis()
        diagnoses[blame.match] = diagnosis
    return diagnoses


def _doubts_from_the_next_place(diagnoses: Diagnoses, comparison: Comparison) -> Diagnoses:
    """If the very next tensor is wrong for no known cause, the repair may be half of the story."""
    doubted = {}
    for match, following in pairwise(comparison.errors):
        if match not in diagnoses or following not in diagnoses:
            continue
        if comparison.kind(following) == "fault" and not diagnoses[following].confirmed:
            doubted[match] = diagnoses[match].doubted(NOT_DOWNSTREAM)
    return doubted


def _doubts_from_a_second_input(
    blamed: list[Blame], diagnoses: Diagnoses, comparison: Comparison, trials: Trials
) -> Diagnoses:
    """A repair with fitted numbers, such as an offset for each channel, may fit one input alone."""
    # One mistake tends to be in every layer, so the first place of each kind stands for the rest.
    kinds: dict[Match, object] = {}
    first_of_kind: dict[object, Blame] = {}
    for blame in reversed(blamed):
        diagnosis = diagnoses[blame.match]
        # A weight that is copied from the reference owes nothing to the input.
        if diagnosis.confirmed and diagnosis.rests_on_values:
            kind = kinds[blame.match] = diagnosis.by, blame.match.tap.edge
            first_of_kind[kind] = blame
    if not first_of_kind:
        return {}
    failed = repairs_that_fail(list(first_of_kind.values()), diagnoses, comparison, trials)
    failed_kinds = {kinds[blame.match] for blame in failed}
    return {
        match: diagnoses[match].doubted(NOT_AGAIN)
        for match, kind in kinds.items()
        if kind in failed_kinds
    }
