"""Other values that some of the candidate's weights may need, each as a recipe.

A recipe is a function of weights, so that what mends one layer can be tried on the later ones too.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from ..core.layouts import conventional_orders, regroups, squeezed
from ..core.tensors import Array
from ..weights.formulas.combined import SUM, combinable
from .units import Holdings, Unit

# Q, K and V make three, and an LSTM's gates four.
MAX_FUSED = 4
# Of the ways to fill one layer from one of the reference's.
MAX_FILLINGS = 8
# Of a kernel whose axes are tried in every order.
MAX_AXES = 4

Layer = tuple[Unit, ...]  # the weights of one layer that are applied together, the largest first
Shape = tuple[int, ...]
Make = Callable[[list[Array], Shape], Array]  # of the sources, and of the target's shape


@dataclass(frozen=True)
class Fill:
    """New values for one weight of the candidate."""

    target: Unit
    sources: tuple[Unit, ...]
    make: Make
    is_own: bool = False  # its sources are the candidate's, and not the reference's


Recipe = tuple[Fill, ...]


class Change(NamedTuple):
    right: Array
    fill: Fill


Changes = dict[Unit, Change]


def changes_of(recipe: Iterable[Fill], ref: Holdings, cand: Holdings) -> Changes:
    """Without the weights that have those values already."""
    changes = {}
    for fill in recipe:
        side = cand if fill.is_own else ref
        held = cand.values(fill.target)
        right = fill.make([side.values(source) for source in fill.sources], held.shape)
        if not np.array_equal(right, held):
            changes[fill.target] = Change(right, fill)
    return changes


def from_one_layer(cand: Holdings, layer: Layer, ref: Holdings, source: Layer) -> Iterator[Recipe]:
    """Each weight takes one of the same size, in a layout that some framework has."""
    options = []
    for place, target in enumerate(layer):
        rank = sum(_kind(cand, earlier) == _kind(cand, target) for earlier in layer[:place])
        # Statistics come from statistics, unless one side keeps its own as parameters.
        alike = [unit for unit in source if _kind(ref, unit) == _kind(cand, target)]
        alike = alike or [unit for unit in source if ref.size(unit) == cand.size(target)]
        in_turn = alike[rank:] + alike[:rank]  # both sides tend to list a gain before a bias
        fills = [
            Fill(target, (unit,), layout)
            for unit in in_turn
            for layout in _layouts(ref.shape(unit), cand.shape(target))
        ]
        fills[:0] = [Fill(target, pair, _summed) for pair in _two_biases(ref, alike)]
        if fills:
            options.append(fills)
    if len(options) > len(source):  # such as the bare parameters of a block, which are no one layer
        yield from ((fill,) for fill in itertools.chain(*options))
        return
    recipes = (recipe for recipe in itertools.product(*options) if _uses_each_once(recipe))
    yield from itertools.islice(filter(None, recipes), MAX_FILLINGS)


def _kind(side: Holdings, unit: Unit) -> tuple[int, bool]:
    return side.size(unit), side.by_name[unit.name].buffer


def _two_biases(ref: Holdings, units: list[Unit]) -> Iterator[tuple[Unit, Unit]]:
    """A recurrent layer may keep them as their sum."""
    for how, first, second in combinable(ref.by_name[u.name] for u in units if u.part is None):
        if how == SUM:
            yield Unit(first.name), Unit(second.name)


def _summed(sources: list[Array], shape: Shape) -> Array:
    return np.asarray(np.add(*sources).reshape(shape))


def _uses_each_once(recipe: Recipe) -> bool:
    return len({fill.sources for fill in recipe}) == len(recipe)


def _layouts(source: Shape, target: Shape) -> Iterator[Make]:
    source, target = squeezed(source), squeezed(target)
    orders = conventional_orders(len(source))
    # A matrix may hold a flattened kernel, such as that of a patch, with its channels anywhere.
    if len(target) == 2 and 2 < len(source) <= MAX_AXES:
        orders = list(dict.fromkeys([*orders, *itertools.permutations(range(len(source)))]))
    for order in orders:
        if regroups(tuple(source[axis] for axis in order), target):
            yield partial(_laid_out, order)
    if len(source) == 2 and 2 < len(target) <= MAX_AXES:
        for order in itertools.permutations(range(len(target))):
            if regroups(source, tuple(target[axis] for axis in order)):
                yield partial(_unflattened, order)


def _unflattened(order: tuple[int, ...], sources: list[Array], shape: Shape) -> Array:
    """The source holds the target's axes in this order."""
    (source,) = sources
    as_held = [squeezed(shape)[axis] for axis in order]
    return source.reshape(as_held).transpose(np.argsort(order)).reshape(shape)


def _laid_out(order: tuple[int, ...], sources: list[Array], shape: Shape) -> Array:
    (source,) = sources
    return source.reshape(squeezed(source.shape)).transpose(order).reshape(shape)


def restacked(cand: Holdings, layer: Layer) -> Iterator[Recipe]:
    """A few weights that are stacked, such as a gate's and an up projection's, in other orders."""
    shape = cand.shape(layer[0])
    if len(shape) < 3 or shape[0] > MAX_FUSED:
        return
    parts = shape[0]
    stacks = [unit for unit in layer if cand.shape(unit)[:1] == (parts,)]
    for order in exchanges([1] * parts):
        yield tuple(Fill(unit, (unit,), partial(_slices_taken, order), True) for unit in stacks)


def _slices_taken(order: Array, sources: list[Array], shape: Shape) -> Array:
    return np.asarray(sources[0][order])


@dataclass(frozen=True)
class Rows:
    """Layers side by side, as one matrix with a row for each output channel."""

    layers: tuple[Layer, ...]
    counts: tuple[int, ...]  # of each one's rows
    are_last: bool  # the outputs are a kernel's last axes, as in Keras, and not its first

    def of(self, values: Array, count: int) -> Array:
        return values.reshape(-1, count).T if self.are_last else values.reshape(count, -1)


def as_rows(side: Holdings, layers: Sequence[Layer], width: int) -> Iterator[Rows]:
    """Each way to read these layers as matrices that take `width` channels."""
    kernels = [side.shape(layer[0]) for layer in layers]
    counts = tuple(side.size(layer[0]) // width for layer in layers)
    for are_last in (False, True):
        as_matrices = [(width, count) if are_last else (count, width) for count in counts]
        if all(len(kernel) > 1 for kernel in kernels) and all(map(regroups, kernels, as_matrices)):
            yield Rows(tuple(layers), counts, are_last)


def from_rows(cand: Holdings, targets: Rows, side: Holdings, sources: Rows, order: Array) -> Recipe:
    """The targets take the sources' rows in this order. A bias goes with its kernel's rows."""
    fills = []
    stops = itertools.accumulate(targets.counts)
    for layer, count, stop in zip(targets.layers, targets.counts, stops):
        make = partial(_rows_taken, sources, order[stop - count : stop], targets.are_last)
        kernels = tuple(source[0] for source in sources.layers)
        fills.append(Fill(layer[0], kernels, make, side is cand))
        bias = _bias_of(cand, layer, count)
        biases = [_bias_of(side, *source) for source in zip(sources.layers, sources.counts)]
        if bias and all(biases):
            fills.append(Fill(bias, tuple(filter(None, biases)), make, side is cand))
    return tuple(fills)


def _bias_of(side: Holdings, layer: Layer, count: int) -> Unit | None:
    return next((unit for unit in layer[1:] if side.size(unit) == count), None)


def _rows_taken(rows: Rows, taken: Array, last: bool, sources: list[Array], shape: Shape) -> Array:
    matrix = np.concatenate(list(map(rows.of, sources, rows.counts)))[taken]
    return np.asarray((matrix.T if last else matrix).reshape(shape))


def bands(total: int, count: int) -> Iterator[Array]:
    """Where a layer's rows may lie in a fused one's. Keys may have fewer than queries."""
    if count < total:
        starts = (*range(0, min(total, MAX_FUSED * count), count), total - 2 * count, total - count)
        for start in dict.fromkeys(starts):
            if 0 <= start <= total - count:
                yield np.arange(start, start + count)


def exchanges(counts: Sequence[int]) -> Iterator[Array]:
    """Each order of blocks of these sizes but their own, those that move the fewest first."""
    blocks = np.split(np.arange(sum(counts)), list(itertools.accumulate(counts))[:-1])
    orders = list(itertools.permutations(range(len(counts))))[1:]
    for order in sorted(orders, key=lambda order: sum(a != b for a, b in enumerate(order))):
        yield np.concatenate([blocks[block] for block in order])


def regroupings(counts: Sequence[int]) -> Iterator[Array]:
    """From each head's parts in turn to each part's heads in turn, and back.

    `counts` are the parts' sizes, which differ where several queries share a key.
    """
    common = math.gcd(*counts)
    for heads in range(2, common + 1):
        if common % heads == 0:
            by_head = np.arange(sum(counts)).reshape(heads, -1)
            stops = list(itertools.accumulate(count // heads for count in counts))
            parts = np.split(by_head, stops[:-1], axis=1)
            by_part = np.concatenate([part.reshape(-1) for part in parts])
            yield by_part
            yield np.argsort(by_part)
