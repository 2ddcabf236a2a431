"""Finds the values that a quantised weight was rounded from, among those of the reference.

Any values within the weight's own rounding will do. The candidate runs on them as it has arranged
them, so a weight in the wrong place or order is still a fault, wherever its values were found.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ..backends.layout import Unit, units_of
from ..backends.protocol import Model, Offloaded
from ..core.modules import Layer
from ..core.tensors import Array, Tensor, kind_of, roundoff
from ..core.thresholds import MADE_ROUNDINGS, SAME_ROW, SINGLE

# The values by which a tensor is first tried against a source.
SKETCH = 64
# A value that lies halfway between two steps may go either way, and the step itself was rounded.
TIE = 1 + 1e-3
# Of its own dtype. A graph in 16 bits rounds the source, the scale and their product.
ROUNDINGS = 4
# A fused projection has three runs of rows, and an LSTM's gates have four in each direction.
MAX_RUNS = 64
# A few values lie within a step of some others by chance.
LEAST_RUN = 8


class WeightSource(NamedTuple):
    """A weight of the reference, with its outputs on the first axis, or what is made of one."""

    name: str
    values: Array


@dataclass(frozen=True)
class Unrounded:
    """What became of one quantised weight."""

    values: Tensor | None  # what it was rounded from, if all of that was found
    source: str | None = None  # the reference's weight that it comes nearest, if it is near one
    misfits: int = 0  # how many of its values are no rounding of that one's


class WeightSources:
    def __init__(self, sources: Iterable[WeightSource], dtype: str) -> None:
        """`dtype` is the reference's. In 16 bits, it has itself rounded what was quantised."""
        self._roundoff = roundoff(dtype)
        self._by_size: dict[int, list[WeightSource]] = defaultdict(list)
        self._by_width: dict[int, list[WeightSource]] = defaultdict(list)
        self.add(sources)

    def add(self, sources: Iterable[WeightSource]) -> None:
        for name, values in sources:
            for rows in _as_rows(values):
                self._by_size[rows.size].append(WeightSource(name, rows))
                self._by_width[rows.shape[1]].append(WeightSource(name, rows))

    def unrounded(self, name: str, held: Tensor, leeway: Tensor) -> Unrounded:
        values = held.values().astype(np.float32)
        peak = np.abs(values).max(initial=0)
        # Folding a norm into a bias rounds terms that may be as large as any of its values.
        slack = leeway.values() * TIE + MADE_ROUNDINGS * SINGLE * peak
        in_floats = ROUNDINGS * roundoff(held.dtype) + self._roundoff
        rounded = _Rounded(values, np.asarray(slack + in_floats * (np.abs(values) + slack)))

        alike = sorted(self._by_size[values.size], key=lambda source: rounded.rank(source, name))
        for source in alike:
            if rounded.may_fit(source.values) and not rounded.misfits(source.values):
                return Unrounded(Tensor.of(source.values.reshape(values.shape)), source.name)
        pieced = self._from_pieces(rounded)
        if pieced.values is None and alike and rounded.is_near(alike[0].values):
            return Unrounded(None, alike[0].name, rounded.misfits(alike[0].values))
        return pieced

    def _from_pieces(self, rounded: _Rounded) -> Unrounded:
        """As when projections were fused or split, gates reordered or a table cut short."""
        best = Unrounded(None)
        pieced = np.empty_like(rounded.values)
        views = map(_as_rows, (rounded.values, rounded.leeway, pieced))
        for rows, leeway, filled in zip(*views):
            source, done = _fill(_Rounded(rows, leeway), self._by_width[rows.shape[1]], filled)
            if done == len(rows):
                return Unrounded(Tensor.of(pieced), source)
            if 2 * done > len(rows):
                best = Unrounded(None, source, filled[done:].size)
        return best


class _Rounded(NamedTuple):
    values: Array
    leeway: Array

    def _sketch(self, values: Array) -> Array:
        return np.asarray(values.flat[np.linspace(0, values.size - 1, SKETCH).astype(int)])

    def rank(self, source: WeightSource, name: str) -> tuple[bool, float]:
        """Two gains may both lie within a step of 1, and then only the name tells them apart."""
        is_its_namesake = name.endswith(source.name) and self.may_fit(source.values)
        gaps = self._sketch(source.values) - self._sketch(self.values)
        return not is_its_namesake, float(np.nan_to_num(np.abs(gaps).max(), nan=np.inf))

    def may_fit(self, source: Array) -> bool:
        gaps = np.abs(self._sketch(source) - self._sketch(self.values))
        return bool((gaps <= self._sketch(self.leeway)).all())

    def misfits(self, source: Array) -> int:
        fits = np.abs(source.reshape(self.values.shape) - self.values) <= self.leeway
        return int(fits.size - np.count_nonzero(fits))

    def is_near(self, source: Array) -> bool:
        """A constant that an exporter computed may be near a short weight by chance."""
        gap = np.square(source.reshape(self.values.shape) - self.values, dtype=np.float64).sum()
        is_long = self.values.size >= LEAST_RUN
        return is_long and bool(gap < SAME_ROW * np.square(source, dtype=np.float64).sum())


def _fill(rounded: _Rounded, offered: list[WeightSource], filled: Array) -> tuple[str | None, int]:
    """Fills it with runs of the sources' rows. It gives the first source, and how far it came."""
    first_source, done = None, 0
    for _ in range(MAX_RUNS):
        rest = _Rounded(rounded.values[done:], rounded.leeway[done:])
        runs = [run for source in offered for run in _runs(rest, source)]
        if not runs:
            break
        name, rows = max(runs, key=lambda run: len(run.values))
        filled[done : done + len(rows)] = rows
        first_source, done = first_source or name, done + len(rows)
        if done == len(filled):
            break
    return first_source, done


def _runs(rounded: _Rounded, source: WeightSource) -> Iterator[WeightSource]:
    """The stretches of a source's rows that the first rows of `rounded` are roundings of."""
    rows, width = source.values, source.values.shape[1]
    least = min(-(-LEAST_RUN // width), len(rounded.values))
    starts = np.arange(max(len(rows) - least + 1, 0))
    for row in range(least):
        gaps = np.abs(rows[starts + row, :SKETCH] - rounded.values[row, :SKETCH])
        starts = starts[(gaps <= rounded.leeway[row, :SKETCH]).all(axis=1)]
    for start in starts[:MAX_RUNS]:
        run = rows[start : start + len(rounded.values)]
        fits = (np.abs(run - rounded.values[: len(run)]) <= rounded.leeway[: len(run)]).all(axis=1)
        length = len(run) if fits.all() else int(fits.argmin())
        if length >= least:
            yield WeightSource(source.name, run[:length])


def _as_rows(values: Array) -> list[Array]:
    """Each way in which it is a matrix. They are views, if `values` lies in order."""
    if values.ndim < 2:
        return [values.reshape(-1, 1)]
    by_first = values.reshape(len(values), -1)
    ways = [by_first, by_first.T]
    if values.ndim > 2:
        ways.append(values.reshape(-1, values.shape[-1]))
    return ways


def weights_of(reference: Model, calls: Sequence[str]) -> Iterator[WeightSource]:
    """Also as an exporter leaves them, with a weight norm or a batch norm folded in.

    `calls` are its layers as they return, if that is known.
    """
    by_layer: dict[str, dict[str, WeightSource]] = {}
    norms: dict[str, Unit] = {}
    for unit in units_of(reference.backend, reference.layers()):
        by_role = _values_of(unit, reference)
        yield from by_role.values()
        if "kernel" in by_role or unit.kind == "batch-norm":
            by_layer[unit.layer.path] = by_role
        if unit.kind == "batch-norm":
            norms[unit.layer.path] = unit
    in_order = [path for path in calls if path in by_layer] or list(by_layer)
    for before, path in dict.fromkeys(pairwise(in_order)):
        if path in norms and "kernel" in by_layer[before]:
            yield from _folded(by_layer[before], by_layer[path], _epsilon_of(norms[path].layer))


def _epsilon_of(norm: Layer) -> float:
    stated = (value for name, value in norm.settings.items() if name in ("eps", "epsilon"))
    return float(next(stated, 0))


def _values_of(unit: Unit, model: Model) -> dict[str, WeightSource]:
    by_role = {}
    for role, slot in unit.slots.items():
        if kind_of(slot.weight.dtype) != "float" or not slot.weight.size:
            continue
        try:
            values = slot.term.values(lambda name: model.read(name).values())
        except Offloaded:
            continue
        by_role[role] = WeightSource(slot.weight.name, np.asarray(values, np.float32))
    if "gain" in by_role and "kernel" in by_role:
        (name, direction), gain = by_role["kernel"], by_role["gain"].values
        summed = tuple(axis for axis, length in enumerate(gain.shape) if length == 1) or None
        length = np.sqrt(np.square(direction).sum(summed, keepdims=True))
        by_role["kernel"] = WeightSource(name, direction * (gain / length))
    return by_role


def _folded(
    layer: Mapping[str, WeightSource], norm: Mapping[str, WeightSource], epsilon: float
) -> Iterator[WeightSource]:
    def part(of: Mapping[str, WeightSource], role: str, default: float) -> Array:
        return of[role].values if role in of else np.array(default, np.float32)

    name, kernel = layer["kernel"]
    factor = part(norm, "scale", 1) / np.sqrt(part(norm, "variance", 1) + np.float32(epsilon))
    # A transposed convolution has its outputs on the second axis.
    for axis in range(min(kernel.ndim, 2)):
        if factor.shape == (kernel.shape[axis],):
            yield WeightSource(name, kernel * factor.reshape(-1, *[1] * (kernel.ndim - axis - 1)))
    if part(layer, "bias", 0).shape in ((), factor.shape):
        bias = (part(layer, "bias", 0) - part(norm, "mean", 0)) * factor + part(norm, "bias", 0)
        yield WeightSource(next(iter(norm.values())).name, bias)
