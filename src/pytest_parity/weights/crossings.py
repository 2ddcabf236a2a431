"""Renamed tensors that the renaming gives away: a query saved as a key, or one left transposed."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import combinations

from ..core.names import affinity, layer_of, normal, numbers, pattern, spelling, words
from ..formats.checkpoint import Entry
from .measures import measure
from .numbering import MAX_SIBLINGS, Wishes, exchanged_in_a_block, out_of_order, unlike_the_rest
from .pairs import RESHAPED, Matching, Pair
from .repairs import is_transposed
from .views import extent_of

# So many first values tell nearly all tensors apart, and the rest need not be read.
_HEAD = 64
# `words` leaves these out, since they do not tell layers apart. They do tell a layer's weights.
_ROLES = {"weight": "<gain>", "kernel": "<gain>", "scale": "<gain>", "bias": "<bias>"}
_INDEX = re.compile(r"(?<![A-Za-z\d])\d+")  # not the 1 of w1
INTERCHANGEABLE = "interchangeable"


def crossings(pairs: list[Pair]) -> dict[int, int]:
    """For each crossed pair, by position, the pair whose right side its name asks for."""
    names = _Names(pairs)
    crossed: dict[int, int] = {}
    for siblings in names.groups(lambda pair: numbers(pair.left.name)):
        if len(siblings) <= MAX_SIBLINGS:
            wishes = {a: names.preferred(a, siblings) for a in siblings}
            crossed.update(_cycles(wishes))
    for alike in names.groups(lambda pair: (pattern(pair.left.label), pattern(pair.right.label))):
        holders = defaultdict(list)
        for b in alike:
            holders[numbers(pairs[b].right.name), names.right[b]].append(b)
        wishes = {a: holders[numbers(pairs[a].left.name), names.right[a]] for a in alike}
        crossed.update(
            _cycles({a: b for a, b in wishes.items() if a not in b and a not in crossed})
        )
    crossed |= _misnumbered({i: p for i, p in names.pairs.items() if i not in crossed})
    return _against_the_usual(names, crossed) | crossed


def _against_the_usual(names: _Names, crossed: dict[int, int]) -> dict[int, int]:
    """Siblings that are renamed the other way round from most of their kind, as `w1` and `w3`."""
    kinds = {
        index: tuple((_INDEX.sub("#", side.name), side.part) for side in (pair.left, pair.right))
        for index, pair in names.pairs.items()
    }
    votes = Counter(kinds.values())
    found: dict[int, int] = {}
    for group in names.groups(lambda pair: numbers(pair.left.name)):
        free = [index for index in group if index not in crossed][:MAX_SIBLINGS]
        wishes = {
            a: [b for b in free if votes[kinds[a][0], kinds[b][1]] > votes[kinds[a]]] for a in free
        }
        found |= _cycles(wishes)
    return found


def _misnumbered(pairs: dict[int, Pair]) -> dict[int, int]:
    # Of several equal tensors, any may have been given any match, so they prove nothing.
    copies = _copies(pairs)

    def rings(*rules: Callable[[dict[int, Pair]], Wishes]) -> dict[int, int]:
        found: dict[int, int] = {}
        for rule in rules:
            wishes = rule({i: p for i, p in pairs.items() if i not in copies and i not in found})
            found |= _cycles({a: b for a, b in wishes.items() if a not in found})
        return found

    by_majority = partial(unlike_the_rest, pairs)
    found = rings(out_of_order, by_majority, exchanged_in_a_block)
    # One exchange can break two rules, and the wrong one would blame its neighbours too.
    other = found and rings(exchanged_in_a_block, out_of_order, by_majority)
    return other if 0 < len(other) < len(found) else found


def _copies(pairs: dict[int, Pair]) -> set[int]:
    """The pairs whose left side equals that of another."""
    heads, wholes = defaultdict(list), defaultdict(list)
    for index, pair in pairs.items():
        if size := pair.left.size:
            heads[pair.left.shape, pair.left.spans()(0, min(size, _HEAD)).tobytes()].append(index)
    for head, indices in heads.items():
        for index in indices if len(indices) > 1 else ():
            wholes[head, hash(pairs[index].left.load().tobytes())].append(index)
    return {index for indices in wholes.values() if len(indices) > 1 for index in indices}


def interchangeable(pairs: list[Pair]) -> set[int]:
    """The pairs whose names would fit as well if two of them were exchanged."""
    names = _Names(pairs)
    layers = defaultdict(list)
    for pair in pairs:
        layers[layer_of(pair.left.name)].append(pair.left.shape)

    def kind(pair: Pair) -> Hashable:
        name = pair.left.name
        return numbers(name)[:1], _leaf(name), *sorted(layers[layer_of(name)])

    def fit(a: int, b: int) -> int:
        same_numbers = numbers(pairs[a].left.name) == numbers(pairs[b].right.name)
        return names.likeness(a, b) + same_numbers

    return {
        index
        for siblings in names.groups(kind)
        if len(siblings) <= MAX_SIBLINGS
        for a, b in combinations(siblings, 2)
        if fit(a, b) + fit(b, a) >= fit(a, a) + fit(b, b)
        for index in (a, b)
    }


class _Names:
    """The words of both sides of each pair that was not made by name."""

    def __init__(self, pairs: list[Pair]) -> None:
        self.pairs = {i: p for i, p in enumerate(pairs) if not (p.by_name or "tied" in p.how)}
        self.left = _words_of({index: pair.left for index, pair in self.pairs.items()})
        self.right = _words_of({index: pair.right for index, pair in self.pairs.items()})
        self._affinity = cache(affinity)  # every layer asks the same

    def groups(self, key: Callable[[Pair], Hashable]) -> Iterator[list[int]]:
        """Of pairs of one shape."""
        found = defaultdict(list)
        for index, pair in self.pairs.items():
            if pair.left.shape == pair.right.shape:
                found[pair.left.shape, key(pair)].append(index)
        return (group for group in found.values() if len(group) > 1)

    def likeness(self, left: int, right: int) -> int:
        return self._affinity(self.left[left], self.right[right])

    def preferred(self, index: int, siblings: list[int]) -> list[int]:
        """Those whose right side fits this left side better than its own does, the best first."""
        own = self.likeness(index, index)
        better = (other for other in siblings if self.likeness(index, other) > own)
        return sorted(better, key=lambda other: -self.likeness(index, other))


def _cycles(wishes: dict[int, list[int]]) -> dict[int, int]:
    """The rings in which each wishes for the next. One wish alone is a chance likeness."""
    found: dict[int, int] = {}
    pending = set(wishes)
    for start in wishes:
        path = [start] if start in pending else []
        while path:
            wanted = next((each for each in wishes[path[-1]] if each in pending), None)
            if wanted is None:
                pending.remove(path.pop())
            elif wanted in path:
                path, ring = path[: path.index(wanted)], path[path.index(wanted) :]
                found.update(zip(ring, ring[1:] + ring[:1]))
                pending.difference_update(ring)
            else:
                path.append(wanted)
    return found


def _leaf(name: str) -> str:
    return normal(name).rpartition(".")[2]


def _words_of(entries: dict[int, Entry]) -> dict[int, frozenset[str]]:
    """A block of a fused tensor has the one word that its place in the tensor stands for."""
    found, fused = {}, defaultdict(list)
    for index, entry in entries.items():
        role = _ROLES.get(_leaf(entry.name))
        found[index] = words(entry.name) | {role} if role else words(entry.name)
        if extent := extent_of(entry):
            fused[entry.name].append((extent, index))
    for name, blocks in fused.items():
        spelled, parts = spelling(name, len(blocks))
        for (_, index), part in zip(sorted(blocks), parts):
            found[index] = found[index] - spelled | {part}
    return found


def with_flaws(matching: Matching) -> Matching:
    """Marks each pair that is out of line with the others. A filter must come after this."""
    pairs = matching.pairs
    odd = dict.fromkeys(interchangeable(pairs), INTERCHANGEABLE)
    odd |= dict.fromkeys(_odd_transposes(pairs), "transposed")
    odd |= {index: pair.flaw for index, pair in enumerate(pairs) if pair.flaw}
    for index, wanted in crossings(pairs).items():
        if not measure(pairs[index].left, pairs[wanted].right).equal:  # as two zero biases are
            odd[index] = "crossed"
    return replace(matching, pairs=[replace(p, flaw=odd.get(i, "")) for i, p in enumerate(pairs)])


def conventions(pairs: list[Pair]) -> set[bool]:
    """Whether the oblong matrices are transposed. Their shapes leave no room for a mistake."""
    oblong = (pair for pair in pairs if _is_matrix(pair) and len(set(pair.left.shape)) > 1)
    return {"transposed" in pair.how for pair in oblong}


def is_square_matrix(pair: Pair) -> bool:
    return _is_matrix(pair) and len({*pair.left.shape, *(pair.right.base or pair.right).shape}) == 1


def _is_matrix(pair: Pair) -> bool:
    """An embedding table is not one: every framework keeps it by rows."""
    sides = pair.left, pair.right.base or pair.right
    flat = all(len(side.shape) == 2 and "emb" not in side.name.lower() for side in sides)
    sound = pair.flaw != RESHAPED and not pair.computed and "tied" not in pair.how
    return flat and sound and not pair.by_name


def _odd_transposes(pairs: list[Pair]) -> list[int]:
    """Square weights turned unlike the oblong ones, or else unlike those of most other layers."""
    kinds: dict[object, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
    for index, pair in enumerate(pairs):
        if is_square_matrix(pair):
            kind = pattern(pair.left.name), pattern(pair.right.name)
            kinds[kind]["transposed" not in pair.how].append(index)
    ways = conventions(pairs)
    odd = (both[True in ways] if len(ways) == 1 else min(both, key=len) for both in kinds.values())
    # A symmetric matrix fits either way.
    return [index for indices in odd for index in indices if not is_transposed(pairs[index])]
