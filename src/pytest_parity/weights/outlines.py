"""The likeliest reason why two models' weights do not fit: another depth, width or tying."""

from __future__ import annotations

import re
from collections import Counter, defaultdict

from ..core.modules import Weight, is_matrix, size_of
from ..core.names import numbers
from ..phrases import count
from .live import Live
from .mapping import WeightMap

# Fusing, tying and a head more or less change a model's size by less than this.
SAME_SIZE = 0.05


def mismatch(source: Live, target: Live) -> str | None:
    (ours, depths), (theirs, others) = map(_blocks, (source, target))
    sizes = [
        size_of(w for w in m.weights.values() if not (w.buffer or w.tied_to))
        for m in (source, target)
    ]
    if sizes[0] == sizes[1]:
        return None
    if depths and others and depths[0] != others[0] and abs(ours - theirs) <= SAME_SIZE * ours:
        return f"the source has {count(depths[0], 'block')} against {others[0]} in the target"
    widths = [
        Counter(
            n
            for u in m.units
            if is_matrix(u.main.weight) and u.kind != "other"
            for n in u.main.shape[:2]
            if n > 3
        )
        for m in (source, target)
    ]
    usual = [each.most_common(1)[0][0] for each in widths if each]
    if len(usual) == 2 and (usual[0] not in widths[1] or usual[1] not in widths[0]):
        return f"the source is {usual[0]} wide against {usual[1]} in the target"
    return None


def untying(found: WeightMap) -> str:
    """A clause, if a weight of the source is left over where the target ties two of its size."""
    spare = {weight.size for weight in found.unpaired_sources if not weight.buffer}
    for weight in found.target.weights.values():
        if weight.tied_to and weight.size in spare:
            return f"; the target ties {weight.name} to {weight.tied_to}, so untie them there"
    used = {w for link in found.links.values() for w in link.sources if not numbers(w.name)}
    if any(are_twins(one, other) for one in found.unpaired_sources for other in used):
        return "; if the target uses one layer in two places, untie them there"
    return ""


def are_twins(one: Weight, other: Weight) -> bool:
    return one.shape == other.shape and one.name.split(".")[-2:] == other.name.split(".")[-2:]


def _blocks(model: Live) -> tuple[float, list[int]]:
    """The size of one block of the largest numbered list, and that list's length."""
    lists: dict[str, Counter[str]] = defaultdict(Counter)
    for weight in model.weights.values():
        if not (weight.buffer or weight.tied_to) and (
            found := re.match(r"(.*?)(\d+)\.", weight.name)
        ):
            lists[found[1]][found[2]] += weight.size
    largest = max(lists.values(), key=Counter.total, default=None)
    return (largest.total() / len(largest), [len(largest)]) if largest else (0.0, [])
