"""Which weights of two models hold the same values, whatever their names and layouts."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from ..core.fingerprints import MODULUS
from ..core.modules import Inventory, Weight
from ..core.names import families

# Q, K and V make three, and an LSTM's gates four.
MAX_FUSED = 4
# An expert has a few weights. Under a prefix with more kinds than this, none are fused.
MAX_KINDS = 8


def equal_weights(reference: Inventory, candidate: Inventory) -> dict[str, set[str]]:
    """For each weight of the candidate that has any: the reference's that hold its values."""
    found: dict[str, set[str]] = defaultdict(set)
    ref, cand = _groups(reference), _groups(candidate)
    for key in ref.keys() & cand.keys():
        singles = [[group for group in side[key] if len(group) == 1] for side in (ref, cand)]
        # Two runs of weights match whenever their members do, which says nothing new.
        ref_groups = singles[0] or (ref[key] if singles[1] else [])
        for cand_group in singles[1] or cand[key]:
            for ref_group in ref_groups:
                for name in cand_group:
                    found[name].update(ref_group)
    return dict(found)


def _groups(inventory: Inventory) -> dict[tuple[int, int], list[tuple[str, ...]]]:
    """Each weight, and each run of like weights that a port might fuse, by size and fingerprint."""
    alike: dict[tuple[str, int], list[Weight]] = defaultdict(list)
    for weight in inventory.weights:
        alike[weight.role, len(weight.shape)].append(weight)
    by_layer = [
        [w for w in layer.weights if len(w.shape) == rank and w.name in inventory.fingerprints]
        for layer in inventory.layers
        for rank in (1, 2)
    ]
    groups: dict[tuple[int, int], list[tuple[str, ...]]] = defaultdict(list)
    for weights in [*alike.values(), *(each for each in by_layer if len(each) > 1)]:
        for start in range(len(weights)):
            for stop in range(start + 1, min(start + MAX_FUSED, len(weights)) + 1):
                run = weights[start:stop]
                size = sum(weight.size for weight in run)
                total = sum(inventory.fingerprints[weight.name] for weight in run) % MODULUS
                groups[size, total].append(tuple(weight.name for weight in run))
    return groups


class Stack(NamedTuple):
    """Weights that one side stacks under a single name and the other keeps apart, as experts'."""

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
