"""Both models' layers as parts to pair, each with the moment at which a run reaches it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from ..backends.layout import Unit, units_of
from ..core.modules import Layer, Weight, ancestors
from ..core.names import pattern, words
from ..core.trace import Call, Trace
from ..weights.links import folded, view_of
from ..weights.live import Live
from ..weights.terms import Term

# These may be split, fused or reshaped into one another.
MATRICES = ("dense", "conv", "conv-transpose", "embedding")
# A layer that runs more often is a recurrent cell, whose later calls say nothing new.
MAX_CALLS = 64


@dataclass(frozen=True, eq=False)
class Part:
    """A unit, or one member of a stack of them, with each role's view of its weights."""

    unit: Unit
    roles: Mapping[str, Term]
    module: str  # the nearest that a run calls: its own layer, or else it is hidden in that
    call: Call | None = None  # of the source
    member: int | None = None
    count: int = 0  # of the members, if its weights are stacked on their first axis
    scanned: bool = False  # each call of its layer takes the next member

    @property
    def name(self) -> str:
        return self.unit.name

    @property
    def kind(self) -> str:
        return self.unit.kind

    @property
    def hidden(self) -> bool:
        return self.module != self.unit.layer.path or self.kind == "other"

    @property
    def main(self) -> Term:
        return next(iter(self.roles.values()))

    @property
    def time(self) -> int:
        return self.call.time if self.call else 0

    @cached_property
    def pattern(self) -> tuple[str, tuple[int, ...]]:
        """Equal for its siblings in the other blocks. Within one, `w1` is not `w2`."""
        head, _, leaf = self.unit.alias.rpartition(".")
        counted = pattern(head) == head and ("_" in leaf or leaf.isdigit())
        return f"{pattern(head)}.{pattern(leaf) if counted else leaf}", self.main.shape

    @cached_property
    def words(self) -> frozenset[str]:
        return words(".".join(self.unit.alias.split(".")[-2:]))

    @cached_property
    def kernel(self) -> Term:
        return folded(self.main, self.roles["gain"]) if "gain" in self.roles else self.main

    @cached_property
    def matrices(self) -> list[Term]:
        """The ways to read it with its outputs on the first axis, the usual one first."""
        kernel = self.main if "gain" in self.roles and self.call is None else self.kernel
        if self.kind == "conv" and "gain" not in self.roles:  # over patches, it is a dense layer
            last = kernel.transpose(0, *range(2, kernel.ndim), 1)
            return [kernel, kernel.reshape(len(kernel), -1), last.reshape(len(kernel), -1)]
        if self.kind in MATRICES:
            return [kernel]
        if self.kind != "other" or not 2 <= kernel.ndim <= 4:
            return []
        found = []
        for size in (1, 2)[: kernel.ndim - 1]:
            for read in itertools.combinations(range(kernel.ndim)[::-1], size):
                outs = [axis for axis in range(kernel.ndim) if axis not in read]
                turned = kernel.transpose(*outs, *sorted(read))
                found.append(turned.reshape(-1, math.prod(turned.shape[-size:])))
        return found


def source_parts(model: Live, trace: Trace) -> list[Part]:
    """One for each call, in the order of the run."""
    parts = []
    for part in _parts(model, {path: len(calls) for path, calls in trace.calls.items()}):
        calls: list[Call | None] = [*trace.calls[part.module][:MAX_CALLS]] or [None]
        if part.scanned:
            parts += [replace(member_of(part, n), call=call) for n, call in enumerate(calls)]
            continue
        parts += [replace(part, call=call) for call in calls]
        parts += [replace(member_of(part, n), call=calls[0]) for n in range(part.count)]
    return sorted(parts, key=lambda part: part.time)


def target_parts(model: Live, calls: Mapping[str, int]) -> list[Part]:
    return [member_of(p, None) if p.scanned else p for p in _parts(model, calls)]


def member_of(part: Part, index: int | None) -> Part:
    """With no index, its views are of a weight that has one member's shape."""

    def stored(weight: Weight) -> Term:
        shape = weight.shape if part.scanned else weight.shape[1:]
        if index is None:
            return Term.read(weight.name, shape)
        return Term.read(weight.name, (part.count, *shape))[index]

    roles = {role: view_of(slot, stored(slot.weight)) for role, slot in part.unit.slots.items()}
    return replace(part, roles=roles, member=index)


def _parts(model: Live, calls: Mapping[str, int]) -> Iterator[Part]:
    scans = {layer.path: n for layer in model.layers if (n := _scanned(layer, calls))}
    layers = [_one_member(layer) if layer.path in scans else layer for layer in model.layers]
    for unit in units_of(model.model.backend, layers):
        layer, shape = unit.layer, unit.main.weight.shape
        roles = {role: view_of(slot) for role, slot in unit.slots.items()}
        module = next((path for path in ancestors(layer.path) if calls.get(path)), "")
        experts = any(
            w.shape[:1] == shape[:1] and min(w.shape) > 1
            for w in layer.weights
            if len(w.shape) == 3
        )
        stacked = shape[0] if unit.kind == "other" and len(shape) > 1 and experts else 0
        yield Part(
            unit, roles, module, count=scans.get(layer.path, stacked), scanned=layer.path in scans
        )


def _scanned(layer: Layer, calls: Mapping[str, int]) -> int:
    """As many calls as each of its weights has along an axis that such a layer lacks."""
    count, ranks = calls.get(layer.path, 0), [len(weight.shape) for weight in layer.weights]
    stacked = count > 1 and ranks and all(w.shape[:1] == (count,) for w in layer.weights)
    usual = {"dense": 2, "embedding": 2, "norm": 1}.get(layer.kind, 1)
    return count if stacked and min(ranks) > 1 and max(ranks) > usual else 0


def _one_member(layer: Layer) -> Layer:
    return replace(layer, weights=tuple(replace(w, shape=w.shape[1:]) for w in layer.weights))
