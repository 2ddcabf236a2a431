"""Both models' layers as parts to pair, each with the moment at which a run reaches it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from ..backends.layout import Unit, WeightSlot, units_of
from ..core.modules import Layer, ancestors
from ..core.names import pattern, words
from ..core.terms import Term
from ..core.trace import Call, Trace
from ..weights.formulas.combined import FOLD, combined
from ..weights.live import Live

# These may be split, fused or reshaped into one another.
MATRICES = ("dense", "conv", "conv-transpose", "embedding")
# A layer that runs more often is a recurrent cell, whose later calls say nothing new.
MAX_CALLS = 64


@dataclass(frozen=True, eq=False)
class LayerPart:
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
    def parent(self) -> str:
        return self.name.rpartition(".")[0]

    @property
    def kind(self) -> str:
        return self.unit.kind

    @property
    def hidden(self) -> bool:
        """Whether a run does not show its input, as it is no layer that is called."""
        return self.module != self.unit.layer.path or self.kind == "other"

    @property
    def main_role(self) -> str:
        return next(iter(self.roles))

    @property
    def main(self) -> Term:
        return self.roles[self.main_role]

    @property
    def time(self) -> int:
        return self.call.time if self.call else 0

    @cached_property
    def pattern(self) -> tuple[str, tuple[int, ...]]:
        """Equal for its siblings in the other blocks. Within one, `w1` is not `w2`."""
        head, _, leaf = self.unit.alias.rpartition(".")
        is_outside_blocks = pattern(head) == head
        if is_outside_blocks and ("_" in leaf or leaf.isdigit()):  # its own number counts blocks
            leaf = pattern(leaf)
        return f"{pattern(head)}.{leaf}", self.main.shape

    @cached_property
    def words(self) -> frozenset[str]:
        return words(".".join(self.unit.alias.split(".")[-2:]))

    @cached_property
    def matrices(self) -> list[Term]:
        """The ways to read it with its outputs on the first axis, the usual one first."""
        kernel = self.main
        if "gain" in self.roles:
            # A source is read with its weight norm folded. A target is written as its direction.
            is_a_source = self.call is not None
            return [combined(FOLD, self.roles["gain"], kernel) if is_a_source else kernel]
        if self.kind == "conv":  # over patches, it is a dense layer
            channels_last = kernel.transpose(0, *range(2, kernel.ndim), 1)
            return [kernel, kernel.reshape(len(kernel), -1), channels_last.reshape(len(kernel), -1)]
        if self.kind in MATRICES:
            return [kernel]
        if self.kind == "other" and 2 <= kernel.ndim <= 4:
            return list(_as_matrices(kernel))
        return []


def _as_matrices(weight: Term) -> Iterator[Term]:
    """A bare weight has no layout, so any one or two of its axes may be its inputs."""
    axes = range(weight.ndim)
    for count in range(1, min(weight.ndim, 3)):
        for inputs in itertools.combinations(reversed(axes), count):
            outputs = [axis for axis in axes if axis not in inputs]
            width = math.prod(weight.shape[axis] for axis in inputs)
            yield weight.transpose(*outputs, *sorted(inputs)).reshape(-1, width)


def source_parts(model: Live, trace: Trace) -> list[LayerPart]:
    """One for each call, in the order of the run."""
    parts = []
    for part in _parts(model, {path: len(calls) for path, calls in trace.calls.items()}):
        calls: list[Call | None] = [*trace.calls[part.module][:MAX_CALLS]] or [None]
        if part.scanned:
            parts += [replace(member_of(part, n), call=call) for n, call in enumerate(calls)]
        else:
            parts += [replace(part, call=call) for call in calls]
            parts += [replace(member_of(part, n), call=calls[0]) for n in range(part.count)]
    return sorted(parts, key=lambda part: part.time)


def target_parts(model: Live, calls: Mapping[str, int]) -> list[LayerPart]:
    return list(_parts(model, calls))


def member_of(part: LayerPart, index: int | None) -> LayerPart:
    """With no index, its views are of a weight that has one member's shape."""

    def view(slot: WeightSlot) -> Term:
        # A scanned layer's slots are those of one member already.
        shape = slot.weight.shape if part.scanned else slot.weight.shape[1:]
        if index is None:
            stored = Term.read(slot.weight.name, shape)
        else:
            stored = Term.read(slot.weight.name, (part.count, *shape))[index]
        return slot.term.reading(lambda _: stored) if part.scanned else stored.squeeze()

    roles = {role: view(slot) for role, slot in part.unit.slots.items()}
    return replace(part, roles=roles, member=index)


def _parts(model: Live, calls: Mapping[str, int]) -> Iterator[LayerPart]:
    scanned = {layer.path for layer in model.layers if _is_scanned(layer, calls.get(layer.path, 0))}
    layers = [_one_member(layer) if layer.path in scanned else layer for layer in model.layers]
    for unit in units_of(model.model.backend, layers):
        roles = {role: slot.term for role, slot in unit.slots.items()}
        module = next((path for path in ancestors(unit.layer.path) if calls.get(path)), "")
        if unit.layer.path in scanned:
            yield LayerPart(unit, roles, module, count=calls[unit.layer.path], scanned=True)
        else:
            yield LayerPart(unit, roles, module, count=_experts(unit))


def _is_scanned(layer: Layer, calls: int) -> bool:
    """Whether it has as many calls as each of its weights has along an axis of its own."""
    if calls < 2 or not layer.weights:
        return False
    if any(weight.shape[:1] != (calls,) for weight in layer.weights):
        return False
    ranks = [len(weight.shape) for weight in layer.weights]
    usual_rank = 2 if layer.kind in ("dense", "embedding") else 1
    return min(ranks) > 1 and max(ranks) > usual_rank


def _experts(unit: Unit) -> int:
    """How many a bare weight stacks: its layer has a stack of as many matrices. Or else 0."""
    shape = unit.main.weight.shape
    if unit.kind != "other" or len(shape) < 2:
        return 0
    for weight in unit.layer.weights:
        if len(weight.shape) == 3 and weight.shape[0] == shape[0] and min(weight.shape) > 1:
            return shape[0]
    return 0


def _one_member(layer: Layer) -> Layer:
    weights = tuple(replace(weight, shape=weight.shape[1:]) for weight in layer.weights)
    return replace(layer, weights=weights)
