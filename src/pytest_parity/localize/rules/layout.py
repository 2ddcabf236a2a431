"""Moves the blame for right values in a wrong order back to where that order began."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

from ...core.alignment import alignments
from ...core.matches import Link, Match
from ...core.tensors import Array, Tensor
from ..comparison import Comparison, Rematch, Ruling, Verdict
from ..trials import Patch, Trials

# How many of the latest reorderings are undone for a fault: queries and keys go together.
REORDERINGS = 2


def transposed_axes(found: Comparison, trials: Trials) -> Iterator[Ruling]:
    """Tells axes of equal length that were exchanged by mistake from a layout of the port's own.

    The matcher follows such an exchange, and expects it of the tensors after. If it is a mistake,
    such as a square image on its side, the next module is blamed although it is sound.
    """
    transposed = {
        match: earlier
        for earlier, match in pairwise(found.errors)
        if found.kind(match) == "fault" and earlier.plain
        if _is_transposed(earlier) and _is_transposed(match)
    }
    mistaken = []

    def seen(match: Match, cand: Array) -> None:
        ref = match.activation
        straight = replace(match, links=(Link(ref, alignments(ref.shape, match.shape)[0]),))
        if not found.noise.suspects(straight, straight.errors(cand, found.masks)):
            mistaken.append(transposed[match])

    if transposed:
        spec = trials.spec("with a transpose undone")
        trials.replay(
            found, spec, transposed, patch=_plain(found, {*transposed.values()}), seen=seen
        )
    if mistaken:
        yield Rematch("the next module agrees if these are not transposed", straight=mistaken)


def _plain(found: Comparison, matches: set[Match]) -> Patch:
    """These get the reference's order of axes and channels."""
    return lambda m, cand: Tensor.of(m.patch(cand, found.masks, m.plain)) if m in matches else None


def _is_transposed(match: Match) -> bool:
    link = match.links[0]
    order = link.alignment.order
    return link.activation.shape == match.shape and order != tuple(sorted(order))


def channel_order(found: Comparison, trials: Trials) -> Iterator[Ruling]:
    """A fault that goes when earlier channels are put in the reference's order lies there."""
    faulty = set(found.faults)
    latest: list[Match] = []
    before: dict[Match, list[Match]] = {}
    sources: dict[Match, Match] = {}  # of an order that was only passed on
    shown_at: dict[Match, Match] = {}
    for match in found.errors:
        if match in faulty and latest:
            before[match] = latest
        if match.plain:
            if latest and _passes_on(found, latest[-1], match):
                sources[match] = sources.get(latest[-1], latest[-1])
            latest = [*latest, match][-REORDERINGS:]
    for undone in range(1, REORDERINGS + 1):
        tried = {m: b[-undone:] for m, b in before.items() if m in faulty and len(b) >= undone}
        if not tried:
            break
        plain = {earlier for each in tried.values() for earlier in each}
        spec = trials.spec("with channels in the reference's order")
        for match, errors in trials.replay(found, spec, tried, patch=_plain(found, plain)).items():
            if not found.noise.suspects(match, errors):
                faulty.remove(match)
                yield Verdict(match, "ok", "it agrees once earlier channels are put in order")
                for earlier in tried[match]:
                    shown_at.setdefault(sources.get(earlier, earlier), match)
    for match, later in shown_at.items():
        yield Verdict(match, "fault", "its order of channels breaks what follows", shown_at=later)


def _passes_on(found: Comparison, earlier: Match, match: Match) -> bool:
    """Whether code with no weights kept an order of channels, as an activation does."""
    module, _, edge, _ = match.first_seen
    first, second = (each.links[0].alignment for each in (earlier, match))
    columns = first.ref_columns, first.cand_columns
    kept = any(columns) and columns == (second.ref_columns, second.cand_columns)
    return kept and (edge == "in" or not found.modules.cand.by_path[module].weights)
