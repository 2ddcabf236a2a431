"""Renamed tensors whose values are all there, but which the renaming itself gives away."""

from __future__ import annotations

import itertools
from collections import defaultdict

from .names import affinity, numbers, pattern, words
from .pairs import Pair

# Tensors of one shape in one block are few, unless they are experts, whose names say nothing.
MAX_SIBLINGS = 16


def oddities(pairs: list[Pair]) -> dict[int, str]:
    """A status for each pair, by position, that is out of line with the others."""
    renamed = {
        index: pair
        for index, pair in enumerate(pairs)
        if not (pair.by_name or pair.left.part or pair.right.part or "tied" in pair.how)
        and len(pair.left.shape) == 2
    }
    return dict.fromkeys(_lone_transposes(renamed), "transposed") | dict.fromkeys(
        _crossed(renamed), "crossed"
    )


def _lone_transposes(pairs: dict[int, Pair]) -> list[int]:
    """Square weights that were turned where the same weight of most other layers was not."""
    kinds: dict[object, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
    for index, pair in pairs.items():
        if pair.left.shape[0] == pair.left.shape[1]:
            kind = pattern(pair.left.name), pattern(pair.right.name)
            kinds[kind]["transposed" not in pair.how].append(index)
    return [index for both in kinds.values() for index in min(both, key=len)]


def _crossed(pairs: dict[int, Pair]) -> list[int]:
    """Two weights that each went to the other's name, as a query saved as a key."""
    blocks = defaultdict(list)
    for index, pair in pairs.items():
        blocks[pair.left.shape, numbers(pair.left.name)].append(index)

    def likeness(left: int, right: int) -> int:
        return affinity(words(pairs[left].left.name), words(pairs[right].right.name))

    return [
        index
        for siblings in blocks.values()
        if len(siblings) <= MAX_SIBLINGS
        for a, b in itertools.combinations(siblings, 2)
        if likeness(a, b) > likeness(a, a) and likeness(b, a) > likeness(b, b)
        for index in (a, b)
    ]
