"""Guesses at what a transfer could not pair. Each needs support, since a user will paste it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal, NamedTuple

from ..backends.layout import TRANSPOSED, Unit, WeightSlot
from ..core.modules import Weight, ancestors
from ..core.names import affinity, spelling, words
from ..weights.models.pair_units import Group

# Key and value, or gate and up; and query, key and value.
_FUSED_COUNTS = (2, 3)

Whose = Literal["source", "target"]


class SharedModules:
    """A module of one model is a module of the other if the two hold the same sure pairs."""

    def __init__(self, pairs: list[Group]) -> None:
        self._held = {
            "source": _pairs_by_module({pair: pair.sources[0] for pair in pairs}),
            "target": _pairs_by_module({pair: pair.targets[0] for pair in pairs}),
        }
        self._shared = set(self._held["source"].values()) & set(self._held["target"].values())

    def around(self, name: str, whose: Whose) -> Hashable:
        """The smallest such module around a layer or a weight."""
        modules = map(self._held[whose].get, ancestors(name))
        return next((module for module in modules if module in self._shared), None)

    def pairs(self, sources: list[Unit], targets: list[Unit]) -> Iterator[tuple[Unit, Unit]]:
        """In order of declaration, in each module where both sides have as many."""
        groups: dict[Hashable, Group] = defaultdict(lambda: Group([], []))
        for unit in sources:
            groups[self.around(unit.name, "source")].sources.append(unit)
        for unit in targets:
            groups[self.around(unit.name, "target")].targets.append(unit)
        for group in groups.values():
            if group.is_even:
                yield from zip(group.sources, group.targets)


def _pairs_by_module(units: dict[Group, Unit]) -> dict[str, frozenset[Group]]:
    held = defaultdict(set)
    for pair, unit in units.items():
        for module in ancestors(unit.name):
            held[module].add(pair)
    return {module: frozenset(pairs) for module, pairs in held.items()}


class GuessedRule(NamedTuple):
    target: Weight
    sources: list[Weight]
    function: str  # its text


@dataclass
class Fusion:
    """One layer that is several of the other model's, joined along their outputs."""

    whole: Unit
    parts: list[Unit]
    fused_in: Whose

    @property
    def units(self) -> list[Unit]:
        return [self.whole, *self.parts]

    def rules(self) -> Iterator[GuessedRule]:
        for role, whole in self.whole.slots.items():
            if role not in ("kernel", "bias") or any(role not in u.slots for u in self.parts):
                continue
            parts = [unit.slots[role] for unit in self.parts]
            if self.fused_in == "target":
                yield _joining(whole, parts)
            else:
                yield from _slicing(whole, parts)


def _joining(whole: WeightSlot, parts: list[WeightSlot]) -> GuessedRule:
    axis = ", axis=1" if parts[0].layout else ""
    function = f"lambda *w: np.concatenate(w{axis}){_transposing(whole, parts)}"
    return GuessedRule(whole.weight, [part.weight for part in parts], function)


def _slicing(whole: WeightSlot, parts: list[WeightSlot]) -> Iterator[GuessedRule]:
    earlier_axis = ":, " if whole.layout else ""
    for part, stop in zip(parts, accumulate(part.shape[0] for part in parts)):
        index = f"{earlier_axis}{stop - part.shape[0]}:{stop}"
        function = f"lambda w: w[{index}]{_transposing(whole, parts)}"
        yield GuessedRule(part.weight, [whole.weight], function)


def _transposing(whole: WeightSlot, parts: list[WeightSlot]) -> str:
    return "" if whole.layout == parts[0].layout else ".T"


def fusions(groups: list[Group], modules: SharedModules) -> list[Fusion]:
    """The shapes must add up, and the names must say which part goes where."""
    free: dict[Whose, list[Unit]] = {"source": [], "target": []}
    for group in groups:
        if not group.is_pair:
            free["source"] += filter(_is_plain, group.sources)
            free["target"] += filter(_is_plain, group.targets)
    used: set[Unit] = set()
    in_target = list(_fusions_in("target", free, modules, used))
    return [*in_target, *_fusions_in("source", free, modules, used)]


def _fusions_in(
    whose: Whose, free: dict[Whose, list[Unit]], modules: SharedModules, used: set[Unit]
) -> Iterator[Fusion]:
    """Also adds their units to `used`."""
    opposite: Whose = "source" if whose == "target" else "target"
    wholes = defaultdict(list)
    for unit in free[whose]:
        wholes[modules.around(unit.name, whose), unit.signature, _spelled_orders(unit)].append(unit)
    families = _families(free[opposite], opposite, modules)
    for (module, _, orders), alike in wholes.items():
        for order in filter(None, orders):
            offered = (_parts(alike[0], order, family) for family in families[module].values())
            fitting = [parts for parts in offered if parts and used.isdisjoint(parts)]
            if len(fitting) == len(alike) and used.isdisjoint(alike):
                for whole, parts in zip(alike, fitting):
                    used.update([whole, *parts])
                    yield Fusion(whole, parts, whose)


def _families(
    units: list[Unit], whose: Whose, modules: SharedModules
) -> dict[Hashable, dict[str, list[Unit]]]:
    """By the shared module around them, and then by their own parent."""
    families: dict[Hashable, dict[str, list[Unit]]] = defaultdict(lambda: defaultdict(list))
    for unit in units:
        families[modules.around(unit.name, whose)][unit.name.rpartition(".")[0]].append(unit)
    return families


def _spelled_orders(unit: Unit) -> tuple[tuple[str, ...], ...]:
    """The word for each block, for each count of blocks that its name may list."""
    return tuple(tuple(spelling(f"{unit.alias}.weight", count)[1]) for count in _FUSED_COUNTS)


def _is_plain(unit: Unit) -> bool:
    """Whether it is a dense layer that is stored as a matrix of its own."""
    kernel = unit.main
    stored = {"": kernel.shape, TRANSPOSED: kernel.shape[::-1]}.get(kernel.layout)
    return unit.kind == "dense" and "gain" not in unit.slots and kernel.weight.shape == stored


def _parts(whole: Unit, order: Sequence[str], siblings: list[Unit]) -> list[Unit] | None:
    rows, width = whole.main.shape
    parts = []
    for word in order:
        named = [u for u in siblings if affinity([word], words(u.alias.rpartition(".")[2]))]
        if len(named) != 1 or named[0] in parts or named[0].main.shape[1] != width:
            return None
        parts += named
    return parts if sum(part.main.shape[0] for part in parts) == rows else None


def lookalikes(
    modules: SharedModules, sources: list[Weight], targets: list[Weight]
) -> Iterator[GuessedRule]:
    """Each target with the source in its module whose shape fits, if neither has a rival."""
    homes = {source: modules.around(source.name, "source") for source in sources}
    fitting = []
    by_target, by_source = defaultdict(list), defaultdict(list)
    for target in targets:
        home = modules.around(target.name, "target")
        for source in sources:
            reshaping = _reshaping(source.shape, target.shape) if homes[source] == home else None
            if reshaping:
                score = affinity(words(source.name), words(target.name))
                fitting.append((score, GuessedRule(target, [source], f"lambda w: {reshaping}")))
                by_target[target].append(score)
                by_source[source].append(score)
    for score, rule in fitting:
        scores = by_target[rule.target] + by_source[rule.sources[0]]
        if sum(rival >= score for rival in scores) == 2:  # its own score is in both lists
            yield rule


def _reshaping(shape: tuple[int, ...], wanted: tuple[int, ...]) -> str | None:
    if shape == wanted:
        return "w"
    if shape[::-1] == wanted:
        return "w.T"
    if [n for n in shape if n != 1] == [n for n in wanted if n != 1]:
        return f"w.reshape({wanted})"
    return None
