"""The last step of every check: the policy weighs what it left unjudged, and that is worded."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ...results import Check, Row
from ...verdict.gaps import Gap
from ...verdict.kinds import GapKind
from ...verdict.policy import HARMLESS, Claim, may_hide_a_difference
from .rows import EXACT


def settled(checks: Sequence[Check], claim: Claim) -> list[Check]:
    """Of checks that make one claim together. What several left unjudged is said once."""
    checks = [_without_accepted(check, claim) for check in checks]
    refuted = any(check.differs for check in checks)
    # A difference ends the runs early, so a gap may have gone unseen.
    idle = () if refuted else claim.idle(gap for check in checks for gap in check._unjudged)
    said: set[Gap] = set()
    done = []
    for check in checks:
        own = [gap for gap in (*check._unjudged, *idle) if gap not in said]
        said.update(own)
        done.append(_worded(check, claim.weighed(own, refuted)))
    return done


def _without_accepted(check: Check, claim: Claim) -> Check:
    """A known difference has a row of its own, under the path that its finding names."""
    accepted = [finding for finding in check.findings if finding.accept in claim.accepted]
    paths = {finding.candidate for finding in accepted}
    rows = (
        Row(row.path, True, (), "str", (), "str", allowed=EXACT) if row.path in paths else row
        for row in check.rows
    )
    gaps = (Gap(GapKind.DIFFERENCE, each.accept, facts=(each.message,)) for each in accepted)
    return replace(
        check,
        rows=tuple(rows),
        findings=tuple(finding for finding in check.findings if finding not in accepted),
        _unjudged=(*check._unjudged, *gaps),
    )


def _worded(check: Check, weighed: tuple[Gap, ...]) -> Check:
    harmless = [gap for gap in weighed if gap.kind in HARMLESS]
    limiting = [gap for gap in weighed if gap.kind not in HARMLESS and gap.state == "caveat"]
    return replace(
        check,
        gaps=tuple(filter(may_hide_a_difference, weighed)),
        caveats=tuple(gap.message for gap in limiting),
        notes=(*check.notes, *(gap.message for gap in harmless)),
        _unjudged=weighed,
    )
