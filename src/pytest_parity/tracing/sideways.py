"""Tells axes of equal length that were exchanged by mistake from a layout of the port's own.

Pairing follows such an exchange, and expects it of the tensors after. If it is a mistake, such as
a square image on its side, the next layer is blamed although it is sound.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import pairwise

from ..numerics.tensors import Array
from .alignment import alignments
from .pairs import Link, Pair
from .search import Outcome, Search


def mistaken_turns(search: Search, outcome: Outcome) -> list[Pair]:
    """The turned tensors after which a faulty layer agrees, if neither is taken to be turned."""
    errors, live = outcome.survey.errors, search.setting.live
    faulty = set(outcome.faults)
    turned = {
        pair: earlier
        for earlier, pair in pairwise(errors)
        if pair in faulty and earlier.plain and _is_turned(earlier) and _is_turned(pair)
    }
    found = []

    def seen(pair: Pair, cand: Array) -> None:
        value = pair.links[0].value
        straight = replace(pair, links=(Link(value, alignments(value.shape, pair.shape)[0]),))
        if not outcome.gauge.suspects(straight, straight.errors(cand, live)):
            found.append(turned[pair])

    if turned:
        search.candidate.replay(errors, live, plain=set(turned.values()), judged=turned, seen=seen)
    return found


def _is_turned(pair: Pair) -> bool:
    link = pair.links[0]
    order = link.alignment.order
    return link.value.shape == pair.shape and order != tuple(sorted(order))
