"""Pairs the weights of two live models: by the user's rules, by name, and then by structure."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from ...backends.layout import Unit, WeightSlot, loose
from ...backends.protocol import Model
from ...core.names import same_names
from ..checkpoints.derived import term_of
from ..checkpoints.match_tensors import match
from ..checkpoints.samples import nearest
from ..live import Live
from ..rules import Rules
from .links import FilledSlot, links_of
from .pair_units import Group, pair_units, split_off, units_in
from .ruling import apply_rules
from .unit_graph import UnitGraph
from .weight_map import WeightMap

# Two models share a naming if this share of the smaller one's names match. A few matches prove
# nothing: "2.weight" is another layer once a Sequential gains a Dropout.
_SAME_NAMING = 0.9


def pair_weights(reference: Model, candidate: Model, rules: Rules | None = None) -> WeightMap:
    """Pairs two models that should hold the same weights: values settle what structure cannot.

    The reference is the map's source. What has no match is left in `unpaired_sources` and
    `unpaired_targets`.
    """
    source, target = Live(reference, "reference"), Live(candidate, "candidate")
    weight_map = pair_by_structure(source, target, rules, use_values=True)
    weight_map.links.update(links_of(_rest_as_checkpoints(weight_map)))
    return weight_map


def pair_by_structure(
    source: Live, target: Live, rules: Rules | None, *, use_values: bool
) -> WeightMap:
    """With `use_values`, the two should hold the same weights, which tells alike layers apart."""
    ruling = apply_rules(rules, source, target)
    pinned = units_in(ruling.pinned)
    sources = _free_units(source, pinned, ruling.linked_sources | ruling.dropped)
    targets = _free_units(target, pinned, ruling.kept | set(ruling.links))
    namesakes = _namesakes(sources, targets) if source.framework == target.framework else []
    named = units_in(namesakes)
    groups = pair_units(
        (UnitGraph(source.units), UnitGraph(target.units)),
        [unit for unit in sources if unit not in named],
        [unit for unit in targets if unit not in named],
        ruling.pinned + namesakes,
        partial(_by_value, source, target) if use_values else None,
    )
    return WeightMap(source, target, ruling.links_with(groups), groups, ruling)


def _free_units(model: Live, pinned: set[Unit], ruled: set[str]) -> list[Unit]:
    """The units still to pair. Where a rule took a layer's kernel, the rest stand alone."""
    free = []
    for unit in model.units:
        if unit in pinned:
            continue
        if unit.main.weight.name not in ruled:
            free.append(unit)
        elif not unit.part:
            rest = [weight for weight in unit.weights if weight.name not in ruled]
            free += [loose(unit.layer, weight) for weight in rest]
    return free


def _namesakes(sources: list[Unit], targets: list[Unit]) -> list[Group]:
    source_by_name, target_by_name = _by_alias(sources), _by_alias(targets)
    names_repeat = len(source_by_name) < len(sources) or len(target_by_name) < len(targets)
    if names_repeat:
        return []
    names = same_names(_shapes(source_by_name), _shapes(target_by_name))
    if len(names) < _SAME_NAMING * min(len(sources), len(targets)):
        return []
    groups = []
    for source_name, target_name in names.items():
        source, target = source_by_name[source_name], target_by_name[target_name]
        if source.signature == target.signature:
            groups.append(Group([source], [target], "name"))
    return groups


def _by_alias(units: list[Unit]) -> dict[str, Unit]:
    """Automatic names, such as Keras's dense_3, count what else the process built before."""
    return {f"{unit.alias}.{unit.kind}": unit for unit in units}


def _shapes(units: dict[str, Unit]) -> dict[str, tuple[int, ...]]:
    return {name: unit.main.shape for name, unit in units.items()}


def _by_value(source: Live, target: Live, group: Group) -> list[Group] | None:
    of_source = (unit.main.term.values(source.values) for unit in group.sources)
    of_target = (unit.main.term.values(target.values) for unit in group.targets)
    # In an even group every unit must have a match, so the nearest is taken however far it is.
    indices = nearest(of_source, of_target, only_close=not group.is_even)
    pairs = [Group([group.sources[i]], [group.targets[j]], "value") for i, j in indices]
    return split_off(group, pairs)


def _rest_as_checkpoints(weight_map: WeightMap) -> Iterator[FilledSlot]:
    """Pairs what structure left, such as a layer that only its values show to be fused."""
    source, target = weight_map.source, weight_map.target
    matching = match(
        map(source.entry, weight_map.unpaired_sources),
        map(target.entry, weight_map.unpaired_targets),
        unstack=False,
    )
    for pair in matching.pairs:
        if pair.left.shape == pair.right.shape and not pair.computed:
            yield FilledSlot.copy(
                WeightSlot(source.weights[pair.left.name], term_of(pair.left), ", ".join(pair.how)),
                WeightSlot(target.weights[pair.right.name], term_of(pair.right)),
                "name" if pair.by_name else "value",
            )
