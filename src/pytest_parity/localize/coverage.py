"""How much of the candidate a search judged from inside, and what it missed."""

from __future__ import annotations

from collections import Counter, defaultdict

from ..core.modules import ancestors, is_matrix, size_of
from ..phrases import listed
from ..results import Coverage
from ..weights.module_map import MAX_MATRICES
from .comparison import Comparison

NEVER_RAN = "never ran"
UNMATCHED = "found no counterpart"
MUTED = "did not reach the outputs with these inputs and weights"
ONE_LAYER = "ran as one opaque layer"


def coverage_of(found: Comparison) -> Coverage:
    layers = found.modules.cand.layers
    reasons = _reasons(found)
    weights = [(layer.path, w) for layer in layers for w in layer.weights if not w.buffer]
    # A tied weight is judged if any layer that holds it is.
    seen = {weight.first_name for path, weight in weights if path not in reasons}
    missed: Counter[str] = Counter()
    for path, weight in weights:
        if not weight.tied_to and weight.name not in seen:
            missed[path] += weight.size
    total = size_of(weight for _, weight in weights if not weight.tied_to)
    calls = sum(found.calls.values())
    mixed: dict[str, set[str | None]] = defaultdict(set)
    for path in {path for path, _ in weights}:
        for above in ancestors(path):
            mixed[above].add(reasons.get(path))
    parts: dict[str, Counter[str]] = defaultdict(Counter)
    for path, size in missed.items():
        whole = [above for above in ancestors(path) if len(mixed[above]) == 1]
        parts[reasons[path]][(whole[-1] if whole else path) or "the model"] += size
    ranked = sorted(parts.items(), key=lambda each: -each[1].total())
    said = (f"{listed([name for name, _ in own.most_common()], 2)} {why}" for why, own in ranked)
    judged = total - missed.total()
    called_in_reference = frozenset(path for path, made in found.trace.calls.items() if made)
    return Coverage(
        judged,
        total,
        found.seen.judged_calls,
        calls,
        "; ".join(said),
        _never_ran=frozenset(path for path, why in reasons.items() if why == NEVER_RAN),
        _muted=frozenset(path for path, why in reasons.items() if why == MUTED),
        _called=(called_in_reference, frozenset(found.seen.ran)),
    )


def _reasons(found: Comparison) -> dict[str, str]:
    """Why each layer with parameters was not judged, for those that were not."""
    layers, ran = found.modules.cand.by_path, found.seen.ran
    muted = _muted(found)
    judged = set(found.seen.judged) - muted
    blocks = found.modules.stacked_blocks.keys() & judged
    # What the reference does in one call, as in a fused attention, is judged by that call's result.
    results = (link.activation.tap for match in found.errors for link in match.links)
    held = found.modules.held
    fused = {t.module for t in results if t.module and t.edge == "out" and t.module in held}
    fused = {each for each in fused if sum(map(is_matrix, held[each])) <= MAX_MATRICES}
    reasons: dict[str, str] = {}
    units: dict[str, list[str]] = defaultdict(list)  # by the layer at whose exit they are judged
    for path in (path for path, layer in layers.items() if layer.weights):
        above = [each for each in ancestors(path) if each in layers]
        # A projection inside a fused attention is judged with the layer just above it.
        unit = next((each for each in above[:2] if each in judged and (each or not path)), None)
        if any("opaque" in layers[each].settings for each in above):
            reasons[path] = ONE_LAYER
        elif path in muted:
            reasons[path] = MUTED
        elif unit is not None:
            units[unit].append(path)
        elif path not in ran:
            reasons[path] = NEVER_RAN
        elif not (blocks.intersection(above) or fused.intersection(found.modules.holding(path))):
            reasons[path] = UNMATCHED
    total = size_of(weight for layer in layers.values() for weight in layer.weights)
    inside = any(judged)
    for unit, paths in units.items():
        weights = [weight for path in paths for weight in layers[path].weights]
        block = not unit or sum(map(is_matrix, weights)) > MAX_MATRICES
        if not inside or (block and 2 * size_of(weights) > total):
            reasons.update(dict.fromkeys(paths, ONE_LAYER))
    return reasons


def _muted(found: Comparison) -> set[str]:
    """The modules whose every result is masked whole, as behind a gate that is zero."""
    counts: dict[str, bool] = defaultdict(bool)
    for match in (
        match for match in (*found.errors, *found.hints.distinct) if match.tap.edge == "out"
    ):
        masks = (link.mask(found.masks) for link in match.links)
        counts[match.tap.module] |= any(mask is None or mask.any() for mask in masks)
    return {module for module, counted in counts.items() if not counted}
