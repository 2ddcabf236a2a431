"""Finds every faulty place in a port, with no stage list, name map or tolerance."""

from __future__ import annotations

from contextlib import closing
from dataclasses import replace

from ..core.store import Store
from ..localize.search import SearchResult
from ..results import Check
from ..sides.recordings.scopes import off_the_record
from ..sides.sameness import sameness, shared_memory
from ..sides.side import Side, leaving_no_trace
from ..weights.rules import Rules, parse_rules
from .compare import Criteria
from .judging.end_to_end import end_to_end
from .searching.by_value import first_fault_by_value, with_placed
from .searching.inside import look_inside
from .searching.remedies import FailedCheck, in_padding_alone, with_setting
from .searching.unreached import with_unreached
from .wrappers.sharded import on_every_rank


def bisect(reference: Side, candidate: Side, criteria: Criteria, rules: Rules | None) -> Check:
    rules = rules or criteria.rules
    parse_rules(rules)  # so that a slip shows before any run
    with leaving_no_trace(reference, candidate), on_every_rank(candidate) as ranks:
        check = ranks.worst([_bisect(reference, side, criteria, rules) for side in ranks.sides])
    notes = sameness(reference, candidate) or shared_memory(reference, candidate)
    return replace(check, notes=check.notes + notes)


def _bisect(reference: Side, candidate: Side, criteria: Criteria, rules: Rules | None) -> Check:
    check = end_to_end("bisect", "bisect", reference, candidate, criteria)
    # A recording keeps what the search found, and not the runs that it made.
    with off_the_record(), closing(Store()) as store:
        if finding := in_padding_alone(check, reference, candidate, criteria):
            return replace(check, findings=(finding,))
        check, result = look_inside(check, reference, candidate, criteria, store, rules)
        if result is None:
            return check
        check = _with_its_cause(FailedCheck(check, reference, candidate, criteria), result)
        return with_unreached(check, reference, candidate, result.comparison)


def _with_its_cause(failed: FailedCheck, result: SearchResult) -> Check:
    """A setting is tried first: if one mends a sure pair, the values need not be asked."""
    repair = result.faults[0][1].explanation if result.faults else None
    check = with_setting(failed, repair, result.comparison.modules)
    placed = first_fault_by_value(replace(failed, check=check), result)
    if placed is None:
        return check
    is_as_it_was = placed.findings[:1] == check.findings[:1]
    check = with_placed(check, placed)
    if is_as_it_was:
        return check
    # Other fields of the config are read there.
    failed = replace(failed, check=check)
    return with_setting(failed, placed.repair or repair, result.comparison.modules)
