"""Finds every faulty place in a port, with no stage list, name map or tolerance."""

from __future__ import annotations

from dataclasses import replace

from ..models.recordings.scopes import off_the_record
from ..models.sides import Side, leaving_no_trace, sameness
from ..results import Check
from .placing import look_inside
from .sharded import on_every_rank
from .stage import end_to_end
from .values import Criteria


def bisect(reference: Side, candidate: Side, criteria: Criteria) -> Check:
    def compare(seen: Side) -> Check:
        check = end_to_end("bisect", "bisect", reference, seen, criteria)
        with off_the_record():  # a recording keeps what the search found, not the runs that it made
            return look_inside(check, reference, seen, criteria)

    with leaving_no_trace(reference, candidate):
        check = on_every_rank(candidate, compare)
    return replace(check, notes=check.notes + sameness(reference, candidate))
