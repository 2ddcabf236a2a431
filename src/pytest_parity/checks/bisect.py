"""Finds every faulty place in a port, with no stage list, name map or tolerance."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ..frameworks.local import LocalModel
from ..frameworks.protocol import Offloaded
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
    notes = sameness(reference, candidate) or _sharing(reference, candidate)
    return replace(check, notes=check.notes + notes)


def _sharing(reference: Side, candidate: Side) -> tuple[str, ...]:
    """A note, if the two hold the very same weights, as a shallow copy does."""
    ours, theirs = reference.models[0], candidate.models[0]
    if not (isinstance(ours, LocalModel) and isinstance(theirs, LocalModel)):
        return ()
    names = [[w.name for layer in m.layers() for w in layer.weights][:1] for m in (ours, theirs)]
    try:
        first = [model.read(name).data for model, own in zip((ours, theirs), names) for name in own]
    except Offloaded:
        return ()
    if len(first) == 2 and np.may_share_memory(first[0], first[1]):
        return ("the two models share weights in memory, so a change to one is a change to both",)
    return ()
