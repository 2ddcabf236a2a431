"""Renamed tensors whose values are all there, but which the renaming itself gives away."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from ..core.names import pattern
from .crossings import crossings, interchangeable
from .measures import measure
from .pairs import RESHAPED, Matching, Pair
from .repairs import is_transposed

INTERCHANGEABLE = "interchangeable"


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
