"""Which weights of two models hold the same values, whatever their names and layouts."""

from __future__ import annotations

from collections import defaultdict

from ..core.fingerprints import MODULUS
from ..core.modules import Inventory, Weight

# Q, K and V make three, and an LSTM's gates four.
MAX_FUSED = 4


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
