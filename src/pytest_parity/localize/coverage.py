"""How much of the candidate a search judged from inside, and what it missed."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Set

from ..core.modules import Inventory, Weight, ancestors, is_matrix, size_of
from ..core.thresholds import ENOUGH_JUDGED
from ..phrases import listed
from ..results import Coverage
from ..weights.layers.module_map import MAX_MATRICES
from .comparison import Comparison

NEVER_RAN = "never ran"
UNMATCHED = "found no counterpart"
MUTED = "did not reach the outputs with these inputs and weights"
ONE_LAYER = "ran as one opaque layer"

# By path, for each layer with weights that was not judged: one of the reasons above.
Reasons = dict[str, str]


def coverage_of(comparison: Comparison, by_value: Set[str] = frozenset()) -> Coverage:
    """`by_value` are the layers whose results the reference was seen to compute, with no pair."""
    model = comparison.modules.cand
    reasons = _reasons(comparison)
    # Other code may apply a layer's weights, and then that layer seems never to have run.
    vouched_for = {path for path in by_value if reasons.get(path, MUTED) != MUTED}
    reasons = {path: why for path, why in reasons.items() if path not in vouched_for}
    further_calls = sum(comparison.calls[path] for path in vouched_for - comparison.seen.judged)
    missed = _missed_parameters(model, reasons)
    total = size_of(weight for _, weight in _parameters(model) if not weight.tied_to)
    ref_called = frozenset(path for path, calls in comparison.trace.calls.items() if calls)
    return Coverage(
        total - missed.total(),
        total,
        comparison.seen.judged_calls + further_calls,
        comparison.calls.total(),
        _in_words(missed, model, reasons),
        _never_ran=frozenset(path for path, why in reasons.items() if why == NEVER_RAN),
        _muted=frozenset(path for path, why in reasons.items() if why == MUTED),
        _by_value=bool(vouched_for),
        _called=(ref_called, frozenset(comparison.seen.ran)),
    )


def lacks_pairs(comparison: Comparison) -> bool:
    """Whether much of the candidate ran, and found nothing to be judged against."""
    model = comparison.modules.cand
    reasons = {p: why for p, why in _reasons(comparison).items() if why in (UNMATCHED, ONE_LAYER)}
    total = size_of(weight for _, weight in _parameters(model) if not weight.tied_to)
    return _missed_parameters(model, reasons).total() > (1 - ENOUGH_JUDGED) * total


def _parameters(model: Inventory) -> Iterator[tuple[str, Weight]]:
    """Each with the path of its layer."""
    for layer in model.layers:
        for weight in layer.weights:
            if not weight.buffer:
                yield layer.path, weight


def _missed_parameters(model: Inventory, reasons: Reasons) -> Counter[str]:
    """How many of each layer's were not judged."""
    # A tied weight, such as a table that is also the head, is judged if any layer that holds it is.
    judged = {weight.first_name for path, weight in _parameters(model) if path not in reasons}
    missed: Counter[str] = Counter()
    for path, weight in _parameters(model):
        if not weight.tied_to and weight.name not in judged:
            missed[path] += weight.size
    return missed


def _in_words(missed: Counter[str], model: Inventory, reasons: Reasons) -> str:
    """The largest first. A block that was missed whole, for one reason, is named as one."""
    reasons_within: dict[str, set[str | None]] = defaultdict(set)
    for path, _ in _parameters(model):
        for block in ancestors(path):
            reasons_within[block].add(reasons.get(path))

    blocks_by_reason: dict[str, Counter[str]] = defaultdict(Counter)
    for path, size in missed.items():
        uniform = [block for block in ancestors(path) if len(reasons_within[block]) == 1]
        outermost = uniform[-1] if uniform else path
        blocks_by_reason[reasons[path]][outermost or "the model"] += size

    phrases = []
    for reason, blocks in sorted(blocks_by_reason.items(), key=lambda item: -item[1].total()):
        names = [name for name, _ in blocks.most_common()]
        phrases.append(f"{listed(names, 2)} {reason}")
    return "; ".join(phrases)


def _reasons(comparison: Comparison) -> Reasons:
    layers = comparison.modules.cand.by_path
    muted = _muted(comparison)
    judged = set(comparison.seen.judged) - muted
    judged_in_a_block = _judged_in_a_block(comparison, judged)
    reasons: Reasons = {}
    units: dict[str, list[str]] = defaultdict(list)  # by the layer at whose result they are judged
    for path, layer in layers.items():
        if not layer.weights:
            continue
        holders = [holder for holder in ancestors(path) if holder in layers]
        unit = _unit_of(holders, judged)
        if any("opaque" in layers[holder].settings for holder in holders):
            reasons[path] = ONE_LAYER
        elif path in muted:
            reasons[path] = MUTED
        elif unit is not None:
            units[unit].append(path)
        elif path not in comparison.seen.ran:
            reasons[path] = NEVER_RAN
        elif path not in judged_in_a_block:
            reasons[path] = UNMATCHED
    for path in _seen_from_outside(units, judged, comparison.modules.cand):
        reasons[path] = ONE_LAYER
    return reasons


def _unit_of(holders: list[str], judged: set[str]) -> str | None:
    """The layer whose result vouches for the first of these. The others are its ancestors."""
    if holders[0] in judged:
        return holders[0]
    # A projection inside a fused attention is judged with the layer just above it.
    parent = holders[1] if len(holders) > 1 else ""
    return parent if parent and parent in judged else None


def _judged_in_a_block(comparison: Comparison, judged: set[str]) -> set[str]:
    """The layers that need no counterpart of their own, as the reference has no call for them."""
    modules = comparison.modules
    # Where one side stacks its experts, the whole mixture's result is all that the two share.
    mixtures = modules.stacked_blocks.keys() & judged
    # What the reference does in one call, as in a fused attention, is judged by that call's result.
    fused = set()
    for link in comparison.links:
        module, _, edge, _ = link.activation.tap
        if (
            module
            and edge == "out"
            and module in modules.held
            and not _is_block(modules.held[module])
        ):
            fused.add(module)
    return {
        path
        for path in modules.cand.by_path
        if mixtures.intersection(ancestors(path)) or fused.intersection(modules.holding(path))
    }


def _seen_from_outside(
    units: dict[str, list[str]], judged: set[str], model: Inventory
) -> Iterator[str]:
    """The layers of a unit that is most of the model, whose result says no more than the output."""
    total = size_of(weight for layer in model.layers for weight in layer.weights)
    only_the_model_is_judged = judged <= {""}
    for unit, paths in units.items():
        weights = [weight for path in paths for weight in model.by_path[path].weights]
        is_block = unit == "" or _is_block(weights)
        if only_the_model_is_judged or (is_block and 2 * size_of(weights) > total):
            yield from paths


def _is_block(weights: Iterable[Weight]) -> bool:
    """Whether these are too many for one operation."""
    return sum(map(is_matrix, weights)) > MAX_MATRICES


def _muted(comparison: Comparison) -> set[str]:
    """The modules whose every result is masked whole, as behind a gate that is zero."""
    matched, heard = set(), set()
    for match in (*comparison.errors, *comparison.hints.distinct):
        if match.tap.edge != "out":
            continue
        matched.add(match.tap.module)
        masks = (link.mask(comparison.masks) for link in match.links)
        if any(mask is None or mask.any() for mask in masks):
            heard.add(match.tap.module)
    return matched - heard
