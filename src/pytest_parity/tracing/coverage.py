"""How much of the candidate a search judged from inside, and what it missed."""

from __future__ import annotations

from collections import Counter, defaultdict

from ..phrases import listed
from ..results import Coverage
from .partners import MAX_MATRICES, ancestors, is_matrix, size_of
from .search import Outcome, Search

# With less of its parameters judged, a pass says so in its first line.
ENOUGH = 0.9

NEVER_RAN = "never ran"
UNPAIRED = "found no counterpart"
ONE_LAYER = "ran as one opaque layer"


def coverage_of(search: Search, outcome: Outcome) -> Coverage:
    layers = search.theirs.layers
    reasons = _reasons(search, outcome)
    weights = [(layer.path, w) for layer in layers for w in layer.weights if not w.buffer]
    # A tied weight is judged if any layer that holds it is.
    seen = {weight.first_name for path, weight in weights if path not in reasons}
    missed: Counter[str] = Counter()
    for path, weight in weights:
        if not weight.tied_to and weight.name not in seen:
            missed[path] += size_of([weight])
    total = size_of(weight for _, weight in weights if not weight.tied_to)
    calls = sum(outcome.survey.calls.counts.values())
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
    return Coverage(judged, total, outcome.pairer.judged_calls, calls, "; ".join(said))


def _reasons(search: Search, outcome: Outcome) -> dict[str, str]:
    """Why each layer with parameters was not judged, for those that were not."""
    layers, ran = search.setting.cand_layers, outcome.pairer.ran
    judged = outcome.pairer.judged_layers
    blocks = judged.intersection(search.setting.partnering.stacked_blocks)
    reasons: dict[str, str] = {}
    units: dict[str, list[str]] = defaultdict(list)  # by the layer at whose exit they are judged
    for path in (path for path, layer in layers.items() if layer.weights):
        above = [each for each in ancestors(path) if each in layers]
        # A projection inside a fused attention is judged with the layer just above it.
        unit = next((each for each in above[:2] if each in judged and (each or not path)), None)
        if any("opaque" in layers[each].settings for each in above):
            reasons[path] = ONE_LAYER
        elif unit is not None:
            units[unit].append(path)
        elif path not in ran:
            reasons[path] = NEVER_RAN
        elif not blocks.intersection(above):
            reasons[path] = UNPAIRED
    total = size_of(weight for layer in layers.values() for weight in layer.weights)
    inside = any(judged)
    for unit, paths in units.items():
        weights = [weight for path in paths for weight in layers[path].weights]
        block = not unit or sum(map(is_matrix, weights)) > MAX_MATRICES
        if not inside or (block and 2 * size_of(weights) > total):
            reasons.update(dict.fromkeys(paths, ONE_LAYER))
    return reasons
