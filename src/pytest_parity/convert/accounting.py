"""Holds a conversion to the same inventory as `parity check`, before anything is written."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from ..checks.compare import Criteria
from ..checks.examining.examination import Examination, Request, begin
from ..checks.examining.other_inputs import with_other_inputs
from ..checks.examining.pair import Pair
from ..checks.inventory.account import OF_THE_MODEL, search_with_gaps, take_stock
from ..checks.inventory.settings import settings_check
from ..checks.inventory.weights import unloaded_weights
from ..checks.judging.settling import settled
from ..core.thresholds import BUDGET
from ..errors import UsageError
from ..inputs.shipped import ShippedModel
from ..report import gaps
from ..report.terminal import body, gist
from ..results import Check
from ..verdict.kinds import GapKind
from ..verdict.policy import Claim

UNWRITTEN = "so nothing was written"
_CLOSED_BY_PROBING = (GapKind.LENGTH, GapKind.SETTING, GapKind.LONE_WEIGHT)


def require_loaded(source: ShippedModel, claim: Claim) -> None:
    """Before the search, which would faithfully copy random values."""
    unloaded = claim.weighed(unloaded_weights(source))
    if any(gap.state == "open" for gap in unloaded):
        lines = gaps.section(unloaded, in_python=False)
        raise UsageError("\n".join([f"the source did not load whole, {UNWRITTEN}:", *lines]))


def accounted(pair: Pair, claim: Claim, chosen: Collection[str]) -> list[str]:
    """The notes on a conversion that leaves no gap. `chosen` are settings that the user gave."""
    examination = begin(pair.refreshed(), Request(Criteria(), BUDGET))
    checks = _checks(examination, claim, chosen)
    # Longer inputs close some gaps, and cost too much to be tried for every conversion.
    if any(gap.state == "open" and gap.kind in _CLOSED_BY_PROBING for gap in checks[0].gaps):
        checks = _checks(with_other_inputs(examination), claim, chosen)
    if not all(checks):
        raise UsageError(_refusal(checks))
    accepted = [gap for check in checks for gap in check.gaps]
    return [*(f"accepted {gap.name}: {gap.message}" for gap in accepted), *checks[0].caveats]


def _checks(examination: Examination, claim: Claim, chosen: Collection[str]) -> list[Check]:
    tally = take_stock(examination, OF_THE_MODEL)
    differing = [check for check in examination.later if check.differs]
    checks = [search_with_gaps(examination, tally), *differing, *tally.checks]
    # The source's way to generate goes into the folder, unless the target states its own.
    acting = [
        each
        for each in tally.acting
        if each.name not in chosen and not each.name.startswith("generation_config.")
    ]
    if acting:
        checks.append(settings_check(acting))
    return settled(checks, claim)


def _refusal(checks: Sequence[Check]) -> str:
    failed = [replace(check, notes=(), coverage=None) for check in checks if not check.ok]
    lead = f"the outputs agree, but that does not make the target the source, {UNWRITTEN}:"
    if any(check.differs for check in failed):
        return "\n".join([lead, gist(failed), *body(failed, in_python=False)])
    open_gaps = [gap for check in failed for gap in check.gaps]
    return "\n".join([lead, *gaps.section(open_gaps, in_python=False)])
