"""Where the numbers in names say that a renamed tensor belongs, whatever the words around them.

Each function gives wishes: for a pair out of line, the pair whose right side it should have.
"""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from itertools import combinations, product
from typing import NamedTuple, TypeVar

from ...core.names import numbers, pattern
from ...formats.checkpoint import Entry
from .pairs import ENDS, TensorPair

Wishes = dict[int, list[int]]
_Key = tuple[float, ...]
_Vote = TypeVar("_Vote")

# Tensors of one shape in one block are few. Each is weighed against all the others.
MAX_SIBLINGS = 64
# Keras and Haiku count dense, dense_1, dense_2, so a name with no counter is of the same series.
_COUNTER = re.compile(r"_\d+(?=[./]|$)")


def out_of_order(pairs: Mapping[int, TensorPair]) -> Wishes:
    """An offset, a stride, a flat count and a split into stages all keep a series in its order."""
    kinds: dict[Hashable, dict[int, TensorPair]] = defaultdict(dict)
    for index, pair in pairs.items():
        kinds[_series(pair.left), _series(pair.right)][index] = pair
    wishes: Wishes = {}
    for kind in kinds.values():
        moves = _in_order(kind)
        if moves is not None:
            wishes |= moves
            continue
        # One number may follow an order of its own, as in w1, w3, w2, while the others keep theirs.
        for line in _lines(kind):
            if not wishes.keys() & line:
                wishes |= _in_order(line) or {}
    return wishes


def _series(entry: Entry) -> tuple[str, str]:
    return pattern(_COUNTER.sub("", entry.name)), entry.part


def _in_order(pairs: Mapping[int, TensorPair]) -> Wishes | None:
    """The fewest moves that put both sides in one order, or None if the shapes allow none."""
    left_orders = _orders({index: pair.left.name for index, pair in pairs.items()})
    right_orders = _orders({index: pair.right.name for index, pair in pairs.items()})
    possible = []
    for left, right in product(left_orders, right_orders):
        if all(pairs[a].left.shape == pairs[b].left.shape for a, b in zip(left, right)):
            possible.append({a: [b] for a, b in zip(left, right) if a != b})
    return min(possible, key=len, default=None)


def _orders(names: Mapping[int, str]) -> Iterator[list[int]]:
    """Each order in which these layers might run."""
    keys, labels = _columns(names)
    yield sorted(keys, key=keys.__getitem__)
    for label in labels:  # convs1.0, convs2.0, convs1.1: two lists that take turns
        yield sorted(keys, key=lambda i: (keys[i][:label] + keys[i][label + 1 :], keys[i]))
    # norm_1, norm_2, norm: a name with no counter may also be the last
    yield sorted(keys, key=lambda i: [math.inf if n < 0 else n for n in keys[i]])


def _columns(names: Mapping[int, str]) -> tuple[dict[int, _Key], list[int]]:
    """The numbers of each name, with -1 for a missing one, and the columns that end a word."""
    keys: dict[int, _Key] = dict.fromkeys(names, ())
    labels: list[int] = []
    width = 0
    for parts in zip(*(re.split(r"[./]", name) for name in names.values())):
        count = max(len(numbers(part)) for part in parts)
        for index, part in zip(names, parts):
            keys[index] += (*numbers(part), *[-1] * count)[:count]
        if len(set(parts)) > 1 and not parts[0].isdigit():
            labels += range(width, width + count)
        width += count
    return keys, labels


def _lines(pairs: Mapping[int, TensorPair]) -> Iterable[dict[int, TensorPair]]:
    """The sets of pairs whose names, on one side, differ in one number only."""
    lines: dict[Hashable, dict[int, TensorPair]] = defaultdict(dict)
    for end in ENDS:
        keys, _ = _columns({index: pair.at(end).name for index, pair in pairs.items()})
        for index, key in keys.items():
            for column in range(len(key)):
                lines[end, key[:column], key[column + 1 :]][index] = pairs[index]
    return (line for line in lines.values() if len(line) > 1)


def unlike_the_rest(pairs: Mapping[int, TensorPair], voters: Collection[int]) -> Wishes:
    """A tensor belongs in the block that most of its own went to, named as in most other blocks."""
    left = _addresses({index: pair.left for index, pair in pairs.items()})
    right = _addresses({index: pair.right for index, pair in pairs.items()})
    placed = [index for index in left if index in right]
    voting = [index for index in placed if index in voters]
    new_blocks = _majorities((left[index].block, right[index].block) for index in voting)
    new_roles = _majorities((left[index].kind, right[index].role) for index in voting)
    holders = {(right[index], pairs[index].left.shape): index for index in placed}
    wishes = {}
    for index in placed:
        home = _Address(new_blocks.get(left[index].block, ""), new_roles.get(left[index].kind, ""))
        holder = holders.get((home, pairs[index].left.shape), index)
        if holder != index:
            wishes[index] = [holder]
    return wishes


def exchanged_in_a_block(pairs: Mapping[int, TensorPair]) -> Wishes:
    """Two tensors of a block whose new names stand the other way round in most blocks."""
    addresses = _addresses({index: pair.left for index, pair in pairs.items()})
    series = {index: _series(pairs[index].right) for index in addresses}
    counts = {index: numbers(pairs[index].right.name) for index in addresses}

    def standing(a: int, b: int) -> Hashable:
        """How their new names stand to each other."""
        return series[a], series[b], series[a] == series[b] and counts[a] < counts[b]

    def roles(a: int, b: int) -> Hashable:
        return addresses[a].kind, addresses[b].role

    siblings = {(a, b): roles(a, b) for a, b in _siblings(pairs, addresses)}
    usual = _majorities((key, standing(*two)) for two, key in siblings.items())
    odd = [two for two, key in siblings.items() if standing(*two) != usual.get(key)]
    # The farthest apart come first, since an exchange also passes whatever lies between.
    odd.sort(key=lambda two: -abs(sum(counts[two[0]]) - sum(counts[two[1]])))
    wishes: Wishes = {}
    for a, b in odd:
        if standing(b, a) == usual.get(siblings[a, b]) and not wishes.keys() & {a, b}:
            wishes |= {a: [b], b: [a]}
    return wishes


class _Address(NamedTuple):
    """A name, cut after its first number that varies: `layers.3` and `.norm2.weight`."""

    block: str
    role: str

    @property
    def kind(self) -> tuple[str, str]:
        """The role in one list of blocks. The encoder's norm2 need not be the decoder's."""
        return pattern(self.block), self.role


def _siblings(
    pairs: Mapping[int, TensorPair], addresses: Mapping[int, _Address]
) -> Iterator[tuple[int, int]]:
    """Every two tensors of one shape in one block."""
    blocks = defaultdict(list)
    for index in sorted(addresses, key=addresses.__getitem__):
        blocks[addresses[index].block, pairs[index].left.shape].append(index)
    for indices in blocks.values():
        if len(indices) <= MAX_SIBLINGS:
            yield from combinations(indices, 2)


def _addresses(entries: Mapping[int, Entry]) -> dict[int, _Address]:
    """Of those that are in a numbered block."""
    alike = defaultdict(list)
    for index, entry in entries.items():
        alike[pattern(entry.name)].append(index)
    addresses = {}
    for indices in alike.values():
        columns = zip(*(re.findall(r"\d+", entries[index].name) for index in indices))
        varying = next((n for n, column in enumerate(columns) if len(set(column)) > 1), None)
        if varying is None:
            continue
        for index in indices:
            name = entries[index].name
            cut = list(re.finditer(r"\d+", name))[varying].end()
            addresses[index] = _Address(name[:cut], name[cut:] + entries[index].part)
    return addresses


def _majorities(votes: Iterable[tuple[Hashable, _Vote]]) -> dict[Hashable, _Vote]:
    counts = Counter(votes)
    totals = Counter(key for key, _ in counts.elements())
    return {key: choice for (key, choice), count in counts.items() if 2 * count > totals[key]}
