"""Pairs tensors by their values, whatever they are called and however they are laid out.

Each tensor is read once, and leaves a small sample for each way of reading it. Samples that are
close make a pair, so a tensor is still found after a cast or some fine-tuning. The pair is then
measured in full by the caller: a sample never decides that two tensors are equal.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...core.layouts import conventional_orders
from ...core.names import affinity, numbers, words
from ...core.tensors import Array
from ...formats.checkpoint import Entry
from .derived import Division, blocks, divisions
from .pairs import Matching, aligned
from .samples import CAST, Samples, close_within, sample_of


@dataclass(frozen=True, eq=False)
class _Reading:
    """A tensor or a block of it, with its axes in some order."""

    whole: Entry
    division: Division | None
    block: int
    axes: tuple[int, ...]
    sample: Array

    @property
    def effort(self) -> int:
        """A cut is less likely than a transpose, and that less likely than a plain copy."""
        effort = 0 if self.division is None else 2
        if self.axes != tuple(sorted(self.axes)):
            effort += 1
        return effort


class _Close(NamedTuple):
    distance: float
    left: _Reading
    right: _Reading

    def rank(self) -> tuple[float, int, bool, int]:
        """Among equals, such as a layer and its copies, the likelier name wins."""
        left, right = self.left.whole.name, self.right.whole.name
        effort = self.left.effort + self.right.effort
        has_other_numbers = numbers(left) != numbers(right)
        return self.distance, effort, has_other_numbers, -affinity(words(left), words(right))


def by_value(left: list[Entry], right: list[Entry]) -> Matching:
    """Constant tensors are left over, since any zero bias equals any other."""
    left_readings = _readings_by_size(left, right, permute=False)
    right_readings = _readings_by_size(right, left, permute=True)
    close: list[_Close] = []
    for size, readings in left_readings.items():
        if size in right_readings:
            close += _close_readings(readings, right_readings[size])

    pairs = []
    left_claims, right_claims = _Claims(), _Claims()
    for _, a, b in sorted(close, key=_Close.rank):
        if left_claims.is_free(a) and right_claims.is_free(b):
            pairs.append(aligned(left_claims.take(a), right_claims.take(b), b.axes))
    return Matching(pairs, left_claims.unclaimed(left), right_claims.unclaimed(right))


class _Claims:
    """A tensor is used whole, or cut in one way with each block used once."""

    def __init__(self) -> None:
        self._divisions: dict[Entry, Division | None] = {}
        self._used: set[tuple[Entry, int]] = set()

    def is_free(self, reading: _Reading) -> bool:
        division = self._divisions.get(reading.whole, reading.division)
        return division == reading.division and (reading.whole, reading.block) not in self._used

    def take(self, reading: _Reading) -> Entry:
        self._divisions[reading.whole] = reading.division
        self._used.add((reading.whole, reading.block))
        return _parts(reading.whole, reading.division)[reading.block]

    def unclaimed(self, entries: list[Entry]) -> list[Entry]:
        rest = []
        for entry in entries:
            parts = _parts(entry, self._divisions.get(entry))
            rest += [part for index, part in enumerate(parts) if (entry, index) not in self._used]
        return rest


def _parts(entry: Entry, division: Division | None) -> list[Entry]:
    return blocks(entry, division) if division else [entry]


def _readings_by_size(
    entries: list[Entry], others: list[Entry], *, permute: bool
) -> dict[int, list[_Reading]]:
    """Only the readings that have the size of one of the `others`, or of a block of one."""
    lengths, other_lengths = _lengths(entries), _lengths(others)
    whole_sizes = {other.size for other in others}
    any_sizes = set(whole_sizes)
    for other in others:
        for division in divisions(other.shape, lengths):
            any_sizes.update(_block_sizes(other, division))

    by_size = defaultdict(list)
    for entry in entries:
        ways: list[Division | None] = [None] if entry.size in any_sizes else []
        if not entry.part:
            ways += _divisions_into(entry, other_lengths, whole_sizes)
        if ways and entry.size:
            for size, reading in _readings(entry, ways, permute):
                by_size[size].append(reading)
    return by_size


def _lengths(entries: list[Entry]) -> set[int]:
    return {length for entry in entries for length in entry.shape}


def _block_sizes(entry: Entry, division: Division) -> list[int]:
    per_row = entry.size // entry.shape[division.axis]
    return [per_row * length for length in division.lengths]


def _divisions_into(entry: Entry, lengths: set[int], sizes: set[int]) -> list[Division]:
    possible = divisions(entry.shape, lengths)
    return [division for division in possible if sizes.issuperset(_block_sizes(entry, division))]


def _readings(
    entry: Entry, ways: list[Division | None], permute: bool
) -> Iterator[tuple[int, _Reading]]:
    """Each with its size. The tensor is loaded once for them all."""
    bits = entry.load()
    loaded = Entry(entry.name, entry.shape, entry.dtype, lambda: bits)
    for division in ways:
        for block, part in enumerate(_parts(loaded, division)):
            array = np.asarray(part.load())
            orders = conventional_orders(array.ndim)
            for axes in orders if permute else orders[:1]:
                sample = sample_of(array.transpose(axes), entry.dtype)
                if sample.min() < sample.max():
                    yield array.size, _Reading(entry, division, block, axes, sample)


def _close_readings(left: list[_Reading], right: list[_Reading]) -> Iterator[_Close]:
    samples = Samples(reading.sample for reading in right)
    # Shortcuts for the common cases: plain renaming, and a cast, which keeps every sign.
    by_bytes, by_signs = defaultdict(list), defaultdict(list)
    for b in right:
        by_bytes[b.sample.tobytes()].append(b)
        by_signs[np.signbit(b.sample).tobytes()].append(b)
    for a in left:
        equal = _pairable(a, by_bytes.get(a.sample.tobytes(), ()))
        if equal:
            yield from (_Close(0.0, a, b) for b in equal)
            continue
        cast = _as_a_cast(a, _pairable(a, by_signs.get(np.signbit(a.sample).tobytes(), ())))
        if cast:
            yield cast
            continue
        distances = samples.distances(a.sample)
        for index in np.flatnonzero(distances < close_within(a.sample)):
            if _pairable(a, [right[index]]):
                yield _Close(float(distances[index]), a, right[index])


def _pairable(reading: _Reading, others: Iterable[_Reading]) -> list[_Reading]:
    """Two blocks never pair: one side of a split or a fusion is a whole tensor."""
    return [other for other in others if not (reading.division and other.division)]


def _as_a_cast(reading: _Reading, same_signs: list[_Reading]) -> _Close | None:
    if len(same_signs) != 1:
        return None
    gap = np.square(reading.sample - same_signs[0].sample).mean()
    variance = reading.sample.var()
    if gap < CAST * variance:
        return _Close(float(gap / variance / 2), reading, same_signs[0])
    return None
