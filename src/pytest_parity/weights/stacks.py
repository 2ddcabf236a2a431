"""Weights that one model stacks in one tensor and the other keeps apart, as experts' are."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from ..core.fingerprints import MODULUS
from ..core.modules import Inventory
from ..core.names import families

# An expert has a few weights. Under a prefix with more kinds than this, none are fused.
MAX_KINDS = 8


class Stack(NamedTuple):
    """Names on each side that hold the same values. One side has a single name."""

    ref: tuple[str, ...]
    cand: tuple[str, ...]


def stacks(reference: Inventory, candidate: Inventory) -> list[Stack]:
    return [
        *(Stack((one,), many) for one, many in _stacked(reference, candidate)),
        *(Stack(many, (one,)) for one, many in _stacked(candidate, reference)),
    ]


def _stacked(whole: Inventory, apart: Inventory) -> Iterator[tuple[str, tuple[str, ...]]]:
    wanted = {
        (weight.size, whole.fingerprints[weight.name]): weight.name
        for weight in whole.weights
        if len(weight.shape) > 1 and whole.fingerprints[weight.name]
    }
    sizes = {weight.name: weight.size for weight in apart.weights}
    for names in _families(list(sizes)):
        total = sum(apart.fingerprints[name] for name in names) % MODULUS
        if one := wanted.get((sum(sizes[name] for name in names), total)):
            yield one, names


def _families(names: list[str]) -> Iterator[tuple[str, ...]]:
    """Names that differ in one number, and two such sets together, as a fused gate has them."""
    for kinds in families(names):
        yield from kinds
        if len(kinds) <= MAX_KINDS:
            yield from (a + b for a, b in itertools.combinations(kinds, 2))
