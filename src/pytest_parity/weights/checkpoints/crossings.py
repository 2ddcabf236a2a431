"""Renamed tensors that the renaming gives away, such as a query that was saved as a key.

Values pair a misplaced tensor too, so only names can show the mistake. Pairs are known here by
their positions in a list.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Hashable, Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from itertools import combinations

from ...core.names import affinity, layer_of, numbers, pattern, spelling, words
from ...formats.checkpoint import Entry
from .derived import extent_of
from .measures import measure
from .numbering import MAX_SIBLINGS, Wishes, exchanged_in_a_block, out_of_order, unlike_the_rest
from .pairs import HEAD, Matching, TensorPair, leaf_of
from .transposes import odd_transposes

INTERCHANGEABLE = "interchangeable"
# `words` leaves these out, since they do not tell layers apart. They do tell a layer's weights.
_ROLES = {"weight": "<gain>", "kernel": "<gain>", "scale": "<gain>", "bias": "<bias>"}
_INDEX = re.compile(r"(?<![A-Za-z\d])\d+")  # not the 1 of w1

Crossed = dict[int, int]
"""For each crossed pair, the pair whose right side its name asks for."""


def with_flaws(matching: Matching) -> Matching:
    """Marks each pair that is out of line with the others. A filter must come after this."""
    pairs = matching.pairs
    flaws = dict.fromkeys(interchangeable(pairs), INTERCHANGEABLE)
    flaws |= dict.fromkeys(odd_transposes(pairs), "transposed")
    flaws |= {index: pair.flaw for index, pair in enumerate(pairs) if pair.flaw}
    for index, wanted in crossings(pairs).items():
        if not measure(pairs[index].left, pairs[wanted].right).equal:  # as two zero biases are
            flaws[index] = "crossed"
    marked = [replace(pair, flaw=flaws.get(index, "")) for index, pair in enumerate(pairs)]
    return replace(matching, pairs=marked)


def crossings(pairs: list[TensorPair]) -> Crossed:
    names = _Names(pairs)
    crossed = _by_words(names)
    crossed |= _by_block_numbers(names, crossed)
    crossed |= _misnumbered(_without(names.pairs, crossed))
    return _against_the_usual(names, crossed) | crossed


def interchangeable(pairs: list[TensorPair]) -> set[int]:
    """The pairs whose names would fit as well if two of them were exchanged."""
    names = _Names(pairs)
    shapes_in_layer = defaultdict(list)
    for pair in pairs:
        shapes_in_layer[layer_of(pair.left.name)].append(pair.left.shape)

    def kind(pair: TensorPair) -> Hashable:
        name = pair.left.name
        return numbers(name)[:1], leaf_of(name), *sorted(shapes_in_layer[layer_of(name)])

    def fit(a: int, b: int) -> int:
        has_its_numbers = numbers(pairs[a].left.name) == numbers(pairs[b].right.name)
        return names.likeness(a, b) + (1 if has_its_numbers else 0)

    doubtful = set()
    for siblings in names.groups(kind):
        if len(siblings) > MAX_SIBLINGS:
            continue
        for a, b in combinations(siblings, 2):
            if fit(a, b) + fit(b, a) >= fit(a, a) + fit(b, b):
                doubtful |= {a, b}
    return doubtful


class _Names:
    """The words of both sides of each pair that was not made by name."""

    def __init__(self, pairs: list[TensorPair]) -> None:
        self.pairs = {
            index: pair
            for index, pair in enumerate(pairs)
            if not pair.by_name and "tied" not in pair.how
        }
        self.left = _words_of({index: pair.left for index, pair in self.pairs.items()})
        self.right = _words_of({index: pair.right for index, pair in self.pairs.items()})
        self._affinity = cache(affinity)  # every layer asks the same

    def groups(self, key: Callable[[TensorPair], Hashable]) -> Iterator[list[int]]:
        """Of pairs of one shape."""
        alike = defaultdict(list)
        for index, pair in self.pairs.items():
            if pair.left.shape == pair.right.shape:
                alike[pair.left.shape, key(pair)].append(index)
        return (group for group in alike.values() if len(group) > 1)

    def siblings(self) -> Iterator[list[int]]:
        """The pairs of one shape in one block."""
        return self.groups(lambda pair: numbers(pair.left.name))

    def likeness(self, left: int, right: int) -> int:
        return self._affinity(self.left[left], self.right[right])

    def preferred(self, index: int, siblings: list[int]) -> list[int]:
        """Those whose right side fits this left side better than its own does, the best first."""
        present = self.likeness(index, index)
        better = (sibling for sibling in siblings if self.likeness(index, sibling) > present)
        return sorted(better, key=lambda sibling: -self.likeness(index, sibling))


def _words_of(entries: dict[int, Entry]) -> dict[int, frozenset[str]]:
    """A block of a fused tensor has the one word that its place in the tensor stands for."""
    by_index, fused = {}, defaultdict(list)
    for index, entry in entries.items():
        by_index[index] = words(entry.name)
        role = _ROLES.get(leaf_of(entry.name))
        if role:
            by_index[index] |= {role}
        extent = extent_of(entry)
        if extent:
            fused[entry.name].append((extent, index))
    for name, blocks in fused.items():
        of_all_blocks, in_turn = spelling(name, len(blocks))
        for (_, index), word in zip(sorted(blocks), in_turn):
            by_index[index] = (by_index[index] - of_all_blocks) | {word}
    return by_index


def _by_words(names: _Names) -> Crossed:
    """Siblings whose words fit each other's new names better, as a query's and a key's."""
    crossed: Crossed = {}
    for siblings in names.siblings():
        if len(siblings) <= MAX_SIBLINGS:
            crossed |= _rings({index: names.preferred(index, siblings) for index in siblings})
    return crossed


def _by_block_numbers(names: _Names, known: Container[int]) -> Crossed:
    """The same weight of several blocks, each under the number of another."""
    crossed: Crossed = {}
    for alike in names.groups(lambda pair: (pattern(pair.left.label), pattern(pair.right.label))):
        holders = defaultdict(list)
        for index in alike:
            holders[numbers(names.pairs[index].right.name), names.right[index]].append(index)
        wishes = {}
        for index in alike:
            with_its_numbers = holders[numbers(names.pairs[index].left.name), names.right[index]]
            if index not in with_its_numbers and index not in known:
                wishes[index] = with_its_numbers
        crossed |= _rings(wishes)
    return crossed


def _against_the_usual(names: _Names, known: Container[int]) -> Crossed:
    """Siblings that are renamed the other way round from most of their kind, as `w1` and `w3`."""
    old = {index: _kind(pair.left) for index, pair in names.pairs.items()}
    new = {index: _kind(pair.right) for index, pair in names.pairs.items()}
    votes = Counter(zip(old.values(), new.values()))
    crossed: Crossed = {}
    for siblings in names.siblings():
        free = [index for index in siblings if index not in known][:MAX_SIBLINGS]
        wishes = {}
        for a in free:
            wishes[a] = [b for b in free if votes[old[a], new[b]] > votes[old[a], new[a]]]
        crossed |= _rings(wishes)
    return crossed


def _kind(entry: Entry) -> tuple[str, str]:
    return _INDEX.sub("#", entry.name), entry.part


def _misnumbered(pairs: dict[int, TensorPair]) -> Crossed:
    # Of several equal tensors, any may have been given any match, so they prove nothing.
    distinct = _without(pairs, _copies(pairs))

    def in_turn(*rules: Callable[[dict[int, TensorPair]], Wishes]) -> Crossed:
        crossed: Crossed = {}
        for rule in rules:
            wishes = rule(_without(distinct, crossed))
            crossed |= _rings({a: wanted for a, wanted in wishes.items() if a not in crossed})
        return crossed

    by_majority = partial(unlike_the_rest, pairs)
    crossed = in_turn(out_of_order, by_majority, exchanged_in_a_block)
    if not crossed:
        return {}
    # One exchange can break two rules, and the wrong one would blame its neighbours too.
    otherwise = in_turn(exchanged_in_a_block, out_of_order, by_majority)
    return otherwise if 0 < len(otherwise) < len(crossed) else crossed


def _without(pairs: Mapping[int, TensorPair], indices: Container[int]) -> dict[int, TensorPair]:
    return {index: pair for index, pair in pairs.items() if index not in indices}


def _copies(pairs: dict[int, TensorPair]) -> set[int]:
    """The pairs whose left side equals that of another."""
    by_head = defaultdict(list)
    for index, pair in pairs.items():
        if pair.left.size:
            head = pair.left.spans()(0, min(pair.left.size, HEAD))
            by_head[pair.left.shape, head.tobytes()].append(index)
    copies: set[int] = set()
    for indices in by_head.values():
        if len(indices) > 1:
            digests = {index: hash(pairs[index].left.load().tobytes()) for index in indices}
            counts = Counter(digests.values())
            copies.update(index for index in indices if counts[digests[index]] > 1)
    return copies


def _rings(wishes: Wishes) -> Crossed:
    """The rings in which each wishes for the next. One wish alone is a chance likeness."""
    crossed: Crossed = {}
    pending = set(wishes)
    for start in wishes:
        path = [start] if start in pending else []
        while path:
            wanted = next((index for index in wishes[path[-1]] if index in pending), None)
            if wanted is None:
                pending.remove(path.pop())
            elif wanted in path:
                ring = path[path.index(wanted) :]
                del path[-len(ring) :]
                crossed.update(zip(ring, ring[1:] + ring[:1]))
                pending.difference_update(ring)
            else:
                path.append(wanted)
    return crossed
