"""Finds every faulty place in a port, with no stage list, name map or tolerance."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from ..localize.search import Result
from ..results import Check
from ..sides.recordings.scopes import off_the_record
from ..sides.sameness import sameness
from ..sides.side import Side, leaving_no_trace
from ..weights.rules import Rules, parse_rules
from .compare import Criteria
from .end_to_end import end_to_end, in_one_layout
from .inside import look_inside
from .remedies import in_padding_alone, with_setting
from .sharded import on_every_rank
from .unreached import with_unreached


def bisect(reference: Side, candidate: Side, criteria: Criteria, rules: Rules | None) -> Check:
    parse_rules(rules)  # so that a slip shows before any run

    def compare(seen: Side) -> Check:
        nonlocal reference
        reference, seen = in_one_layout(reference, seen)
        check = end_to_end("bisect", "bisect", reference, seen, criteria)
        with off_the_record():  # a recording keeps what the search found, not the runs that it made
            if finding := in_padding_alone(check, reference, seen, criteria):
                return replace(check, findings=(finding,))
            return look_inside(check, reference, seen, criteria, rules, partial(finish, seen))

    def finish(seen: Side, check: Check, result: Result) -> Check:
        check = with_setting(reference, seen, criteria, check, result)
        return with_unreached(check, reference, seen, result.found)

    with leaving_no_trace(reference, candidate):
        check = on_every_rank(candidate, compare)
    notes = sameness(reference, candidate) or _sharing(reference, candidate)
    return replace(check, notes=check.notes + notes)


def _sharing(reference: Side, candidate: Side) -> tuple[str, ...]:
    """A note, if the two hold the very same weights, as a shallow copy does."""
    ref, cand = (side.models[0].memory() for side in (reference, candidate))
    if ref is not None and cand is not None and np.may_share_memory(ref, cand):
        return ("the two models share weights in memory, so a change to one is a change to both",)
    return ()
