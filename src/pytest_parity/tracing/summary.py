"""What a search covered, as plain results."""

from __future__ import annotations

from collections import Counter

from ..numerics.spread import Spread
from ..phrases import listed
from ..results import Place
from .faults import blame, reference_place
from .gauge import Gauge, size
from .lossy import UNSEEN, fallback_caveat
from .pairs import Pair
from .partners import size_of
from .search import Outcome, Search
from .trace import END

RANKED = 10


def places_of(outcome: Outcome) -> tuple[Place, ...]:
    verdicts = {
        **dict.fromkeys(outcome.equivalent, "equivalent"),
        **dict.fromkeys(outcome.rounding, "rounding"),
        **dict.fromkeys(outcome.inherited, "inherited"),
        **dict.fromkeys([*outcome.faults, *outcome.native], "fault"),
    }

    def place(pair: Pair, errors: tuple[Spread, ...]) -> Place:
        layer, _, edge, _ = pair.birth.sighting
        noise = max(outcome.gauge.noise(link.value).whole for link in pair.links)
        edge = "out" if edge == END else edge
        verdict = verdicts.get(pair, "ok")
        return Place(reference_place(pair), layer, edge, pair.shape, size(errors), noise, verdict)

    found = [
        (pair, errors)
        for pair, errors in {**outcome.survey.errors, **outcome.equivalent}.items()
        if pair.sighting[2] != END or pair in verdicts
    ]
    found.sort(key=lambda each: each[0].links[0].value.index)
    return tuple(place(*each) for each in found)


def ranking(outcome: Outcome) -> list[str]:
    """The layers that add the most error, with how much."""
    added: dict[str, float] = {}
    for pair, errors in outcome.survey.errors.items():
        place = blame(pair, pair).candidate or "(the model)"
        added[place] = max(added.get(place, 0.0), size(errors))
    ranked = sorted(added.items(), key=lambda each: -each[1])[:RANKED]
    return [f"{place} ({error:.1e})" for place, error in ranked if error]


def notes_on(search: Search, outcome: Outcome) -> tuple[str, ...]:
    errors = outcome.survey.errors
    notes = []
    whole = not outcome.survey.raised  # or much is unpaired only because it never ran
    if whole and not any(pair.sighting[0] for pair in errors):
        notes.append("the models have no submodules in common, so nothing could be placed")
    elif whole and (unmatched := _unmatched(search, outcome)):
        notes.append(f"no counterpart was found for the reference's {listed(unmatched)}")
    if outcome.faults and (reused := _reused(search, outcome)):
        notes.append(
            f"the candidate reuses {listed(reused)} where the reference has layers with weights "
            "of their own; was a list built as [layer] * n?"
        )
    if outcome.equivalent:
        notes.append(f"different, with no effect on what follows: {_named([*outcome.equivalent])}")
    if outcome.rounding:
        notes.append(f"the same logic, with more rounding: {_named(outcome.rounding)}")
    if search.differentiable is False and outcome.faults:
        notes.append("the reference cannot be differentiated, so padded positions were judged too")
    unused = _unexercised(search, outcome)
    if unused:
        notes.append(
            f"other weights in rows that these inputs miss: {_named(unused)}; see parity.weights"
        )
    for side, inventory in (("reference", search.ours), ("candidate", search.theirs)):
        opaque = next((layer for layer in inventory.layers if "opaque" in layer.settings), None)
        if opaque:
            where = opaque.path or "model"
            notes.append(f"cannot see inside the {side}'s {where}: {opaque.settings['opaque']}")
    if search.store.spilt:
        notes.append(f"{search.store.spilt >> 20:,} MB of captures went to disk")
    return tuple(notes)


def caveats_on(search: Search, outcome: Outcome) -> tuple[str, ...]:
    """Where a limit inside was coarser than float32's noise."""
    errors, gauge = outcome.survey.errors, outcome.gauge
    caveats = [f"{UNSEEN.format(dtype)}, as {why}" for why, dtype in search.digits.coarse.items()]
    failed, finest = gauge.tried.difference(gauge.measured), Gauge(gauge.floor)
    unmeasured = [
        pair
        for pair in errors
        if pair.links[0].value.index in failed and finest.suspects(pair, errors[pair])
    ]
    if unmeasured:
        caveats.append(f"the limit is coarse where no noise was measured: {_named(unmeasured)}")
    caveats.append(fallback_caveat(search.reference.side, search.candidate.side))
    return tuple(filter(None, caveats))


def _unexercised(search: Search, outcome: Outcome) -> list[Pair]:
    """Tables that agree in the rows that were looked up, and not in all the others."""
    setting = search.setting
    return [
        pair
        for pair, errors in outcome.survey.errors.items()
        if pair.partner is not None and pair.sighting[2] == "out" and size(errors) == 0
        if (layer := setting.cand_layers[pair.sighting[0]]).kind == "embedding"
        if setting.partnering.weights_differ(layer, pair.partner)
    ]


def _unmatched(search: Search, outcome: Outcome) -> list[str]:
    """The reference's weighted layers whose weights and results are nowhere in the candidate."""
    linked = {link.value for pair in outcome.survey.errors for link in pair.links}
    partners = {pair.partner for pair in outcome.survey.errors}
    partnering, calls = search.setting.partnering, search.setting.trace.calls
    return [
        host
        for host in partnering.held
        if host and partnering.is_spare(host) and all(call.leaf for call in calls[host])
        if host not in partners
        if not any(
            v in linked
            for call in calls[host]
            for v in (*call.entries.values(), *call.exits.values())
        )
    ]


def _reused(search: Search, outcome: Outcome) -> list[str]:
    """The candidate's layers that run as often as their partner and the unpaired ones like it."""
    partnering, calls = search.setting.partnering, search.setting.trace.calls
    sizes = {host: size_of(weights) for host, weights in partnering.held.items()}
    spare = Counter(sizes[host] for host in sizes if partnering.is_spare(host))
    found = []
    for layer, count in outcome.survey.calls.counts.items():
        partners = partnering.by_layer.get(layer)
        if partners and partners.twinned and len(partners.options) == 1:
            host = partners.options[0].hosts[0]
            found += [layer] * (0 < count - len(calls[host]) <= spare[sizes[host]])
    return found


def _named(pairs: list[Pair]) -> str:
    return listed([*dict.fromkeys(pair.birth.sighting[0] or "the output" for pair in pairs)])
