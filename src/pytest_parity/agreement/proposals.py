"""The recipes that are worth trying where the values part, the likeliest first."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from ..core.tensors import Array
from . import recipes
from .recipes import MAX_FUSED, Fill, Layer, Recipe
from .surroundings import Split, Surroundings
from .units import Unit


class Proposals:
    def __init__(self, around: Surroundings) -> None:
        self.around, self.ref, self.cand = around, around.ref, around.cand

    def families(self, may_reorder_a_copy: bool) -> Iterator[Iterator[Recipe]]:
        """The plainest account first, since an earlier layer can often make up for a later one."""
        sources = self.around.sources
        if self.has_the_same_weights():  # so only their layout can be wrong
            yield self._from_the_reference(self.around.at_the_landmark, self.around.opposite)
        else:
            yield itertools.chain(
                self._in_rows(self.around.beside_the_landmark, sources),
                self._from_the_reference(self.around.at_the_landmark, sources),
            )
        # A weight that is all ones or zeros hands on values that are the reference's.
        before = self.around.before
        idle = [layer for layer in before if any(map(self.cand.is_constant, layer))]
        yield self._from_the_reference(idle, sources)
        yield itertools.chain(
            self._exchanged(before),
            *(recipes.restacked(self.cand, layer) for layer in before),
            self._reordered(may_reorder_a_copy),
        )
        yield self._from_the_reference(self.around.before[::-1], sources)

    def _from_the_reference(self, layers: list[Layer], sources: list[Layer]) -> Iterator[Recipe]:
        for layer, source in itertools.product(layers, sources):
            yield from recipes.from_one_layer(self.cand, layer, self.ref, source)
        for layer in layers:
            yield from self._in_rows([layer], sources)

    def _in_rows(self, layers: list[Layer], sources: list[Layer]) -> Iterator[Recipe]:
        """From a fused layer of the reference, or from several that these have fused."""
        for targets, width in self._as_rows(layers) if layers else ():
            for group in _runs_of(sources):
                for rows in recipes.as_rows(self.ref, group, width):
                    for order in _ways_to_take(targets.counts, rows.counts):
                        yield recipes.from_rows(self.cand, targets, self.ref, rows, order)

    def _exchanged(self, layers: list[Layer]) -> Iterator[Recipe]:
        """Two layers that read one input give the reference's values with either's weights."""
        for one, other in itertools.combinations(layers, 2):
            if list(map(self.cand.shape, one)) == list(map(self.cand.shape, other)):
                pairs = [*zip(one, other), *zip(other, one)]
                yield tuple(Fill(a, (b,), lambda held, _: held[0], True) for a, b in pairs)

    def _reordered(self, may_reorder_a_copy: bool) -> Iterator[Recipe]:
        """A fused weight was cut up, or put together, in another way than its code reads it."""
        for group, splits in self.around.fusable():
            is_a_copy = all(self._is_a_copy(layer[0], self.around.sources) for layer in group)
            if is_a_copy and not may_reorder_a_copy:
                continue
            for rows, _ in self._as_rows(group):
                for counts in _ways_to_split(rows.counts, splits):
                    for order in (*recipes.exchanges(counts), *recipes.regroupings(counts)):
                        yield recipes.from_rows(self.cand, rows, self.cand, rows, order)

    def _as_rows(self, layers: list[Layer]) -> Iterator[tuple[recipes.Rows, int]]:
        """With the channels that they take, which are at one end of a kernel's shape."""
        shape = [length for length in self.cand.shape(layers[0][0]) if length > 1]
        for width in dict.fromkeys(shape[-1:] + shape[:1]):
            for rows in recipes.as_rows(self.cand, layers, width):
                yield rows, width

    def has_the_same_weights(self) -> bool:
        """At the two sides' landmarks, in some layout."""
        units = list(itertools.chain(*self.around.at_the_landmark))
        if not units or len(units) != sum(map(len, self.around.opposite)):
            return False
        return all(self._is_a_copy(unit, self.around.opposite) for unit in units)

    def _is_a_copy(self, unit: Unit, sources: list[Layer]) -> bool:
        for source in sources:
            for recipe in recipes.from_one_layer(self.cand, (unit,), self.ref, source):
                if not recipes.changes_of(recipe, self.ref, self.cand):
                    return True
        return False


def _ways_to_take(targets: tuple[int, ...], sources: tuple[int, ...]) -> Iterator[Array]:
    """All the rows, with the parts in any order, or a band of one fused layer."""
    if sum(sources) == sum(targets) and max(len(targets), len(sources)) > 1:
        yield np.arange(sum(targets))
        yield from recipes.exchanges(max(targets, sources, key=len))
    elif len(targets) == len(sources) == 1:
        yield from recipes.bands(sources[0], targets[0])


def _runs_of(layers: list[Layer]) -> Iterator[list[Layer]]:
    """Each layer alone, and with the next few."""
    for length in range(1, MAX_FUSED + 1):
        for start in range(len(layers) - length + 1):
            yield layers[start : start + length]


def _ways_to_split(counts: tuple[int, ...], splits: list[Split]) -> list[tuple[int, ...]]:
    """As the layers are, or as either side's code cuts a result of theirs."""
    total = sum(counts)
    ways = [counts] if len(counts) > 1 else []
    for sizes in splits:
        if not any(size * total % sum(sizes) for size in sizes):
            ways.append(tuple(size * total // sum(sizes) for size in sizes))
    if len(counts) == 1:  # a reshape, and no cut, may part it
        parts = range(2, MAX_FUSED + 1)
        ways += [(total // count,) * count for count in parts if total % count == 0]
    return list(dict.fromkeys(ways))
