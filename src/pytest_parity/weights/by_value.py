"""Pairs tensors by their values, whatever they are called and however they are laid out.

Each tensor is read once, and leaves a small sample for each way of reading it. Samples that are
close make a pair, so a tensor is still found after a cast or some fine-tuning. The pair is then
measured in full by the caller: a sample never decides that two tensors are equal.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from ..core.layouts import conventional_orders
from ..core.names import affinity, normal, numbers, words
from ..formats.checkpoint import Entry
from ..formats.dtypes import Array, decode
from . import views
from .pairs import RESHAPED, Matching, Pair

_SAMPLE = 256
# Squared distance over summed variance: 0 for equal samples, about 1 for unrelated ones.
_CLOSE = 0.2
# Fewer values than this are close by chance too often, so they must be equal up to a bf16 cast.
_FEW, _CAST = 32, 1e-5


@dataclass(frozen=True, eq=False)
class _Reading:
    whole: Entry
    cut: views.Cut | None
    block: int
    axes: tuple[int, ...]
    sample: Array

    @property
    def effort(self) -> int:
        return 2 * (self.cut is not None) + (self.axes != tuple(sorted(self.axes)))


def by_value(left: list[Entry], right: list[Entry]) -> Matching:
    """Constant tensors are left over, since any zero bias equals any other."""
    one = _readings(left, right, permute=False)
    other = _readings(right, left, permute=True)
    close = [edge for size in one for edge in _close(one[size], other.get(size, []))]
    # Among equals (a layer and its copies), the likelier name wins.
    close.sort(
        key=lambda e: (e[0], e[1].effort + e[2].effort, *_unlikeness(e[1].whole, e[2].whole))
    )

    matching = Matching()
    claims = _Claims(), _Claims()
    for _, a, b in close:
        if claims[0].free(a) and claims[1].free(b):
            matching.pairs.append(aligned(claims[0].take(a), claims[1].take(b), b.axes))
    matching.only_left, matching.only_right = claims[0].rest(left), claims[1].rest(right)
    return matching


def aligned(left: Entry, right: Entry, axes: tuple[int, ...]) -> Pair:
    """The pair of two entries whose elements agree in order once `right` has these axes."""
    moved = [axis for axis in axes if right.shape[axis] != 1]
    how = {
        "renamed": normal(left.name) != normal(right.name),
        "split": left.part.startswith("["),
        "fused": right.part.startswith("["),
        "transposed": moved != sorted(moved),
        "reshaped": tuple(right.shape[axis] for axis in axes) != left.shape,
    }
    if how["split"] or how["fused"]:
        how["renamed"] = False
    # A reshape may split or merge axes. One that only reorders them scrambles the weight.
    one, other = [n for n in left.shape if n != 1], [right.shape[axis] for axis in moved]
    flaw = RESHAPED if one != other and sorted(one) == sorted(other) else ""
    moved_right = views.permuted(right, axes, left.shape)
    return Pair(left, moved_right, tuple(filter(how.get, how)), flaw=flaw)


class _Claims:
    """A tensor is used whole, or cut in one way with each block used once."""

    def __init__(self) -> None:
        self.taken: dict[Entry, tuple[views.Cut | None, set[int]]] = {}

    def free(self, reading: _Reading) -> bool:
        cut, used = self.taken.get(reading.whole, (reading.cut, set()))
        return cut == reading.cut and reading.block not in used

    def take(self, reading: _Reading) -> Entry:
        self.taken.setdefault(reading.whole, (reading.cut, set()))[1].add(reading.block)
        if reading.cut is None:
            return reading.whole
        return views.blocks(reading.whole, reading.cut)[reading.block]

    def rest(self, entries: list[Entry]) -> list[Entry]:
        rest = []
        for entry in entries:
            cut, used = self.taken.get(entry, (None, set()))
            parts = views.blocks(entry, cut) if cut else [entry]
            rest += [part for index, part in enumerate(parts) if index not in used]
        return rest


def _readings(
    entries: list[Entry], others: list[Entry], *, permute: bool
) -> dict[int, list[_Reading]]:
    lengths = {n for other in others for n in other.shape}
    sizes = {other.size for other in others}
    left = {n for entry in entries for n in entry.shape}
    block_sizes = {
        other.size // other.shape[axis] * n
        for other in others
        for axis, parts in views.cuts(other.shape, left)
        for n in parts
    }
    found = defaultdict(list)
    for entry in entries:
        ways: list[views.Cut | None] = [None] if entry.size in sizes | block_sizes else []
        for axis, parts in () if entry.part else views.cuts(entry.shape, lengths):
            if all(entry.size // entry.shape[axis] * n in sizes for n in parts):
                ways.append((axis, parts))
        if not ways or not entry.size:
            continue
        bits = entry.load()
        for cut in ways:
            for block, index in enumerate(views.block_indices(cut) if cut else [()]):
                part = np.asarray(bits[index])
                for axes in conventional_orders(part.ndim)[: None if permute else 1]:
                    sample = _sample(part.transpose(axes), entry.dtype)
                    if sample.min() < sample.max():
                        found[part.size].append(_Reading(entry, cut, block, axes, sample))
    return found


@lru_cache(maxsize=256)
def _places(size: int) -> Array:
    if size <= _SAMPLE:
        return np.arange(size)
    return np.random.default_rng(0).integers(0, size, _SAMPLE)


def _sample(array: Array, dtype: str = "") -> Array:
    values = decode(array.flat[_places(array.size)], dtype)
    return np.asarray(np.nan_to_num(values.real.astype(np.float64), posinf=0, neginf=0))


class _Samples:
    def __init__(self, samples: Iterable[Array]) -> None:
        self.rows = np.array(list(samples))
        with np.errstate(all="ignore"):
            self.squares, self.variances = np.square(self.rows).mean(1), self.rows.var(1)

    def distances(self, sample: Array) -> Array:
        with np.errstate(all="ignore"):
            variances = self.variances + sample.var()
            scale = self.squares + np.square(sample).mean()
            gaps = scale - 2 * (self.rows @ sample) / len(sample)
            # The product is quick but cancels, so the few that are close are done again directly.
            near = np.flatnonzero(gaps <= _CLOSE * variances + _CAST * scale)
            gaps[near] = np.square(self.rows[near] - sample).mean(1)
            return np.asarray(np.nan_to_num(np.where(gaps == 0, 0, gaps / variances), nan=np.inf))


def _limit(sample: Array) -> float:
    return _CLOSE if len(sample) >= _FEW else _CAST


def _close(
    left: list[_Reading], right: list[_Reading]
) -> Iterator[tuple[float, _Reading, _Reading]]:
    if not right:
        return
    samples = _Samples(reading.sample for reading in right)
    # Shortcuts for the common cases: plain renaming, and a cast, which keeps every sign.
    equals, signed = defaultdict(list), defaultdict(list)
    for b in right:
        equals[b.sample.tobytes()].append(b)
        signed[np.signbit(b.sample).tobytes()].append(b)
    for a in left:
        if found := [b for b in equals.get(a.sample.tobytes(), ()) if not (a.cut and b.cut)]:
            yield from ((0.0, a, b) for b in found)
            continue
        alike = [b for b in signed.get(np.signbit(a.sample).tobytes(), ()) if not (a.cut and b.cut)]
        gap = np.square(a.sample - alike[0].sample).mean() if len(alike) == 1 else math.inf
        if gap < _CAST * a.sample.var():
            yield float(gap / a.sample.var() / 2), a, alike[0]
            continue
        distances = samples.distances(a.sample)
        for index in np.flatnonzero(distances < _limit(a.sample)):
            if not (a.cut and right[index].cut):
                yield float(distances[index]), a, right[index]


def nearest(
    left: Iterable[Array], right: Iterable[Array], *, only_close: bool
) -> list[tuple[int, int]]:
    """Pairs arrays of one shape by index, the closest first, and equals in their order."""
    # A square matrix that was copied without its transpose should still find its match.
    both = [(_sample(b), _sample(b.T if b.shape == b.shape[::-1] else b)) for b in right]
    plain, turned = map(_Samples, zip(*both))
    edges = []
    for i, sample in enumerate(map(_sample, left)):
        distances = np.minimum(plain.distances(sample), turned.distances(sample))
        edges += [
            (distance if distance < _limit(sample) else math.inf, i, j)
            for j, distance in enumerate(distances)
        ]
    pairs: dict[int, int] = {}
    taken = set()
    for distance, i, j in sorted(edges):
        if i not in pairs and j not in taken and not (only_close and distance == math.inf):
            pairs[i] = j
            taken.add(j)
    return list(pairs.items())


def _unlikeness(left: Entry, right: Entry) -> tuple[bool, int]:
    return numbers(left.name) != numbers(right.name), -affinity(words(left.name), words(right.name))
