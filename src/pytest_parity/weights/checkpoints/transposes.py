"""Which way square matrices should lie, going by the oblong ones, whose shapes leave no doubt."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from ...core.names import pattern
from .pairs import RESHAPED, TensorPair


def conventions(pairs: list[TensorPair]) -> set[bool]:
    """Whether the oblong matrices are transposed: both answers if they differ, none with none."""
    oblong = (pair for pair in pairs if _is_matrix(pair) and len(set(pair.left.shape)) > 1)
    return {"transposed" in pair.how for pair in oblong}


def is_square_matrix(pair: TensorPair) -> bool:
    return _is_matrix(pair) and len({*pair.left.shape, *pair.right_as_stored.shape}) == 1


def is_transposed(pair: TensorPair) -> bool:
    """Whether a pair of square matrices would be equal if one were transposed."""
    is_square = len(pair.left.shape) == 2 and pair.left.shape == pair.left.shape[::-1]
    return is_square and np.array_equal(pair.left.values(), pair.right.values().T)


def odd_transposes(pairs: list[TensorPair]) -> list[int]:
    """Square weights turned unlike the oblong ones, or else unlike those of most other layers."""
    kinds = defaultdict(list)
    for index, pair in enumerate(pairs):
        if is_square_matrix(pair):
            kinds[pattern(pair.left.name), pattern(pair.right.name)].append(index)
    ways = conventions(pairs)
    odd = [index for indices in kinds.values() for index in _odd_ones(pairs, indices, ways)]
    # A symmetric matrix fits either way.
    return [index for index in odd if not is_transposed(pairs[index])]


def _odd_ones(pairs: list[TensorPair], indices: list[int], ways: set[bool]) -> list[int]:
    transposed = [index for index in indices if "transposed" in pairs[index].how]
    plain = [index for index in indices if "transposed" not in pairs[index].how]
    if ways == {True}:
        return plain
    if ways == {False}:
        return transposed
    return min(transposed, plain, key=len)


def _is_matrix(pair: TensorPair) -> bool:
    """Whether it is a renamed matrix, which shows how the two sides lay theirs out."""
    if pair.by_name or pair.computed or pair.flaw == RESHAPED or "tied" in pair.how:
        return False
    # An embedding table shows nothing: every framework keeps it by rows.
    entries = pair.left, pair.right_as_stored
    return all(len(entry.shape) == 2 and "emb" not in entry.name.lower() for entry in entries)
