"""Where the numbers in names say that a renamed tensor belongs, whatever the words around them.

Each function gives wishes: for a pair out of line, the pair whose right side it should have.
"""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from itertools import combinations, product
from typing import TypeVar

from ..core.names import numbers, pattern
from ..formats.checkpoint import Entry
from .pairs import Pair

Wishes = dict[int, list[int]]
_Key = tuple[float, ...]
_Choice = TypeVar("_Choice")

# Tensors of one shape in one block are few. Each is weighed against all the others.
MAX_SIBLINGS = 64
# Keras and Haiku count dense, dense_1, dense_2, so a name with no counter is of the same series.
_COUNTER = re.compile(r"_\d+(?=[./]|$)")


def out_of_order(pairs: Mapping[int, Pair]) -> Wishes:
    """An offset, a stride, a flat count and a split into stages all keep a series in its order."""
    kinds: dict[Hashable, dict[int, Pair]] = defaultdict(dict)
    for index, pair in pairs.items():
        kinds[_series(pair.left), _series(pair.right)][index] = pair
    wishes: Wishes = {}
    for kind in kinds.values():
        if (whole := _in_order(kind)) is not None:
            wishes |= whole
            continue
        # One number may follow an order of its own, as in w1, w3, w2, while the others keep theirs.
        for line in _lines(kind):
            if not wishes.keys() & line:
                wishes |= _in_order(line) or {}
    return wishes


def _series(entry: Entry) -> tuple[str, str]:
    return pattern(_COUNTER.sub("", entry.name)), entry.part


def _in_order(pairs: Mapping[int, Pair]) -> Wishes | None:
    """The fewest moves that put both sides in one order, or None if the shapes allow none."""
    best = None
    for left, right in product(
        _orders({index: pair.left.name for index, pair in pairs.items()}),
        _orders({index: pair.right.name for index, pair in pairs.items()}),
    ):
        moves = {a: [b] for a, b in zip(left, right) if a != b}
        fit = all(pairs[a].left.shape == pairs[b].left.shape for a, (b,) in moves.items())
        if fit and (best is None or len(moves) < len(best)):
            best = moves
    return best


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


def _lines(pairs: Mapping[int, Pair]) -> Iterable[dict[int, Pair]]:
    """The sets of pairs whose names, on one side, differ in one number only."""
    lines: dict[Hashable, dict[int, Pair]] = defaultdict(dict)
    for side in ("left", "right"):
        keys, _ = _columns({index: getattr(pair, side).name for index, pair in pairs.items()})
        for index, key in keys.items():
            for column in range(len(key)):
                lines[side, key[:column], key[column + 1 :]][index] = pairs[index]
    return (line for line in lines.values() if len(line) > 1)


def unlike_the_rest(pairs: Mapping[int, Pair], voters: Collection[int]) -> Wishes:
    """A tensor belongs in the block that most of its own went to, named as in most other blocks."""
    left = _places({index: pair.left for index, pair in pairs.items()})
    right = _places({index: pair.right for index, pair in pairs.items()})
    placed = [index for index in left if index in right]
    # The encoder's norm2 need not be named as the decoder's is.
    kinds = {index: (pattern(block), role) for index, (block, role) in left.items()}
    blocks = _majorities((left[i][0], right[i][0]) for i in placed if i in voters)
    roles = _majorities((kinds[i], right[i][1]) for i in placed if i in voters)
    holders = {(*right[index], pairs[index].left.shape): index for index in placed}
    wishes = {}
    for index in placed:
        home = blocks.get(left[index][0], ""), roles.get(kinds[index], ""), pairs[index].left.shape
        if (holder := holders.get(home, index)) != index:
            wishes[index] = [holder]
    return wishes


def exchanged_in_a_block(pairs: Mapping[int, Pair]) -> Wishes:
    """Two tensors of a block whose new names stand the other way round in most blocks."""
    places = _places({index: pair.left for index, pair in pairs.items()})
    blocks = defaultdict(list)
    for index in sorted(places, key=places.__getitem__):
        blocks[places[index][0], pairs[index].left.shape].append(index)
    series = {index: _series(pairs[index].right) for index in places}
    counts = {index: numbers(pairs[index].right.name) for index in places}

    def standing(a: int, b: int) -> Hashable:
        return series[a], series[b], series[a] == series[b] and counts[a] < counts[b]

    roles = {
        (a, b): (pattern(block), places[a][1], places[b][1])
        for (block, _), siblings in blocks.items()
        if len(siblings) <= MAX_SIBLINGS
        for a, b in combinations(siblings, 2)
    }
    usual = _majorities((key, standing(*two)) for two, key in roles.items())
    odd = [(a, b) for (a, b), key in roles.items() if standing(a, b) != usual.get(key)]
    wishes: Wishes = {}
    # The farthest apart come first, since an exchange also passes whatever lies between.
    for a, b in sorted(odd, key=lambda two: -abs(sum(counts[two[0]]) - sum(counts[two[1]]))):
        if standing(b, a) == usual.get(roles[a, b]) and not wishes.keys() & {a, b}:
            wishes |= {a: [b], b: [a]}
    return wishes


def _places(entries: Mapping[int, Entry]) -> dict[int, tuple[str, str]]:
    """Each name cut after its first number that varies: the block, and the role in that block."""
    alike = defaultdict(list)
    for index, entry in entries.items():
        alike[pattern(entry.name)].append(index)
    places = {}
    for indices in alike.values():
        columns = zip(*(re.findall(r"\d+", entries[index].name) for index in indices))
        varying = next((n for n, column in enumerate(columns) if len(set(column)) > 1), None)
        if varying is None:
            continue
        for index in indices:
            name = entries[index].name
            cut = list(re.finditer(r"\d+", name))[varying].end()
            places[index] = name[:cut], name[cut:] + entries[index].part
    return places


def _majorities(votes: Iterable[tuple[Hashable, _Choice]]) -> dict[Hashable, _Choice]:
    counts = Counter(votes)
    totals = Counter(key for key, _ in counts.elements())
    return {key: choice for (key, choice), count in counts.items() if 2 * count > totals[key]}
