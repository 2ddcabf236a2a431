"""The samples of all that one side computed, to ask whether it ever had some numbers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..backends.sketches import KEPT
from ..core.tensors import Array

# Of a result's sample, these are looked up: its very largest, and others evenly spread.
LARGEST, SPREAD = 32, 96
# Fewer numbers than this may all be found by chance.
FEWEST = 4
# A fused tensor holds several of the other side's, such as Q, K and V.
MAX_PARTS = 4
# A further part must add this share of the numbers, which no stranger has by chance.
LEAST_PART = 1 / 8
# A number that is moved by this many tolerances is another, and shows what chance alone finds.
OFF_TARGET = 3
# A result holds the numbers only if it has this many times as many of them as of the moved ones.
OVER_CHANCE = 3


class Found(NamedTuple):
    share: float  # of the numbers that were looked up
    steps: tuple[int, ...] = ()  # those that hold them
    distance: float = 0.0  # the typical one, in tolerances


class _Hits(NamedTuple):
    """One element for each number of the pool that is near to one that was looked up."""

    query: Array
    owner: Array
    distance: Array


class Pool:
    def __init__(
        self, samples: Mapping[int, Array], loops: Iterable[Sequence[int]], tolerance: float
    ) -> None:
        """`samples` are by step. The steps of a loop may be one result on the other side."""
        self._tolerance = tolerance
        # By owner. Of two that hold the same numbers the first is taken, so the narrower ones lead:
        # a step before its loop, and a slice before the earlier step that it was cut from.
        self._steps: list[tuple[int, ...]] = [(step,) for step in sorted(samples, reverse=True)]
        self._steps += sorted(map(tuple, loops), key=lambda loop: (len(loop), -loop[0]))
        self._owners_of: dict[int, list[int]] = defaultdict(list)
        for owner, steps in enumerate(self._steps):
            for step in steps:
                self._owners_of[step].append(owner)
        owned = [merged([samples[step] for step in steps]) for steps in self._steps]
        # Below its least number, a full sample says nothing.
        self._floors = np.array([sample[0] if len(sample) else 0.0 for sample in owned])
        numbers = np.concatenate([np.empty(0), *owned])
        owners = np.repeat(np.arange(len(owned)), [len(sample) for sample in owned])
        order = np.argsort(numbers)
        self._numbers, self._owners = numbers[order], owners[order]
        self._is_cut = np.array([len(sample) >= KEPT // 2 for sample in owned], bool)

    def find(self, sample: Array) -> Found | None:
        """None if the sample has too few numbers to tell by."""
        queries, reach = self._queries(sample)
        if len(queries) < FEWEST:
            return None
        hits = self._hits(queries, reach)
        by_chance = self._counts(self._hits(queries + OFF_TARGET * reach, reach))
        is_found = np.zeros(len(queries), bool)
        counts_at_all = np.ones(len(queries), bool)
        steps: list[int] = []
        distances = []
        for _ in range(MAX_PARTS):
            fresh = ~is_found[hits.query]
            counts = self._counts(_Hits(*(column[fresh] for column in hits)))
            counts[counts < OVER_CHANCE * by_chance] = 0
            counts[counts < self._fewest_to_add(steps, len(queries))] = 0
            if not counts.any():
                break
            owner = int(counts.argmax())
            is_found[hits.query[hits.owner == owner]] = True
            distances.append(np.median(hits.distance[hits.owner == owner]))
            steps += self._steps[owner]
            if self._is_cut[owner]:
                counts_at_all &= queries + reach >= self._floors[owner]
        if not steps:
            return Found(0.0)
        share = float(is_found[counts_at_all].mean())
        return Found(share, tuple(dict.fromkeys(steps)), float(max(distances)))

    def _fewest_to_add(self, holders: list[int], looked_up: int) -> Array:
        """For each owner, how many numbers make it a further part."""
        if not holders:
            return np.full(len(self._steps), FEWEST)
        fewest = np.full(len(self._steps), max(FEWEST, LEAST_PART * looked_up))
        # The other calls of a holder's loop are no strangers, as the tokens after a prompt.
        fewest[self._owners_of[holders[0]]] = FEWEST
        return fewest

    def _queries(self, sample: Array) -> tuple[Array, Array]:
        """The numbers to look up, and how far from each its equal may lie."""
        if len(sample) < FEWEST:
            return sample, sample
        # Rounding is relative to the terms of a sum, so a small result gets a typical one's room.
        reach = self._tolerance * np.maximum(sample, sample[len(sample) // 2])
        # Numbers that crowd together, as those of a saturated tanh do, tell nothing apart.
        stands_out = np.diff(sample, append=np.inf) > 2 * OFF_TARGET * reach
        chosen = np.flatnonzero(stands_out)
        if len(chosen) > LARGEST + SPREAD:
            spread = np.linspace(0, len(chosen) - LARGEST - 1, SPREAD).astype(int)
            chosen = np.concatenate([chosen[spread], chosen[-LARGEST:]])
        return sample[chosen], reach[chosen]

    def _hits(self, queries: Array, reach: Array) -> _Hits:
        starts = np.searchsorted(self._numbers, queries - reach)
        lengths = np.searchsorted(self._numbers, queries + reach) - starts
        query = np.repeat(np.arange(len(queries)), lengths)
        within = np.arange(len(query)) - np.repeat(lengths.cumsum() - lengths, lengths)
        places = starts[query] + within
        distance = np.abs(self._numbers[places] - queries[query]) / reach[query]
        return _Hits(query, self._owners[places], distance)

    def _counts(self, hits: _Hits) -> Array:
        """For each owner, how many of the numbers it has."""
        owners = len(self._steps)
        each_once = np.unique(hits.query * owners + hits.owner)
        return np.bincount(each_once % max(owners, 1), minlength=owners)


def merged(samples: list[Array]) -> Array:
    """The sample that these results would have as one tensor."""
    return samples[0] if len(samples) == 1 else np.unique(np.concatenate(samples))[-KEPT:]


def loops_among(keys: Mapping[int, object]) -> list[tuple[int, ...]]:
    """The steps that share a key with others."""
    by_key = defaultdict(list)
    for step, key in keys.items():
        by_key[key].append(step)
    return [tuple(steps) for steps in by_key.values() if len(steps) > 1]
