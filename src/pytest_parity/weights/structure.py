"""Pairs the layers of two models that share no names.

Units start in groups of one kind and shape. Each piece of evidence, the strongest first, may split
a group, but only into parts that have as many units on one side as on the other. A group of one and
one is a pair. A group that nothing splits is reported, never guessed.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass

from ..backends.layout import Unit
from ..core.names import affinity, normal, numbers, words
from .graph import NORMS, Graph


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


Keys = tuple[Sequence[Hashable], Sequence[Hashable]]
Evidence = Callable[[Group], "list[Group] | None"]


def pair_units(
    graphs: tuple[Graph, Graph],
    sources: list[Unit],
    targets: list[Unit],
    pinned: Iterable[Group] = (),
    by_value: Evidence | None = None,
) -> list[Group]:
    """`by_value` splits what structure cannot, for models that should hold the same weights."""
    groups: dict[Hashable, Group] = defaultdict(lambda: Group([], []))
    for side, units in enumerate((sources, targets)):
        for unit in units:
            groups[unit.signature].sides[side].append(unit)
    search = _Search(graphs, [*pinned, *groups.values()])
    strong = [search.by_depth, search.by_traits, search.by_feeders, search.by_consumers]
    weak = [_by_same_name, _by_words, _by_numbers, _without_ties, by_value, search.by_order]
    # A norm is best known by the layer that feeds it, so the weak evidence tries norms last.
    steps: list[tuple[Evidence, bool]] = [(evidence, True) for evidence in strong]
    steps += [(evidence, norms) for norms in (False, True) for evidence in weak if evidence]
    while any(search.split(evidence, norms) for evidence, norms in steps):
        pass
    return search.groups


class _Search:
    def __init__(self, graphs: tuple[Graph, Graph], groups: list[Group]) -> None:
        self.graphs, self.groups = graphs, groups
        self.homes: dict[Unit, Group] = {}

    def split(self, evidence: Evidence, norms: bool) -> bool:
        self.homes = {unit: group for group in self.groups for side in group.sides for unit in side}
        before, self.groups = self.groups, []
        for group in before:
            undecided = all(group.sides) and not group.is_pair
            parts = undecided and (norms or group.sources[0].kind not in NORMS) and evidence(group)
            self.groups += parts or [group]
        return len(self.groups) > len(before)

    def by_traits(self, group: Group) -> list[Group] | None:
        traits: list[Callable[[Unit], Hashable]] = [
            lambda unit: unit.traits.get("backward"),
            lambda unit: unit.traits.get("stride"),
            lambda unit: unit.traits.get("dilation"),
            lambda unit: any(role.startswith("bias") for role in unit.slots),
            lambda unit: unit.main.weight.buffer,
        ]
        splits = (_split(group, _keys(group, trait), "settings") for trait in traits)
        return next(filter(None, splits), None)

    def by_depth(self, group: Group) -> list[Group] | None:
        if not self._known(group):
            return None
        left, right = (graph.depths(side) for graph, side in zip(self.graphs, group.sides))
        return _split(group, (left, right), "data flow")

    def by_feeders(self, group: Group) -> list[Group] | None:
        left, right = (
            [self._homes(graph.fed_by(unit)) for unit in side]
            for graph, side in zip(self.graphs, group.sides)
        )
        return None if None in left + right else _split(group, (left, right), "what feeds it")

    def by_consumers(self, group: Group) -> list[Group] | None:
        left, right = (
            [self._homes(graph.consumers[unit]) for unit in side]
            for graph, side in zip(self.graphs, group.sides)
        )
        return _split(group, (left, right), "what it feeds") if self._known(group) else None

    def by_order(self, group: Group) -> list[Group] | None:
        """Frameworks list parallel branches in different orders, so order says nothing there."""
        ordered = []
        for graph, side in zip(self.graphs, group.sides):
            if graph.side_by_side(side) or not group.is_even:
                return None
            depths = dict(zip(side, graph.depths(side)))
            ordered.append(sorted(side, key=depths.__getitem__) if graph.knows(side) else side)
        return [Group([source], [target], "order") for source, target in zip(*ordered)]

    def _known(self, group: Group) -> bool:
        return all(graph.knows(side) for graph, side in zip(self.graphs, group.sides))

    def _homes(self, units: list[Unit] | None) -> frozenset[Group | None] | None:
        return None if units is None else frozenset(map(self.homes.get, units))


def _keys(group: Group, key: Callable[[Unit], Hashable]) -> Keys:
    return list(map(key, group.sources)), list(map(key, group.targets))


def _split(group: Group, keys: Keys, evidence: str) -> list[Group] | None:
    if len(set(keys[0])) < 2 or Counter(keys[0]) != Counter(keys[1]):
        return None
    parts: dict[Hashable, Group] = defaultdict(lambda: Group([], [], evidence))
    for side, units in enumerate(group.sides):
        for key, unit in zip(keys[side], units):
            parts[key].sides[side].append(unit)
    return list(parts.values())


def split_off(group: Group, parts: list[Group]) -> list[Group] | None:
    """`parts`, and a group of the units that they leave."""
    taken = {unit for part in parts for side in part.sides for unit in side}
    left, right = ([unit for unit in side if unit not in taken] for side in group.sides)
    parts = parts + [Group(left, right, "elimination")] * bool(left or right)
    return parts if len(parts) > 1 else None


def _by_same_name(group: Group) -> list[Group] | None:
    return _split(group, _keys(group, lambda unit: normal(unit.alias).replace("_", ".")), "name")


def _by_words(group: Group) -> list[Group] | None:
    """Splits off the units whose names are more like each other than like any other's."""
    these, those = map(_telling_words, group.sides)
    scores = {(a, b): affinity(a, b) + affinity(b, a) for a in these for b in those}
    best_ours = {a: max(scores[a, b] for b in those) for a in these}
    best_theirs = {b: max(scores[a, b] for a in these) for b in those}
    liked = [
        (a, b) for (a, b), score in scores.items() if 0 < score == best_ours[a] == best_theirs[b]
    ]
    fans: dict[frozenset[frozenset[str]], set[frozenset[str]]] = defaultdict(set)
    for a in dict.fromkeys(a for a, _ in liked):
        fans[frozenset(b for other, b in liked if other == a)].add(a)
    parts = []
    for favourites, admirers in fans.items():
        sources = {unit for a in admirers for unit in these[a]}
        targets = {unit for b in favourites for unit in those[b]}
        if len(sources) == len(targets) and all(a in admirers for a, b in liked if b in favourites):
            left, right = ([u for u in side if u in sources | targets] for side in group.sides)
            parts.append(Group(left, right, "name"))
    return split_off(group, parts)


def _telling_words(units: list[Unit]) -> dict[frozenset[str], list[Unit]]:
    each = [words(unit.alias) for unit in units]
    shared = frozenset.intersection(*each) if len(units) > 1 else frozenset()
    found = defaultdict(list)
    for unit, its in zip(units, each):
        found[its - shared].append(unit)
    return found


def _by_numbers(group: Group) -> list[Group] | None:
    """heads.0 and heads.1 against expert_0 and expert_1: lists that differ only in their index."""
    if any(len({words(unit.alias) for unit in side}) > 1 for side in group.sides):
        return None
    keys = []
    for side in group.sides:
        each = [numbers(unit.alias) for unit in side]
        varying = [column for column in zip(*each) if len(set(column)) > 1]
        keys.append(list(zip(*varying)) if len(set(map(len, each))) == 1 else [])
    return _split(group, (keys[0], keys[1]), "name")


def _without_ties(group: Group) -> list[Group] | None:
    """An output layer that shares the embedding's table need not be a layer on the other side."""
    if group.is_even:
        return None
    left, right = ([unit for unit in side if unit.main.weight.tied_to] for side in group.sides)
    unmatched = Group(left, []) if len(group.sources) > len(group.targets) else Group([], right)
    return split_off(group, [unmatched] * any(unmatched.sides))
