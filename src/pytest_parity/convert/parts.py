"""Both models' layers as parts to pair, each with the moment at which a run reaches it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from ..backends.layout import Unit, WeightSlot, then, units_of
from ..core.modules import Layer, ancestors
from ..core.names import pattern, words
from ..core.terms import Term
from ..core.trace import Call, Trace
from ..weights.formulas.combined import FOLD, combined
from ..weights.live import Live
from .cells import GATES, as_dense, has_one_bias, is_written_out

# These may be split, fused or reshaped into one another.
MATRICES = ("dense", "conv", "conv-transpose", "embedding")
# A layer that runs more often is a recurrent cell, whose later calls say nothing new.
MAX_CALLS = 64
NEVER = 1 << 40  # later than any call


@dataclass(frozen=True, eq=False)
class LayerPart:
    """A unit, or one member of a stack of them, with each role's view of its weights."""

    unit: Unit
    roles: Mapping[str, Term]
    module: str  # the nearest that a run calls: its own layer, or else it is hidden in that
    of_source: bool = False
    call: Call | None = None  # of the source
    member: int | None = None
    around: tuple[Call, ...] = ()  # the calls that its own is made in, but for the model's
    count: int = 0  # of the members, if its weights are stacked on their first axis
    scanned: bool = False  # each call of its layer takes the next member
    in_a_scan: bool = False  # it is scanned, or may be the cell of a scan over time
    alone: bool = False  # its own layer is called, and has no layer with weights in it
    gates: int = 0  # how many it has the rows of, if it is half of a recurrent layer

    @property
    def name(self) -> str:
        return self.unit.name

    @property
    def identity(self) -> tuple[Unit, int | None]:
        """Equal for all the calls of one layer."""
        return self.unit, self.member

    @property
    def parent(self) -> str:
        return self.name.rpartition(".")[0]

    @property
    def kind(self) -> str:
        return self.unit.kind

    @property
    def hidden(self) -> bool:
        """Whether a run does not show its input, as it is no layer that is called."""
        return self.module != self.unit.layer.path or self.kind == "other" or self.gates > 0

    @property
    def main_role(self) -> str:
        return next(iter(self.roles))

    @property
    def main(self) -> Term:
        return self.roles[self.main_role]

    @property
    def width(self) -> int:
        """The channels of its input, for a plain layer."""
        return math.prod(self.main.shape[1:2] or self.main.shape)

    @cached_property
    def time(self) -> int:
        """A branch that never runs, such as an encoder while decoding, comes last."""
        below = self.unit.layer.path.removeprefix(self.module).split(".")
        uncalled = [step for step in below if step and not step.isdigit()]
        # A module may well read the weights of its own child, and not call that.
        if len(uncalled) > 1 and not self.module:
            return NEVER
        return self.call.time if self.call else 0

    def has_ended_by(self, time: int) -> bool:
        """Whether its module had given a result of its own by then."""
        results = self.call.exits.values() if self.call else ()
        return any(self.time <= result.index < time for result in results)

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
            if not self.of_source:
                return [kernel]
            kernel = combined(FOLD, self.roles["gain"], kernel)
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


def source_parts(model: Live, trace: Trace, target: Live) -> list[LayerPart]:
    """One for each call, in the order of the run."""
    parts = []
    counts = {path: len(calls) for path, calls in trace.calls.items()}
    for part in _parts(model, counts, target, of_source=True):
        calls: list[Call | None] = [*trace.calls[part.module][:MAX_CALLS]] or [None]
        if part.scanned:
            parts += [replace(member_of(part, n), call=call) for n, call in enumerate(calls)]
        else:
            parts += [replace(part, call=call) for call in calls]
            parts += [replace(member_of(part, n), call=calls[0]) for n in range(part.count)]
    parts = [replace(part, around=tuple(_calls_around(part, trace))) for part in parts]
    return sorted(parts, key=lambda part: part.time)


def _calls_around(part: LayerPart, trace: Trace) -> Iterator[Call]:
    for path in list(ancestors(part.module))[1:-1]:
        begun = [call for call in trace.calls[path] if call.time <= part.time]
        if begun:
            yield begun[-1]


def target_parts(model: Live, calls: Mapping[str, int], source: Live) -> list[LayerPart]:
    return list(_parts(model, calls, source, of_source=False))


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


def _parts(
    model: Live, calls: Mapping[str, int], other: Live, of_source: bool
) -> Iterator[LayerPart]:
    scanned = {layer.path for layer in model.layers if _is_scanned(layer, calls.get(layer.path, 0))}
    layers = [_one_member(layer) if layer.path in scanned else layer for layer in model.layers]
    holders = {path for layer in layers if layer.weights for path in [*ancestors(layer.path)][1:]}
    for unit, gates in _units(units_of(model.model.backend, layers), other, of_source):
        roles = {role: slot.term for role, slot in unit.slots.items()}
        module = next((path for path in ancestors(unit.layer.path) if calls.get(path)), "")
        alone = module == unit.layer.path and module not in holders
        part = LayerPart(unit, roles, module, of_source, alone=alone, gates=gates)
        if unit.layer.path in scanned:
            yield replace(part, count=calls[unit.layer.path], scanned=True, in_a_scan=True)
        else:
            in_a_scan = model.framework == "jax" and calls.get(module, 0) > 1
            yield replace(part, count=_experts(unit), in_a_scan=in_a_scan)


def _units(units: list[Unit], other: Live, of_source: bool) -> Iterator[tuple[Unit, int]]:
    """In the form that is nearest to the other model's, each with its count of gates."""
    for unit in units:
        if is_written_out(unit, other.units):
            share_biases = of_source and has_one_bias(unit, other.units)
            for half in as_dense(unit, share_biases):
                yield half, GATES[unit.kind]
        else:
            yield _pointwise_as_dense(unit), 0


def _pointwise_as_dense(unit: Unit) -> Unit:
    """A layout does this for a convolution of size 1, but not under weight norm."""
    if unit.kind != "conv" or set(unit.main.shape[2:]) != {1}:
        return unit
    slots = {
        role: then(slot, lambda term: term.reshape(term.shape[:2]))
        for role, slot in unit.slots.items()
    }
    return replace(unit, kind="dense", slots=slots)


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
