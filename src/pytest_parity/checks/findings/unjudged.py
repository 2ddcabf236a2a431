"""What a search covered and what it set aside, as plain results."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator

from ...core.matches import Match, largest
from ...core.modules import size_of
from ...core.names import pattern
from ...core.taps import END
from ...core.thresholds import FACTOR
from ...limits.half_precision import unseen_below
from ...limits.noise_floor import NoiseFloor
from ...localize.blame import blame
from ...localize.comparison import Comparison
from ...localize.search import Result
from ...phrases import listed
from ...results import Place
from ...verdict.gaps import Gap, GapKind

RANKED = 10
_VERDICTS = {"half-precision": "fault", "tolerated": "ok"}


def places_of(found: Comparison) -> tuple[Place, ...]:
    verdicts = {match: _VERDICTS.get(v.kind, v.kind) for match, v in found.verdicts.items()}
    verdicts |= dict.fromkeys(found.hints.distinct, "equivalent")
    errors = {**found.errors, **found.hints.distinct}
    places = []
    for match in sorted(errors, key=lambda match: match.activation.index):
        (module, _, edge, _), verdict = match.origin.tap, verdicts.get(match, "ok")
        if verdict != "unrelated" and (match.tap.edge != END or verdict != "ok"):
            noise = max(found.noise.noise(link.activation).whole for link in match.links)
            figures = match.shape, largest(errors[match]), noise, verdict
            places.append(Place(match.ref_place, module, "in" if edge == "in" else "out", *figures))
    return tuple(places)


def ranking(found: Comparison) -> list[str]:
    """The modules that add the most error, with how much."""
    added: dict[str, float] = {}
    for match, errors in found.errors.items():
        place = match.cand_place or "(the model)"
        added[place] = max(added.get(place, 0.0), largest(errors))
    ranked = sorted(added.items(), key=lambda each: -each[1])[:RANKED]
    return [f"{place} ({error:.1e})" for place, error in ranked if error]


def notes_on(result: Result) -> Iterator[str]:
    found = result.found
    if found.raised:
        pass  # much is unmatched only because it never ran
    elif not any(match.tap.module for match in found.errors):
        yield "no tensor inside the two models could be matched, so nothing could be placed"
    elif result.patched and (unmatched := _unmatched(found)):
        yield f"no counterpart was found for the reference's {listed(unmatched)}"
    if not result.patched and (others := _without_counterpart(found)):
        yield f"no counterpart was found for {others}"
    if found.faults and (reused := _reused(found)):
        yield (
            f"the candidate reuses {listed(reused)} where the reference has layers with weights "
            "of their own; was a list built as [layer] * n?"
        )
    if found.hints.distinct:
        yield f"different, with no effect on what follows: {_named(found.hints.distinct)}"
    if rounding := found.judged("rounding"):
        yield f"the same logic, with more rounding: {_named(rounding)}"
    if found.hints.differentiable is False and found.faults:
        yield "the reference cannot be differentiated, so padded positions were judged too"
    for side, inventory in (("reference", found.modules.ref), ("candidate", found.modules.cand)):
        if opaque := next((each for each in inventory.layers if "opaque" in each.settings), None):
            where = opaque.path or "model"
            yield f"cannot see inside the {side}'s {where}: {opaque.settings['opaque']}"
    blamed = {each.match.cand_place for each in blame(found)}
    spared = (m.cand_place for m in found.judged("tolerated") if m.cand_place not in blamed)
    if names := [place or "the model's own code" for place in dict.fromkeys(spared)]:
        yield f"over rounding noise, but within the given tolerance: {listed(names)}"
    if result.thinned:
        yield result.thinned[0]


def coarse_limits(result: Result) -> Iterator[Gap]:
    """Where a limit inside was coarser than float32's noise."""
    found = result.found
    for why, dtype in result.digits.coarse.items():
        yield unseen_below(dtype, f", as {why}")
    failed, finest = (
        found.noise.tried.difference(found.noise.measured),
        NoiseFloor(found.noise.floor),
    )
    unmeasured = [
        match
        for match, errors in found.errors.items()
        if match.activation.index in failed and finest.suspects(match, errors)
    ]
    over_noise = any(found.ratio(match) > FACTOR for match in found.judged("ok"))
    if over_noise and not result.patched and not result.digits.coarse:
        yield Gap(GapKind.NOT_RERUN)
    if odd := _odd_ones_out(found):
        yield Gap(GapKind.UNLIKE_INSIDE, facts=(_named(odd),))
    if unmeasured:
        yield Gap(GapKind.UNMEASURED_INSIDE, facts=(_named(unmeasured),))


def _odd_ones_out(found: Comparison) -> list[Match]:
    """Unrelated tensors that are not finite, or whose namesakes in other layers agree."""
    usual = {pattern(match.tap.module) for match in found.judged("ok")}
    return [
        match
        for match in found.judged("unrelated")
        if not math.isfinite(largest(found.errors[match]))
        or (pattern(match.tap.module) in usual and len(usual) > 2)  # not all named alike
    ]


def _unmatched(found: Comparison) -> list[str]:
    """The reference's weighted modules whose weights and results are nowhere in the candidate."""
    linked = {link.activation for match in found.errors for link in match.links}
    matched, calls = {match.ref_module for match in found.errors}, found.trace.calls
    matched |= found.modules.dropped
    return [
        module
        for module in found.modules.held
        if module and found.modules.is_unmatched(module) and module not in matched
        if all(
            c.leaf and linked.isdisjoint([*c.entries.values(), *c.exits.values()])
            for c in calls[module]
        )
    ]


def _without_counterpart(found: Comparison) -> str:
    """The unmatched tensors of a side with no weights, such as a dump."""
    matches = [match for match in found.errors if found.kind(match) != "unrelated"]
    for side, own in (("candidate", found.modules.cand), ("reference", found.modules.ref)):
        taps = (m.tap if side == "candidate" else m.activation.tap for m in matches)
        placed, paths = {"", *(tap.module for tap in taps)}, [*own.by_path]
        if not own.weights and not found.faults and (rest := [p for p in paths if p not in placed]):
            return f"the {side}'s {listed(rest)}"
    return ""


def _reused(found: Comparison) -> list[str]:
    """The candidate's modules that run as often as their match and the unmatched ones like it."""
    modules, calls = found.modules, found.trace.calls
    sizes = {module: size_of(weights) for module, weights in modules.held.items()}
    unmatched = Counter(sizes[module] for module in sizes if modules.is_unmatched(module))
    return [
        layer
        for layer, count in found.calls.items()
        if (module := modules.holder(layer))
        if 0 < count - len(calls[module]) <= unmatched[sizes[module]]
    ]


def _named(matches: Iterable[Match]) -> str:
    return listed([*dict.fromkeys(match.origin.tap.module or "the output" for match in matches)])
