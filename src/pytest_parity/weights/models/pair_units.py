"""Pairs the layers of two models that share no names.

Units start in groups of one kind and shape. Each piece of evidence, the strongest first, may split
a group, but only into parts that have as many units on one side as on the other. A group of one and
one is a pair. A group that nothing splits is reported, never guessed.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass

from ...backends.layout import Unit
from ...core.names import affinity, normal, numbers, words
from .unit_graph import NORMS, UnitGraph


@dataclass(eq=False)
class Group:
    sources: list[Unit]
    targets: list[Unit]
    evidence: str = "shape"
    """What split it off last."""

    @property
    def sides(self) -> tuple[list[Unit], list[Unit]]:
        return self.sources, self.targets

    @property
    def is_pair(self) -> bool:
        return len(self.sources) == len(self.targets) == 1

    @property
    def is_even(self) -> bool:
        return len(self.sources) == len(self.targets)

    @property
    def is_undecided(self) -> bool:
        return bool(self.sources and self.targets) and not self.is_pair


Evidence = Callable[[Group], "list[Group] | None"]
"""Gives the parts that it splits a group into, if it does."""
_Keys = Sequence[Hashable]  # one for each unit of a side
_Words = frozenset[str]

_TRAITS: list[Callable[[Unit], Hashable]] = [
    lambda unit: unit.traits.get("backward"),
    lambda unit: unit.traits.get("stride"),
    lambda unit: unit.traits.get("dilation"),
    lambda unit: any(role.startswith("bias") for role in unit.slots),
    lambda unit: unit.main.weight.buffer,
]


def pair_units(
    graphs: tuple[UnitGraph, UnitGraph],
    sources: list[Unit],
    targets: list[Unit],
    pinned: Iterable[Group] = (),
    by_value: Evidence | None = None,
) -> list[Group]:
    """`by_value` splits what structure cannot, for models that should hold the same weights."""
    everything = Group(sources, targets)
    alike = _grouped(everything, *_keys(everything, lambda unit: unit.signature), "shape")
    splitter = _Splitter(graphs, [*pinned, *alike])
    strong = [splitter.by_depth, _by_traits, splitter.by_feeders, splitter.by_consumers]
    weak: list[Evidence] = [_by_same_name, _by_words, _by_numbers, _without_ties]
    if by_value:
        weak.append(by_value)
    weak.append(splitter.by_order)
    # A norm is best known by the layer that feeds it, so the weak evidence tries norms last.
    in_turn = [*strong, *map(_sparing_norms, weak), *weak]
    while any(map(splitter.split, in_turn)):
        pass  # after any split, the strongest evidence may say more
    return splitter.groups


def units_in(groups: Iterable[Group]) -> set[Unit]:
    units: set[Unit] = set()
    for group in groups:
        units.update(group.sources, group.targets)
    return units


def split_off(group: Group, parts: list[Group]) -> list[Group] | None:
    """`parts`, and a group of the units that they leave."""
    taken = units_in(parts)
    sources = [unit for unit in group.sources if unit not in taken]
    targets = [unit for unit in group.targets if unit not in taken]
    if sources or targets:
        parts = [*parts, Group(sources, targets, "elimination")]
    return parts if len(parts) > 1 else None


class _Splitter:
    """The groups so far, and the evidence that needs them or the models' data flow."""

    def __init__(self, graphs: tuple[UnitGraph, UnitGraph], groups: list[Group]) -> None:
        self._source_graph, self._target_graph = graphs
        self.groups = groups
        self._group_of: dict[Unit, Group] = {}

    def split(self, evidence: Evidence) -> bool:
        """Whether it split any group."""
        for group in self.groups:
            self._group_of.update(dict.fromkeys(group.sources + group.targets, group))
        before, self.groups = self.groups, []
        for group in before:
            parts = evidence(group) if group.is_undecided else None
            self.groups += parts or [group]
        return len(self.groups) > len(before)

    def by_depth(self, group: Group) -> list[Group] | None:
        if not self._knows_the_flow(group):
            return None
        source_depths = self._source_graph.depths(group.sources)
        target_depths = self._target_graph.depths(group.targets)
        return _split(group, source_depths, target_depths, "data flow")

    def by_feeders(self, group: Group) -> list[Group] | None:
        of_sources = [self._groups_of(self._source_graph.fed_by(unit)) for unit in group.sources]
        of_targets = [self._groups_of(self._target_graph.fed_by(unit)) for unit in group.targets]
        if None in of_sources + of_targets:
            return None
        return _split(group, of_sources, of_targets, "what feeds it")

    def by_consumers(self, group: Group) -> list[Group] | None:
        if not self._knows_the_flow(group):
            return None
        of_sources = [self._groups_of(self._source_graph.consumers[u]) for u in group.sources]
        of_targets = [self._groups_of(self._target_graph.consumers[u]) for u in group.targets]
        return _split(group, of_sources, of_targets, "what it feeds")

    def by_order(self, group: Group) -> list[Group] | None:
        """Frameworks list parallel branches in different orders, so order says nothing there."""
        if not group.is_even or self._source_graph.side_by_side(group.sources):
            return None
        if self._target_graph.side_by_side(group.targets):
            return None
        sources = self._source_graph.in_order(group.sources)
        targets = self._target_graph.in_order(group.targets)
        return [Group([source], [target], "order") for source, target in zip(sources, targets)]

    def _knows_the_flow(self, group: Group) -> bool:
        return self._source_graph.knows(group.sources) and self._target_graph.knows(group.targets)

    def _groups_of(self, units: list[Unit] | None) -> frozenset[Group | None] | None:
        return None if units is None else frozenset(map(self._group_of.get, units))


def _sparing_norms(evidence: Evidence) -> Evidence:
    return lambda group: None if group.sources[0].kind in NORMS else evidence(group)


def _keys(group: Group, key: Callable[[Unit], Hashable]) -> tuple[_Keys, _Keys]:
    return list(map(key, group.sources)), list(map(key, group.targets))


def _split(
    group: Group, source_keys: _Keys, target_keys: _Keys, evidence: str
) -> list[Group] | None:
    """By the keys, if they divide both sides alike."""
    if len(set(source_keys)) < 2 or Counter(source_keys) != Counter(target_keys):
        return None
    return _grouped(group, source_keys, target_keys, evidence)


def _grouped(group: Group, source_keys: _Keys, target_keys: _Keys, evidence: str) -> list[Group]:
    parts: dict[Hashable, Group] = defaultdict(lambda: Group([], [], evidence))
    for key, unit in zip(source_keys, group.sources):
        parts[key].sources.append(unit)
    for key, unit in zip(target_keys, group.targets):
        parts[key].targets.append(unit)
    return list(parts.values())


def _by_traits(group: Group) -> list[Group] | None:
    for trait in _TRAITS:
        parts = _split(group, *_keys(group, trait), "settings")
        if parts:
            return parts
    return None


def _by_same_name(group: Group) -> list[Group] | None:
    return _split(group, *_keys(group, lambda unit: normal(unit.alias).replace("_", ".")), "name")


def _by_words(group: Group) -> list[Group] | None:
    """Splits off the units whose names are more like each other than like any other's."""
    source_words, target_words = _telling_words(group.sources), _telling_words(group.targets)
    parts = []
    for of_sources, of_targets in _closed_circles(_favourites(source_words, target_words)):
        sources = [unit for unit, name in zip(group.sources, source_words) if name in of_sources]
        targets = [unit for unit, name in zip(group.targets, target_words) if name in of_targets]
        if len(sources) == len(targets):
            parts.append(Group(sources, targets, "name"))
    return split_off(group, parts)


def _telling_words(units: list[Unit]) -> list[_Words]:
    """For each unit, the words of its name that not all the others have."""
    names = [words(unit.alias) for unit in units]
    shared = frozenset.intersection(*names) if len(units) > 1 else frozenset()
    return [name - shared for name in names]


def _favourites(sources: list[_Words], targets: list[_Words]) -> dict[_Words, frozenset[_Words]]:
    """For each source's name, the targets' that it is most like, and that are most like it."""
    distinct_targets = set(targets)
    scores = {
        source: {t: affinity(source, t) + affinity(t, source) for t in distinct_targets}
        for source in dict.fromkeys(sources)
    }
    best_for = {t: max(row[t] for row in scores.values()) for t in distinct_targets}
    favourites = {}
    for source, row in scores.items():
        best = max(row.values())
        if best > 0:
            favourites[source] = frozenset(t for t in row if row[t] == best == best_for[t])
    return favourites


def _closed_circles(
    favourites: dict[_Words, frozenset[_Words]],
) -> Iterable[tuple[set[_Words], frozenset[_Words]]]:
    """The sources that have the same favourites, with those, if no other source wants any."""
    admirers = defaultdict(set)
    for source, targets in favourites.items():
        if targets:
            admirers[targets].add(source)
    for targets, sources in admirers.items():
        if all(rival == targets or rival.isdisjoint(targets) for rival in admirers):
            yield sources, targets


def _by_numbers(group: Group) -> list[Group] | None:
    """heads.0 and heads.1 against expert_0 and expert_1: lists that differ only in their index."""
    for side in group.sides:
        if len({words(unit.alias) for unit in side}) > 1:
            return None
    return _split(group, _varying_numbers(group.sources), _varying_numbers(group.targets), "name")


def _varying_numbers(units: list[Unit]) -> _Keys:
    rows = [numbers(unit.alias) for unit in units]
    if len(set(map(len, rows))) != 1:
        return []
    varying = [column for column in zip(*rows) if len(set(column)) > 1]
    return list(zip(*varying))


def _without_ties(group: Group) -> list[Group] | None:
    """An output layer that shares the embedding's table need not be a layer on the other side."""
    if group.is_even:
        return None
    if len(group.sources) > len(group.targets):
        tied = Group([unit for unit in group.sources if unit.main.weight.tied_to], [])
    else:
        tied = Group([], [unit for unit in group.targets if unit.main.weight.tied_to])
    return split_off(group, [tied]) if any(tied.sides) else None
