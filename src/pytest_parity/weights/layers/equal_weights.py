"""Which weights of two models hold the same values, whatever their names and layouts."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from ...core.fingerprints import MODULUS
from ...core.modules import Inventory, Weight, size_of
from ...core.names import families

# Q, K and V make three, and an LSTM's gates four.
MAX_FUSED = 4
# An expert has a few weights. Under a prefix with more kinds than this, none are fused.
MAX_KINDS = 8

_Run = tuple[str, ...]  # the name of a weight, or those of several that a port might fuse


def equal_weights(reference: Inventory, candidate: Inventory) -> dict[str, set[str]]:
    """For each weight of the candidate that has any: the reference's that hold its values."""
    equals: dict[str, set[str]] = defaultdict(set)
    ref, cand = _runs_by_content(reference), _runs_by_content(candidate)
    for content in ref.keys() & cand.keys():
        ref_singles, cand_singles = _singles(ref[content]), _singles(cand[content])
        # Two runs of weights match whenever their members do, which says nothing new.
        if not ref_singles and not cand_singles:
            continue
        ref_names = set(itertools.chain.from_iterable(ref_singles or ref[content]))
        for name in itertools.chain.from_iterable(cand_singles or cand[content]):
            equals[name] |= ref_names
    return dict(equals)


def _singles(runs: list[_Run]) -> list[_Run]:
    return [run for run in runs if len(run) == 1]


def _runs_by_content(inventory: Inventory) -> dict[tuple[int, int], list[_Run]]:
    """By size and fingerprint. That of a fused weight is the sum of its parts'."""
    runs = defaultdict(list)
    for weights in _fusable_series(inventory):
        for start in range(len(weights)):
            for stop in range(start + 1, min(start + MAX_FUSED, len(weights)) + 1):
                run = weights[start:stop]
                total = sum(inventory.fingerprints[weight.name] for weight in run) % MODULUS
                runs[size_of(run), total].append(tuple(weight.name for weight in run))
    return runs


def _fusable_series(inventory: Inventory) -> Iterator[list[Weight]]:
    """Lists in which neighbours might be fused: of one role across layers, or within a layer."""
    by_role = defaultdict(list)
    for weight in inventory.weights:
        by_role[weight.role, len(weight.shape)].append(weight)
    yield from by_role.values()
    for layer in inventory.layers:
        floats = [weight for weight in layer.weights if weight.name in inventory.fingerprints]
        for rank in (1, 2):
            alike = [weight for weight in floats if len(weight.shape) == rank]
            if len(alike) > 1:
                yield alike


class StackedWeights(NamedTuple):
    """Weights that one side stacks under a single name and the other keeps apart, as experts'."""

    ref: tuple[str, ...]
    cand: tuple[str, ...]


def stacks(reference: Inventory, candidate: Inventory) -> list[StackedWeights]:
    return [
        *(StackedWeights((stack,), members) for stack, members in _stacked(reference, candidate)),
        *(StackedWeights(members, (stack,)) for stack, members in _stacked(candidate, reference)),
    ]


def equal_or_stacked(reference: Inventory, candidate: Inventory) -> dict[str, set[str]]:
    """As `equal_weights`, and with those that only one side stacks."""
    sources = equal_weights(reference, candidate)
    for stack in stacks(reference, candidate):
        for name in stack.cand:
            sources.setdefault(name, set(stack.ref))
    return sources


def _stacked(whole: Inventory, apart: Inventory) -> Iterator[tuple[str, tuple[str, ...]]]:
    by_content = {
        (weight.size, whole.fingerprints[weight.name]): weight.name
        for weight in whole.weights
        if len(weight.shape) > 1 and whole.fingerprints[weight.name]
    }
    sizes = {weight.name: weight.size for weight in apart.weights}
    for members in _families(list(sizes)):
        size = sum(sizes[name] for name in members)
        total = sum(apart.fingerprints[name] for name in members) % MODULUS
        if (size, total) in by_content:
            yield by_content[size, total], members


def _families(names: list[str]) -> Iterator[tuple[str, ...]]:
    """Names that differ in one number, and two such sets together, as a fused gate has them."""
    for kinds in families(names):
        yield from kinds
        if len(kinds) <= MAX_KINDS:
            yield from (a + b for a, b in itertools.combinations(kinds, 2))
