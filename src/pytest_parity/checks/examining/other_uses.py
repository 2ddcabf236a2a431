"""The library's other uses of a model, where the two sides' configs or code differ."""

from __future__ import annotations

from dataclasses import replace

from ...backends.generating import GENERATE
from ...backends.shipments import OF_ONE_TOWER
from ...core.settings import SettingDifference
from ...phrases import listed
from ...results import Check, Finding
from ...sides.recordings.scopes import Unavailable
from .examination import Examination
from .uses import UseRun, criteria_for_a_use, side_in_use


def with_other_uses(examination: Examination) -> Examination:
    """These runs close no gap. They turn one into a difference, such as a scheduler's clipping."""
    pair = examination.pair
    settings = pair.other_settings
    try:
        ref_uses, cand_uses = (model.uses for model in pair.models)
    except Unavailable:  # the settings are then gaps
        return examination
    for use in ref_uses:
        if use == GENERATE:
            continue
        # A port may drop what serves training, but its users still call a tower's own method.
        may_differ = bool(settings) or (use in OF_ONE_TOWER and not pair.has_one_program)
        if not (may_differ and use in cand_uses):
            _run_of(use, examination, partner=0).keep()
            continue
        check = _run_of(use, examination, partner=1).compared(use)
        # A port need not serve every use.
        if check is None or any(finding._raised for finding in check.findings):
            continue
        if check.differs:
            examination = examination.with_check(_explained(check, settings))
    return examination


def _explained(check: Check, settings: list[SettingDifference]) -> Check:
    path = next(row.path for row in check.rows if not row.ok)
    if not settings:
        message = f"the forward pass agrees, so look at the candidate's own code for {check.name}"
        return replace(check, findings=(Finding(path, path, message=message),))
    message = (
        f"the forward pass agrees, but the configs differ in {listed(list(map(str, settings)))}"
    )
    return replace(check, findings=(Finding(path, path, "setting", message=message),))


def _run_of(use: str, examination: Examination, partner: int) -> UseRun:
    pair = examination.pair
    ref, other = (side_in_use(pair, index, use, pair.first.inputs) for index in (0, partner))
    return UseRun(examination, ("use", use), (ref, other), criteria_for_a_use(examination))
