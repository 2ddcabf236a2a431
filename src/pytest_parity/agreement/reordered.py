"""Weights that hold the reference's values in another order, in the same class of layer.

A flipped kernel may only rearrange a layer's result. Then the values never part, or do so far on.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping

from .recipes import Changes, Fill, changes_of
from .units import Holdings, Unit, in_any_layer

# Each takes a run of the candidate.
MAX_GROUPS = 4


def in_the_order_of_the_reference(
    ref: Holdings, cand: Holdings, equals: Mapping[str, Collection[str]]
) -> list[Changes]:
    """Namesakes go together, and apart from the others, which may be reordered on purpose."""
    groups: dict[str, Changes] = defaultdict(dict)
    for fill in _copies(ref, cand, equals):
        if changes := changes_of([fill], ref, cand):
            groups[in_any_layer(fill.target.name)].update(changes)
    return list(groups.values())[:MAX_GROUPS]


def _copies(ref: Holdings, cand: Holdings, equals: Mapping[str, Collection[str]]) -> Iterator[Fill]:
    for name, sources in equals.items():
        if len(sources) != 1 or name not in cand.by_name:
            continue
        target, source = Unit(name), Unit(min(sources))
        if ref.shape(source) == cand.shape(target) and _type(ref, source) == _type(cand, target):
            yield Fill(target, (source,), lambda given, _: given[0])


def _type(side: Holdings, unit: Unit) -> str:
    return side.model.by_path[side.layer_of[unit.name]].type
