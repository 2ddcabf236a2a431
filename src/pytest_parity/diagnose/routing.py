"""`layout` inside a segment: a call that sends the right values to the wrong places."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ..backends.programs import Edits, Op, Program
from ..core.layouts import squeezed
from ..core.tensors import Array
from ..core.trace import Activation
from .attention import FUSED, MULTI_HEAD
from .calls import RESHAPES, is_float, segment_inputs, shape_of
from .fault import Fault, Idea, Repair
from .layout import CAUSE
from .site import Site
from .words import at, place_of

# Q, K, V and one more make six pairs.
MAX_EXCHANGED = 4
# The reshapes of one attention are of fewer kinds than this.
MAX_KINDS = 4
# The last joins and splits whose parts are tried in other orders, if those are no more than three.
MAX_JOINS, MAX_SPLITS, MAX_PARTS = 3, 2, 3


# Two inputs.


def exchanged_inputs(fault: Fault) -> Iterator[Idea]:
    """Two layers that hold each other's weights each find a match, so the fault shows later."""
    site, program = fault.site, fault.program
    if site is None or program is None:
        return
    for first, second in itertools.combinations(segment_inputs(program)[:MAX_EXCHANGED], 2):
        if first.shape != second.shape:
            continue
        exchanged = {first: program.value(second), second: program.value(first)}
        trial = fault.rerun(exchanged)
        if not fault.repairs(trial):
            continue
        sources = [link.activation for link in map(site.identify, exchanged.values()) if link]
        if len(sources) < 2:
            yield Repair(trial, CAUSE, f"its two inputs of shape {first.shape} are exchanged")
            continue
        message = f"{' and '.join(map(place_of, sources))} are exchanged"
        if _come_from_alike_layers(site, sources):
            remedy = "swap the two layers' weights, or their uses"
            yield Repair(trial, "weight-permuted", f"{message}: {remedy}")
        yield Repair(trial, CAUSE, message)


def _come_from_alike_layers(site: Site, activations: list[Activation]) -> bool:
    """Whether their layers could hold each other's weights."""
    if not all(map(site.is_weighted, activations)):
        return False
    first, second = (site.modules.held[activation.tap.module] for activation in activations)
    return [weight.shape for weight in first] == [weight.shape for weight in second]


# A reshape without its transpose.


class ReshapeKind(NamedTuple):
    """The numbers of axes."""

    before: int
    after: int


def missing_transpose(fault: Fault) -> Iterator[Idea]:
    """Reshapes of one kind are changed together, as those of Q, K and V are written together."""
    kinds = _reshapes_by_kind(fault)
    for kind, reshapes in list(kinds.items())[:MAX_KINDS]:
        if kind.before >= kind.after:
            yield from _transposed_before(reshapes, kind)
            yield from _transposed_after(reshapes, kind, merges=[])
        else:
            merges = kinds.get(ReshapeKind(before=kind.after, after=kind.before), [])
            yield from _transposed_after(reshapes, kind, merges)


def _reshapes_by_kind(fault: Fault) -> dict[ReshapeKind, list[Op]]:
    """The kind that ran last comes first."""
    kinds: dict[ReshapeKind, list[Op]] = defaultdict(list)
    for op in reversed(fault.calls_named(*RESHAPES)):
        before, after = shape_of(op.inputs[0]), shape_of(op)
        if is_float(op) and squeezed(before) != squeezed(after):
            kinds[ReshapeKind(len(before), len(after))].insert(0, op)
    return kinds


def _transposed_before(reshapes: list[Op], kind: ReshapeKind) -> Iterator[Idea]:
    for axis in reversed(range(kind.before - 1)):
        edits: Edits = {op: _swapping(shape_of(op.inputs[0]), axis) for op in reshapes}
        yield _mixing(reshapes, edits, f"swap axes {axis} and {axis + 1} first")


def _transposed_after(reshapes: list[Op], kind: ReshapeKind, merges: list[Op]) -> Iterator[Idea]:
    for axis in reversed(range(kind.after - 1)):
        edits: Edits = {op: _swapping(_swapped(shape_of(op), axis), axis) for op in reshapes}
        right = _swapped(shape_of(reshapes[0]), axis)
        remedy = f"reshape to {right}, then swap axes {axis} and {axis + 1}"
        yield _mixing(reshapes, edits, remedy)
        if merges:  # heads that are split without a transpose tend to be merged without one
            back = {op: _swapping(shape_of(op.inputs[0]), axis) for op in merges}
            remedy += f", and swap them back before the merge{at(merges[0])}"
            yield _mixing(reshapes, edits | back, remedy)


def _mixing(reshapes: list[Op], edits: Edits, remedy: str) -> Repair:
    op, more = reshapes[0], len(reshapes) - 1
    first = f"the reshape of {op.inputs[0].shape} to {op.shape}{at(op)}"
    subject = f"{first} and {more} like it mix" if more else f"{first} mixes"
    return Repair(edits, CAUSE, f"{subject} axes; {remedy}")


def _swapped(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    return (*shape[:axis], shape[axis + 1], shape[axis], *shape[axis + 2 :])


def _swapping(held: tuple[int, ...], axis: int) -> Callable[[Array], Array]:
    """Reads a result as if it had the shape `held`, and swaps an axis of that with the next."""
    return lambda values: values.reshape(held).swapaxes(axis, axis + 1).reshape(values.shape)


# The axis of time in a fused call.


def other_time_axis(fault: Fault) -> Iterator[Idea]:
    """A fused call takes one axis for time, and is given a tensor that has another there."""
    program = fault.program
    if program is None:
        return
    for op in program.ops:
        batch_for_time = f"the layer{at(op)} takes the batch for time; check batch_first"
        if op.name == FUSED and len(shape_of(op)) == 4:
            message = f"{op.name}{at(op)} takes heads for time; swap axes 1 and 2 before and after"
            edits = dict.fromkeys([*op.inputs[:3], op], lambda values: values.swapaxes(1, 2))
            yield Repair(edits, CAUSE, message)
        elif op.name == MULTI_HEAD:
            yield Repair(_attention_with_axes_swapped(program, op), CAUSE, batch_for_time)
        elif op.name in ("lstm", "gru") and type(op.argument("batch_first")) is bool:
            yield Repair(_recurrence_with_other_flag(program, op), CAUSE, batch_for_time)


def _attention_with_axes_swapped(program: Program, op: Op) -> Edits:
    """This call has no flag: it always takes time first."""
    results = [item for item in program.readers(op) if item.argument("index") == 0]
    edits: Edits = dict.fromkeys(results, lambda values: values.swapaxes(0, 1))
    edits[op] = {
        op.key(name): program.value(op.argument(name)).swapaxes(0, 1)
        for name in ("query", "key", "value")
    }
    return edits


def _recurrence_with_other_flag(program: Program, op: Op) -> Edits:
    """The first states are zeros for each row, and the rows now lie along the other axis."""
    batch_first = not op.argument("batch_first")
    sequence, *rest = op.inputs
    rows = shape_of(sequence)[0 if batch_first else 1]
    edits: Edits = {}
    for state in rest:
        if state.name == "zeros":
            edits[state] = program.value(state)[:, :1].repeat(rows, axis=1)
    edits[op] = {op.key("batch_first"): batch_first}
    return edits


# The order of copies, and of parts.

# The calls that make copies, what they do, and what the reference may do instead.
_COPYING = (
    (("repeat", "tile"), "tiles", "repeats each one in place, as repeat_interleave does"),
    (("repeat_interleave",), "repeats each head in place", "tiles them, as repeat does"),
    (("expand",), "spreads its copies one way", "spreads them the other way"),
)


def inner_order(fault: Fault) -> Iterator[Idea]:
    """Copies tiled and not repeated, or the parts of a join or a split in another order."""
    program = fault.program
    if program is None:
        return
    yield from _other_order_of_copies(program)
    for op in program.named("cat", "stack")[-MAX_JOINS:]:
        yield from _joined_in_other_orders(op)
    for op in program.named("chunk", "split", "unbind")[-MAX_SPLITS:]:
        yield from _read_in_other_orders(program, op)


def _other_order_of_copies(program: Program) -> Iterator[Idea]:
    """As of grouped keys and values, which are changed together."""
    for names, cand, ref in _COPYING:
        copies = {op: _other_copies(program, op) for op in program.named(*names)}
        edits: Edits = {op: values for op, values in copies.items() if values is not None}
        if edits:
            where = at(next(iter(edits)))
            yield Repair(edits, CAUSE, f"the candidate {cand}{where}; the reference {ref}")


def _other_copies(program: Program, op: Op) -> Array | None:
    """The call's result with its copies in the other order, if it makes them along one axis."""
    before, after = shape_of(op.inputs[0]), shape_of(op)
    grown = [axis for axis, (old, new) in enumerate(zip(before, after)) if old != new]
    if len(before) != len(after) or len(grown) != 1 or not is_float(op):
        return None
    axis = grown[0]
    if op.name == "expand":
        return _spread_the_other_way(program, op, axis)
    source, count = program.value(op.inputs[0]), after[axis] // before[axis]
    if op.name == "repeat_interleave":
        return np.concatenate([source] * count, axis)
    return source.repeat(count, axis)


def _spread_the_other_way(program: Program, op: Op, axis: int) -> Array | None:
    """The new axis is merged with a neighbour next, and which neighbour decides the order."""
    shape = shape_of(op)
    merged = next((reader.shape for reader in program.readers(op) if reader.shape), None)
    if not merged or len(merged) != len(shape) - 1 or math.prod(merged) != math.prod(shape):
        return None
    with_the_one_before = axis > 0 and merged[axis - 1] != shape[axis - 1]
    neighbour = axis - 1 if with_the_one_before else axis + 1
    if neighbour == len(shape):
        return None
    return program.value(op).swapaxes(axis, neighbour).reshape(shape)


def _joined_in_other_orders(op: Op) -> Iterator[Idea]:
    parts = op.argument("tensors")
    for order in _other_orders(len(parts)):
        message = f"the parts that {op.name} joins{at(op)} must be in the order {order}"
        yield Repair({op: {op.key("tensors"): [parts[index] for index in order]}}, CAUSE, message)


def _read_in_other_orders(program: Program, op: Op) -> Iterator[Idea]:
    items = [reader for reader in program.readers(op) if reader.name == "item"]
    for order in _other_orders(len(items)):
        message = f"the parts that {op.name} gives{at(op)} must be read in the order {order}"
        edits = {
            item: {item.key("index"): items[index].argument("index")}
            for item, index in zip(items, order)
        }
        yield Repair(edits, CAUSE, message)


def _other_orders(count: int) -> list[tuple[int, ...]]:
    return list(itertools.permutations(range(count)))[1:] if count <= MAX_PARTS else []
