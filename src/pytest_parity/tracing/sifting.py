"""Sorts the suspects that a search leaves into faults, rounding and inherited error."""

from __future__ import annotations

import numpy as np

from .limits import FACTOR, NUDGE_FACTOR
from .native import native_faults
from .pairs import Pair
from .search import Outcome, Search
from .trace import END, Value

# No rounding is this many times the reference's, so there is no need to try float64.
BEYOND_ROUNDING = 4096
# How many of the latest reorderings are undone for a fault: queries and keys go together.
REORDERINGS = 2


def sift(search: Search, outcome: Outcome) -> None:
    _set_aside_unanchored(search, outcome)
    _set_aside_rounding(search, outcome)
    _set_aside_inherited(search, outcome)
    _blame_reordering(search, outcome)
    pairs = [*outcome.survey.errors]
    sound = [pair for pair in pairs if pair not in outcome.faults]
    outcome.native = native_faults(search.candidate, pairs, sound, search.setting.live)


def _set_aside_unanchored(search: Search, outcome: Outcome) -> None:
    """Where the candidate goes step by step, some steps may be unpaired, and noise builds up."""
    counts, calls = outcome.survey.calls.counts, search.setting.trace.calls
    uneven = any(
        counts[pair.sighting[0]] > len(calls[pair.partner])
        for pair in outcome.survey.errors
        if pair.partner is not None
    )
    if uneven and search.ends.agree:
        errors = outcome.survey.errors
        faint = [p for p in outcome.faults if outcome.gauge.ratio(p, errors[p]) <= NUDGE_FACTOR]
        outcome.faults = [p for p in outcome.faults if p.sighting[2] != END and p not in faint]


def _set_aside_rounding(search: Search, outcome: Outcome) -> None:
    """An error that goes when the candidate runs in float64 is no fault of logic."""
    errors, gauge = outcome.survey.errors, outcome.gauge
    ratios = {pair: gauge.ratio(pair, errors[pair]) for pair in outcome.faults}
    faint = [pair for pair in outcome.faults if ratios[pair] < BEYOND_ROUNDING]
    if not faint or search.candidate.wide:
        return
    if search.digits.upcasts:
        precision = search.candidate.side.precision or "float32"
        skipping = search.needless(outcome.survey, faint)
        wide = search.candidate.replay(
            errors, search.setting.live, judged=faint, wide=precision, skipping=skipping
        )
        outcome.rounding = [p for p in faint if p in wide and not gauge.suspects(p, wide[p])]
    elif not search.digits.coarse:
        outcome.rounding = [pair for pair in faint if ratios[pair] <= NUDGE_FACTOR]
    outcome.faults = [pair for pair in outcome.faults if pair not in outcome.rounding]


def _set_aside_inherited(search: Search, outcome: Outcome) -> None:
    """Where tensors cannot be overwritten, a residual carries an error past its anchor."""
    actual, live = outcome.survey.actual, search.setting.live
    carried: dict[tuple[int, ...], Pair] = {}
    gaps: dict[tuple[Value, Value], None] = {}
    for pair in outcome.faults:
        earlier = carried.get(pair.shape)
        # Another reader of the same wrong input, or a residual sum that holds it.
        if pair.gap in gaps or any(_holds(search, outcome, pair, *gap) for gap in [*gaps][-1:]):
            outcome.inherited.append(pair)
        elif earlier and pair in actual:
            before = actual[earlier].get()
            with np.errstate(invalid="ignore"):
                rest = actual[pair].get() - (before - earlier.anchor(before, live))
            errors = pair.errors(rest, live)
            if outcome.gauge.ratio(pair, errors) <= 2 * FACTOR:
                outcome.inherited.append(pair)
        if pair.gap:
            gaps[pair.gap] = None
        if pair in actual and pair.sighting[2] == "in":
            carried[pair.shape] = pair
    outcome.faults = [pair for pair in outcome.faults if pair not in outcome.inherited]


def _holds(search: Search, outcome: Outcome, pair: Pair, given: Value, wanted: Value) -> bool:
    """Whether a tensor's whole error is that of having been given one value for another."""
    link, kept = pair.links[0], outcome.survey.actual.get(pair)
    alike = link.value.shape == given.shape == wanted.shape
    if kept is None or not alike or not link.alignment.covers_candidate:
        return False
    rest = kept.get() - link.alignment.whole(given.kept.get() - wanted.kept.get(), pair.shape)
    return outcome.gauge.ratio(pair, pair.errors(rest, search.setting.live)) <= 2 * FACTOR


def _blame_reordering(search: Search, outcome: Outcome) -> None:
    """A fault that goes when earlier channels are put in the reference's order lies there."""
    errors = outcome.survey.errors
    faulty = set(outcome.faults)
    latest: list[Pair] = []
    before: dict[Pair, list[Pair]] = {}
    sources: dict[Pair, Pair] = {}  # of an order that was only passed on
    for pair in errors:
        if pair in faulty and latest:
            before[pair] = latest
        if pair.plain:
            if latest and _passes_on(search, latest[-1], pair):
                sources[pair] = sources.get(latest[-1], latest[-1])
            latest = [*latest, pair][-REORDERINGS:]
    for undone in range(1, REORDERINGS + 1):
        tried = {p: b[-undone:] for p, b in before.items() if p in faulty and len(b) >= undone}
        if not tried:
            break
        plain = {earlier for each in tried.values() for earlier in each}
        again = search.candidate.replay(errors, search.setting.live, plain=plain, judged=tried)
        for pair in filter(again.__contains__, tried):
            if not outcome.gauge.suspects(pair, again[pair]):
                faulty.remove(pair)
                for earlier in tried[pair]:
                    outcome.shown_at.setdefault(sources.get(earlier, earlier), pair)
    outcome.faults = [pair for pair in errors if pair in faulty or pair in outcome.shown_at]


def _passes_on(search: Search, earlier: Pair, pair: Pair) -> bool:
    """Whether code with no weights kept an order of channels, as an activation does."""
    layer, _, edge, _ = pair.born
    first, second = (each.links[0].alignment for each in (earlier, pair))
    columns = first.ref_columns, first.cand_columns
    kept = any(columns) and columns == (second.ref_columns, second.cand_columns)
    return kept and (edge == "in" or not search.setting.cand_layers[layer].weights)
