"""A folder may ship one model several times, as merged and as separate graphs. Each is checked."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ..backends import conventions
from ..errors import UsageError
from ..results import Check
from ..sides.proxy import own_function
from ..sides.recorded import archive_of
from ..sides.recordings.archive import NO_ARCHIVE
from ..verdict.gaps import Gap
from ..verdict.kinds import GapKind
from ..verdict.policy import may_hide_a_difference
from .check import check
from .examining.examination import Request

LABELS = ("reference", "candidate")


def check_every_way(reference: Any, candidate: Any, given: Any, request: Request) -> list[Check]:
    checks = check(reference, candidate, given, request)
    for label, model in zip(LABELS, (reference, candidate)):
        if any(map(_refutes, checks)) or not _is_live(model):
            continue
        for files, way in own_function(conventions.other_ways, model)(model).items():
            if way is None:
                note = f"not run, but equal to the merged graph's branches: the {label}'s {files}"
                checks[0] = replace(checks[0], notes=(*checks[0].notes, note))
            else:
                models = _in_its_place(way, label, reference, candidate)
                checks = _with_way(checks, models, given, request, Gap(GapKind.GRAPH, files, label))
    return checks


def _refutes(done: Check) -> bool:
    """A difference that may be accepted, as in a setting, leaves the graphs still to be judged."""
    may_be_accepted = bool(done.findings) and all(finding.accept for finding in done.findings)
    return done.differs and not may_be_accepted


def _is_live(model: Any) -> bool:
    return archive_of(model) is NO_ARCHIVE


def _in_its_place(way: Any, label: str, reference: Any, candidate: Any) -> tuple[Any, Any]:
    if label == "reference":
        return way, candidate
    # A recording holds one check. The candidate has just agreed with it, so it can stand in.
    return (reference if _is_live(reference) else candidate), way


def _with_way(
    checks: list[Check], models: tuple[Any, Any], given: Any, request: Request, unrun: Gap
) -> list[Check]:
    """With the first check of this way that differs, or else with its gaps."""
    search, *others = checks
    try:
        of_way = check(*models, given, request)
    except UsageError as error:
        gap = replace(unrun, facts=(str(error),))
        return [replace(search, _unjudged=(*search._unjudged, gap)), *others]
    files = f"the {unrun.side}'s {unrun.subject}"
    failed = next(filter(_refutes, of_way), None)
    if failed is not None:
        note = f"this is with {files}; its other graphs agree"
        return [*checks, replace(failed, notes=(note, *failed.notes))]
    gaps = [gap for done in of_way for gap in done._unjudged if may_hide_a_difference(gap)]
    notes = (*search.notes, f"also checked: {files}")
    return [replace(search, notes=notes, _unjudged=(*search._unjudged, *gaps)), *others]
