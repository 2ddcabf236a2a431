"""Guesses at what a transfer could not pair. Each needs support, since a user will paste it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from ..backends.layout import Slot, Unit
from ..core.names import affinity, spelling, words
from .structure import Group

# Key and value, or gate and up; and query, key and value.
_FUSED_COUNTS = (2, 3)


class Places:
    """A module of one model is a module of the other if the two hold the same sure pairs."""

    def __init__(self, groups: list[Group]) -> None:
        held: list[dict[str, set[Group]]] = [defaultdict(set), defaultdict(set)]
        for group in groups:
            for modules, units in zip(held, group.sides if group.is_pair else ()):
                for module in _modules(units[0].name):
                    modules[module].add(group)
        self._held = [{module: frozenset(each) for module, each in side.items()} for side in held]
        self._shared = set(self._held[0].values()) & set(self._held[1].values())

    def of(self, name: str, side: int) -> Hashable:
        """The smallest such module around a layer or weight of the source (0) or target (1)."""
        around = (self._held[side].get(module) for module in _modules(name))
        return next((each for each in around if each in self._shared), None)

    def pairs(self, sources: list[Unit], targets: list[Unit]) -> Iterator[tuple[Unit, Unit]]:
        """In order of declaration, in each place where both sides have as many."""
        found: dict[Hashable, Group] = defaultdict(lambda: Group([], []))
        for side, units in enumerate((sources, targets)):
            for unit in units:
                found[self.of(unit.name, side)].sides[side].append(unit)
        for group in found.values():
            yield from zip(*group.sides) if group.is_even else ()


def _modules(name: str) -> list[str]:
    """From the innermost to the model itself."""
    parts = name.split(".")
    return [".".join(parts[:count]) for count in range(len(parts), -1, -1)]


@dataclass
class Fusion:
    """One layer that is several of the other model's, joined along their outputs."""

    whole: Unit
    parts: list[Unit]
    in_target: bool

    @property
    def units(self) -> list[Unit]:
        return [self.whole, *self.parts]

    def rules(self) -> Iterator[tuple[Slot, list[Slot], str]]:
        """A target, its sources, and the text of the function that makes it."""
        for role, whole in self.whole.slots.items():
            parts = [unit.slots[role] for unit in self.parts if role in unit.slots]
            if role not in ("kernel", "bias") or len(parts) < len(self.parts):
                continue
            turn = ".T" * (whole.layout != parts[0].layout)
            if self.in_target:
                axis = ", axis=1" * bool(parts[0].layout)
                yield whole, parts, f"lambda *w: np.concatenate(w{axis}){turn}"
                continue
            for part, stop in zip(parts, accumulate(part.shape[0] for part in parts)):
                block = ":, " * bool(whole.layout) + f"{stop - part.shape[0]}:{stop}"
                yield part, [whole], f"lambda w: w[{block}]{turn}"


def fusions(groups: list[Group], places: Places) -> Iterator[Fusion]:
    """The shapes must add up, and the names must say which part goes where."""
    free = [
        [unit for group in groups if not group.is_pair for unit in group.sides[side]]
        for side in (0, 1)
    ]
    used: set[Unit] = set()
    for side in (1, 0):
        wholes = defaultdict(list)
        families: dict[Hashable, dict[str, list[Unit]]] = defaultdict(lambda: defaultdict(list))
        for unit in filter(_is_plain, free[side]):
            orders = tuple(tuple(spelling(f"{unit.alias}.weight", n)[1]) for n in _FUSED_COUNTS)
            wholes[places.of(unit.name, side), unit.signature, orders].append(unit)
        for unit in filter(_is_plain, free[1 - side]):
            families[places.of(unit.name, 1 - side)][unit.name.rpartition(".")[0]].append(unit)
        for (place, _, orders), alike in wholes.items():
            for order in filter(None, orders):
                found = (_parts(alike[0], order, each) for each in families[place].values())
                fitting = [parts for parts in found if parts and used.isdisjoint(parts)]
                if len(fitting) == len(alike) and used.isdisjoint(alike):
                    for whole, parts in zip(alike, fitting):
                        used.update([whole, *parts])
                        yield Fusion(whole, parts, in_target=bool(side))


def _is_plain(unit: Unit) -> bool:
    """Whether it is a dense layer that is stored as a matrix of its own."""
    kernel = unit.main
    stored = {"": kernel.shape, "transposed": kernel.shape[::-1]}.get(kernel.layout)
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
