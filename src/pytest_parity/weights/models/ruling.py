"""What the user's rules settle between two live models, before anything is worked out."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from ...backends.layout import Unit, WeightSlot, as_stored
from ...core.modules import Weight
from ...core.names import named_by
from ...errors import UsageError, suggest
from ..live import Live
from ..rules import Rules, expanded, spelling_of
from .links import FilledSlot, WeightLink, by_function, filled_slots, links_of
from .pair_units import Group, units_in


@dataclass
class Ruling:
    links: dict[str, WeightLink] = field(default_factory=dict)
    pinned: list[Group] = field(default_factory=list)
    """Pairs of units."""
    kept: set[str] = field(default_factory=set)
    """Weights of the target to leave as they are."""
    dropped: set[str] = field(default_factory=set)
    """Weights of the source that nothing needs."""

    @property
    def linked_sources(self) -> set[str]:
        return {weight.name for link in self.links.values() for weight in link.sources}

    def links_with(self, groups: Iterable[Group]) -> dict[str, WeightLink]:
        """The links that the pairs among these groups give, where no rule says otherwise."""
        filled: list[FilledSlot] = []
        for group in groups:
            if group.is_pair:
                filled += filled_slots(group.sources[0], group.targets[0], group.evidence)
        wanted = (slot for slot in filled if slot.target.weight.name not in self.kept)
        return links_of(wanted) | self.links


def apply_rules(rules: Rules | None, source: Live, target: Live) -> Ruling:
    ruling = Ruling()
    for rule in expanded(rules, target.weights):
        if rule.target is None:
            for glob in rule.sources:
                ruling.dropped.update(_weights_matching(source, glob))
            continue
        if rule.keeps_target:
            ruling.kept.update(_weights_matching(target, rule.target))
            continue
        layer = None if rule.function else _unit_named(target, rule.target)
        if layer:
            ruling.pinned.append(_pair_of_layers(source, rule.sources[0], layer))
            continue
        sources = tuple(_weight_named(source, name) for name in rule.sources)
        weight = _weight_named(target, rule.target)
        ends = _Ends(sources, _owner(source, sources), weight, _owner(target, [weight]))
        ruling.links[weight.name] = ends.link(rule.function)
        pair = ends.as_layers()  # so that the bias follows its kernel
        if pair and units_in(ruling.pinned).isdisjoint(units_in([pair])):
            ruling.pinned.append(pair)
    return ruling


def describe(unit: Unit) -> str:
    kind = unit.layer.type if unit.kind == "other" else unit.kind
    return f"{kind}, {unit.main.weight.shape}"


def _weights_matching(model: Live, glob: str) -> list[str]:
    names = [name for name in model.weights if named_by(name, [glob])]
    return names or [_weight_named(model, glob).name]


def _weight_named(model: Live, name: str) -> Weight:
    return model.weights[spelling_of(name, model.weights, f"the {model.label} has no weight")]


def _unit_named(model: Live, name: str) -> Unit | None:
    """The unit of that name, or the only one beneath it, as a cell is beneath Keras's LSTM."""
    if name in model.weights:
        return None
    units = [unit for unit in model.units if unit.name == name]
    if not units:
        units = [unit for unit in model.units if unit.name.startswith(f"{name}.")]
    return units[0] if len(units) == 1 else None


def _pair_of_layers(model: Live, name: str, target: Unit) -> Group:
    source = _unit_named(model, name)
    if source is None:
        known = (unit.name for unit in model.units)
        raise UsageError(f"rules: the {model.label} has no layer {name!r}; {suggest(name, known)}")
    if source.signature != target.signature:
        raise UsageError(
            f"rules: {target.name!r} ({describe(target)}) cannot take the weights of {name!r} "
            f"({describe(source)}); give each weight a rule with a function"
        )
    return Group([source], [target], "rule")


def _owner(model: Live, weights: Iterable[Weight]) -> Unit | None:
    """The unit that has all these weights, if no other has a block of any."""
    wanted = set(weights)
    units = [unit for unit in model.units if _has_any(unit, wanted)]
    return units[0] if len(units) == 1 else None


def _has_any(unit: Unit, weights: set[Weight]) -> bool:
    return any(slot.weight in weights for slot in unit.slots.values())


@dataclass(frozen=True)
class _Ends:
    """The weights that one rule names, and the unit that owns each end, where there is one."""

    sources: tuple[Weight, ...]
    source_unit: Unit | None
    target: Weight
    target_unit: Unit | None

    def as_layers(self) -> Group | None:
        source, target = self.source_unit, self.target_unit
        if source and target and source.signature == target.signature:
            return Group([source], [target], "rule")
        return None

    def link(self, function: Callable[..., Any] | None) -> WeightLink:
        if function:
            return by_function(function, self.sources, self.target)
        pair = self.as_layers()
        if pair:
            links = links_of(filled_slots(pair.sources[0], pair.targets[0], "rule"))
            link = links.get(self.target.name)
            if link and self.sources[0] in link.sources:
                return link
        return self._copy()

    def _copy(self) -> WeightLink:
        source, target = as_stored(self.sources[0]), as_stored(self.target)
        if _has_a_layout(self.source_unit) and _has_a_layout(self.target_unit):
            source, target = (
                _laid_out(source, self.source_unit),
                _laid_out(target, self.target_unit),
            )
        name, source_name = self.target.name, source.weight.name
        if source.shape != target.shape:
            raise UsageError(
                f"rules: {name!r} {self.target.shape} cannot be copied from {source_name!r} "
                f"{source.weight.shape}; say how, as in {name!r}: ([{source_name!r}], "
                "lambda w: w.T)"
            )
        return links_of([FilledSlot.copy(source, target, "rule")])[name]


def _has_a_layout(unit: Unit | None) -> bool:
    return unit is not None and unit.kind != "other"


def _laid_out(stored: WeightSlot, unit: Unit | None) -> WeightSlot:
    """The unit's slot for a weight, unless that is cut into several, as a GRU's are."""
    slots = [slot for slot in unit.slots.values() if slot.weight == stored.weight] if unit else []
    return slots[0] if len(slots) == 1 else stored
