"""Where two configs differ, the library's other uses of a model, of which one may show that."""

from __future__ import annotations

from ...backends.generating import GENERATE
from ...core.settings import differences, lone_fields
from ...sides.recordings.scopes import Unavailable
from .examination import Examination
from .pair import Pair
from .uses import UseRun, criteria_for_a_use, side_in_use, uses_of


def with_other_uses(examination: Examination) -> Examination:
    """These runs close no gap. They turn one into a difference, such as a scheduler's clipping."""
    pair = examination.pair
    is_needed = _have_other_settings(pair)
    try:
        ref_uses, cand_uses = map(uses_of, pair.models)
    except Unavailable:  # the settings are then gaps
        return examination
    for use in ref_uses:
        if use == GENERATE:
            continue
        if not (is_needed and use in cand_uses):
            _run_of(use, examination, partner=0).keep()
            continue
        check = _run_of(use, examination, partner=1).compared(use)
        # A port need not serve every use.
        if check is None or any(finding._raised for finding in check.findings):
            continue
        if check.differs:
            examination = examination.with_check(check)
    return examination


def _have_other_settings(pair: Pair) -> bool:
    ref, cand = (model.interface.settings for model in pair.models)
    return bool(differences(ref, cand) or lone_fields(ref, cand))


def _run_of(use: str, examination: Examination, partner: int) -> UseRun:
    pair = examination.pair
    ref, other = (side_in_use(pair, index, use, pair.first.inputs) for index in (0, partner))
    return UseRun(examination, ("use", use), (ref, other), criteria_for_a_use(examination))
