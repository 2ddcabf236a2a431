"""What a search covered and what it set aside, as plain results."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Set

from ...core.matches import Match, largest
from ...core.modules import Inventory, size_of
from ...core.names import pattern
from ...core.taps import END, Tap
from ...core.thresholds import FACTOR
from ...core.trace import Activation, Call
from ...limits.ladder import unseen_below
from ...limits.noise_floor import NoiseFloor
from ...localize.blame import blame
from ...localize.comparison import Comparison
from ...localize.search import SearchResult
from ...phrases import listed
from ...results import Place
from ...verdict.gaps import Gap
from ...verdict.kinds import GapKind

RANKED = 10
NO_FAULTY_LAYER = "every paired layer agrees within its rounding noise"
NOTHING_MATCHED = "no tensor inside the two models could be matched, so nothing could be placed"
# The search's kinds that a `Place` knows by another name.
_VERDICTS = {"half-precision": "fault", "tolerated": "ok"}


def places_of(comparison: Comparison) -> tuple[Place, ...]:
    """In the reference's order. An output that agrees is a row of the check, and no place."""
    errors = {**comparison.errors, **comparison.hints.distinct}
    places = []
    for match in sorted(errors, key=lambda match: match.activation.index):
        verdict = _verdict_on(match, comparison)
        if verdict == "unrelated" or (verdict == "ok" and match.tap.edge == END):
            continue
        tap = match.origin.tap
        place = Place(
            reference=match.ref_place,
            candidate=tap.module,
            edge="in" if tap.edge == "in" else "out",
            shape=match.shape,
            error=largest(errors[match]),
            noise=max(comparison.noise.noise(link.activation).whole for link in match.links),
            verdict=verdict,
        )
        places.append(place)
    return tuple(places)


def _verdict_on(match: Match, comparison: Comparison) -> str:
    if match in comparison.hints.distinct:
        return "equivalent"
    kind = comparison.kind(match)
    return _VERDICTS.get(kind, kind)


def ranking(comparison: Comparison) -> list[str]:
    """The modules that add the most error, with how much."""
    added: dict[str, float] = {}
    for match, errors in comparison.errors.items():
        place = match.cand_place or "(the model)"
        added[place] = max(added.get(place, 0.0), largest(errors))
    worst = sorted(added, key=lambda place: -added[place])[:RANKED]
    return [f"{place} ({added[place]:.1e})" for place in worst if added[place]]


def notes_on(result: SearchResult, by_value: Set[str]) -> Iterator[str]:
    """`by_value` are the layers whose results the reference was seen to compute."""
    comparison = result.comparison
    if not by_value:
        yield from _notes_on_the_matching(result)
    # Such a layer is not different. It was paired with something else.
    distinct = [match for match in comparison.hints.distinct if match.tap.module not in by_value]
    # Beside a fault, a pair may also have been set aside because the fault spoils it.
    if distinct and not comparison.faults:
        yield f"different, with no effect on what follows: {_named(distinct)}"
    if result.doubted:
        yield "later places differ too, but may only inherit that; mend it and check again"
    if rounding := comparison.judged("rounding"):
        yield f"the same logic, with more rounding: {_named(rounding)}"
    if comparison.hints.differentiable is False and comparison.faults:
        yield "the reference cannot be differentiated, so padded positions were judged too"
    yield from _note_on_opaque_layers("reference", comparison.modules.ref)
    yield from _note_on_opaque_layers("candidate", comparison.modules.cand)
    if tolerated := _tolerated_places(comparison):
        yield f"over rounding noise, but within the given tolerance: {listed(tolerated)}"
    if result.thinned:
        note, _ = result.thinned
        yield note


def _notes_on_the_matching(result: SearchResult) -> Iterator[str]:
    comparison = result.comparison
    if not comparison.raised:  # or else much is unmatched only because it never ran
        if not any(match.tap.module for match in comparison.errors):
            yield NOTHING_MATCHED
        elif result.patched and (modules := _unmatched_modules(comparison)):
            yield f"no counterpart was found for the reference's {listed(modules)}"
    if not result.patched and (tensors := _unmatched_in_a_dump(comparison)):
        yield f"no counterpart was found for {tensors}"
    if comparison.faults and (reused := _reused(comparison)):
        yield (
            f"the candidate reuses {listed(reused)} where the reference has layers with weights "
            "of their own; was a list built as [layer] * n?"
        )


def _unmatched_modules(comparison: Comparison) -> list[str]:
    """The reference's weighted modules whose weights and results are nowhere in the candidate."""
    modules = comparison.modules
    accounted_for = {"", *modules.dropped, *(match.ref_module for match in comparison.errors)}
    matched = {link.activation for link in comparison.links}
    unmatched = []
    for module in modules.held:
        if module in accounted_for or not modules.is_unmatched(module):
            continue
        # A folded batch norm has no weights in the candidate, and yet its result is there.
        if all(_left_no_trace(call, matched) for call in comparison.trace.calls[module]):
            unmatched.append(module)
    return unmatched


def _left_no_trace(call: Call, matched: set[Activation]) -> bool:
    return call.leaf and matched.isdisjoint([*call.entries.values(), *call.exits.values()])


def _unmatched_in_a_dump(comparison: Comparison) -> str | None:
    """In words: the unmatched tensors of a side with no weights. Behind a fault, any may be."""
    if comparison.faults:
        return None
    matches = [match for match in comparison.errors if comparison.kind(match) != "unrelated"]
    cand_taps = [match.tap for match in matches]
    if names := _unmatched_names(comparison.modules.cand, cand_taps):
        return f"the candidate's {listed(names)}"
    ref_taps = [match.activation.tap for match in matches]
    if names := _unmatched_names(comparison.modules.ref, ref_taps):
        return f"the reference's {listed(names)}"
    return None


def _unmatched_names(dump: Inventory, matched: list[Tap]) -> list[str]:
    if dump.weights:
        return []
    placed = {tap.module for tap in matched}
    return [path for path in dump.by_path if path and path not in placed]


def _reused(comparison: Comparison) -> list[str]:
    """The candidate's layers that seem to stand for several of the reference's.

    Such a layer runs more often than its counterpart, and for each extra call the reference has an
    unmatched layer of the same size.
    """
    modules = comparison.modules
    sizes = {module: size_of(weights) for module, weights in modules.held.items()}
    unmatched_by_size = Counter(sizes[module] for module in sizes if modules.is_unmatched(module))
    reused = []
    for layer, calls in comparison.calls.items():
        module = modules.holder(layer)
        if not module:
            continue
        extra_calls = calls - len(comparison.trace.calls[module])
        if 0 < extra_calls <= unmatched_by_size[sizes[module]]:
            reused.append(layer)
    return reused


def _note_on_opaque_layers(label: str, model: Inventory) -> Iterator[str]:
    """On the first alone."""
    for layer in model.layers:
        if "opaque" in layer.settings:
            where, why = layer.path or "model", layer.settings["opaque"]
            yield f"cannot see inside the {label}'s {where}: {why}"
            return


def _tolerated_places(comparison: Comparison) -> list[str]:
    blamed = {fault.match.cand_place for fault in blame(comparison)}
    tolerated = dict.fromkeys(match.cand_place for match in comparison.judged("tolerated"))
    return [place or "the model's own code" for place in tolerated if place not in blamed]


def coarse_limits(result: SearchResult) -> Iterator[Gap]:
    """Where a limit inside was coarser than float32's noise."""
    comparison = result.comparison
    for why, dtype in result.digits.coarse.items():
        yield unseen_below(dtype, f", as {why}")
    # The noise of a side that cannot be rerun is not known, so its limit is wider than the usual.
    over_noise = any(comparison.ratio(match) > FACTOR for match in comparison.judged("ok"))
    if over_noise and not result.patched and not result.digits.coarse:
        yield Gap(GapKind.NOT_RERUN)
    if odd := _odd_ones_out(comparison):
        yield Gap(GapKind.UNLIKE_INSIDE, facts=(_named(odd),))
    if unmeasured := _unmeasured(comparison):
        yield Gap(GapKind.UNMEASURED_INSIDE, facts=(_named(unmeasured),))


def _odd_ones_out(comparison: Comparison) -> list[Match]:
    """Unrelated tensors that are not finite, or whose namesakes in other layers agree."""
    agreeing_names = {pattern(match.tap.module) for match in comparison.judged("ok")}
    names_tell_apart = len(agreeing_names) > 2  # not so in a dump whose tensors are only numbered
    odd = []
    for match in comparison.judged("unrelated"):
        namesakes_agree = names_tell_apart and pattern(match.tap.module) in agreeing_names
        if namesakes_agree or not math.isfinite(largest(comparison.errors[match])):
            odd.append(match)
    return odd


def _unmeasured(comparison: Comparison) -> list[Match]:
    """Those whose noise could not be measured, and would have been needed to pass them."""
    noise = comparison.noise
    failed = noise.tried.difference(noise.measured)
    finest = NoiseFloor(noise.floor)
    inherited = comparison.judged("inherited")
    return [
        match
        for match, errors in comparison.errors.items()
        if match.activation.index in failed
        and finest.suspects(match, errors)
        and match not in inherited
    ]


def _named(matches: Iterable[Match]) -> str:
    names = dict.fromkeys(match.origin.tap.module or "the output" for match in matches)
    return listed(list(names))
