"""Sets aside the places whose error came from an earlier one."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ...core.matches import Match
from ...core.tensors import Array
from ...core.thresholds import FACTOR
from ...core.trace import Activation
from ..comparison import Comparison, Ruling, Verdict
from ..trials import Trials


def past_a_patch(found: Comparison, trials: Trials) -> Iterator[Ruling]:
    """Where tensors cannot be overwritten, a residual carries an error past its patch."""
    carried: dict[tuple[int, ...], Match] = {}
    wrong: dict[tuple[Activation, Activation], None] = {}
    for match in found.faults:
        earlier, kept = carried.get(match.shape), found.actual.get(match)
        if match.wrong_input in wrong:
            yield Verdict(match, "inherited", "it reads the same wrong input as an earlier place")
        elif any(_holds(found, match, *inputs) for inputs in [*wrong][-1:]):
            yield Verdict(match, "inherited", "it is a sum that holds an earlier wrong input")
        elif earlier and kept:
            before = found.actual[earlier].get()
            if _is_all(found, match, before, earlier.patch(before, found.masks)):
                yield Verdict(match, "inherited", "its error is that of an earlier input")
        if match.wrong_input:
            wrong[match.wrong_input] = None
        if kept and match.tap.edge == "in":
            carried[match.shape] = match


def _holds(found: Comparison, match: Match, given: Activation, wanted: Activation) -> bool:
    """Whether a tensor's whole error is that of having been given one activation for another."""
    link = match.links[0]
    alike = link.activation.shape == given.shape == wanted.shape
    if match not in found.actual or not alike or not link.alignment.covers_candidate:
        return False
    both = (link.alignment.whole(each.kept.get(), match.shape) for each in (given, wanted))
    return _is_all(found, match, *both)


def _is_all(found: Comparison, match: Match, wrong: Array, right: Array) -> bool:
    with np.errstate(invalid="ignore"):
        rest = found.actual[match].get() - (wrong - right)
    return found.noise.ratio(match, match.errors(rest, found.masks)) <= 2 * FACTOR
