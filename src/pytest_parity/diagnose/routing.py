"""`layout` inside a segment: a call that sends the right values to the wrong places."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator

import numpy as np

from ..backends.programs import Edits, Op, Program
from ..core.layouts import squeezed
from ..core.tensors import Array
from .attention import FUSED, MULTI_HEAD
from .fault import Fault, Idea, Repair
from .fitting import at, given
from .layout import CAUSE
from .site import place_of

RESHAPES = ("view", "reshape", "flatten", "unflatten", "view_as", "reshape_as")
# Q, K, V and one more make six pairs.
MAX_EXCHANGED = 4
# The reshapes of one attention are of fewer kinds than this.
MAX_KINDS = 4


def exchanged_inputs(fault: Fault) -> Iterator[Idea]:
    """Two layers that hold each other's weights each find a match, so the fault shows later."""
    site, program = fault.site, fault.program
    if site is None or program is None:
        return
    for first, second in itertools.combinations(given(program)[:MAX_EXCHANGED], 2):
        if first.shape != second.shape:
            continue
        values = program.value(first), program.value(second)
        if fault.repairs(trial := fault.rerun({first: values[1], second: values[0]})):
            links = [link for link in map(site.identify, values[::-1]) if link]
            names = " and ".join(place_of(link.activation) for link in links)
            held = (site.modules.held.get(link.activation.tap.module, ()) for link in links)
            shapes = {tuple(weight.shape for weight in weights) for weights in held}
            weighted = all(site.is_weighted(link.activation) for link in links)
            if len(links) == 2 and weighted and len(shapes) == 1:
                message = f"{names} are exchanged: swap the two layers' weights, or their uses"
                yield Repair(trial, "weight-permuted", message)
            names = names if len(links) == 2 else f"its two inputs of shape {first.shape}"
            yield Repair(trial, CAUSE, f"{names} are exchanged")


def missing_transpose(fault: Fault) -> Iterator[Idea]:
    """Reshapes of one kind are changed together, as those of Q, K and V are written together."""
    kinds: dict[tuple[int, int], list[Op]] = defaultdict(list)
    for op in fault.program.named(*RESHAPES)[::-1] if fault.program else ():
        old, new = op.inputs[0].shape or (), op.shape or ()
        if "float" in op.dtype and squeezed(old) != squeezed(new):
            kinds[len(old), len(new)].insert(0, op)
    for (before, after), ops in list(kinds.items())[:MAX_KINDS]:
        merges = kinds.get((after, before), []) if before < after else []
        for axis in reversed(range(before - 1) if before >= after else ()):
            edits: Edits = {op: _transposed(op, axis, first=True) for op in ops}
            remedy = f"swap axes {axis} and {axis + 1} first"
            yield Repair(edits, CAUSE, _mixing(ops, remedy))
        for axis in reversed(range(after - 1)):
            edits = {op: _transposed(op, axis, first=False) for op in ops}
            right = _swapped(ops[0].shape or (), axis)
            remedy = f"reshape to {right}, then swap axes {axis} and {axis + 1}"
            yield Repair(edits, CAUSE, _mixing(ops, remedy))
            if merges:  # heads that are split without a transpose tend to be merged without one
                edits |= {op: _transposed(op, axis, first=True) for op in merges}
                remedy += f", and swap them back before the merge{at(merges[0])}"
                yield Repair(edits, CAUSE, _mixing(ops, remedy))


def _mixing(ops: list[Op], remedy: str) -> str:
    first = f"the reshape of {ops[0].inputs[0].shape} to {ops[0].shape}{at(ops[0])}"
    subject = f"{first} mixes" if len(ops) == 1 else f"{first} and {len(ops) - 1} like it mix"
    return f"{subject} axes; {remedy}"


def _swapped(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    return (*shape[:axis], shape[axis + 1], shape[axis], *shape[axis + 2 :])


def _transposed(op: Op, axis: int, first: bool) -> Callable[[Array], Array]:
    """The reshape's result, had an axis and the next been swapped before it, or else after it."""
    held = (op.inputs[0].shape or ()) if first else _swapped(op.shape or (), axis)
    return lambda values: values.reshape(held).swapaxes(axis, axis + 1).reshape(values.shape)


def other_time_axis(fault: Fault) -> Iterator[Idea]:
    """A fused call takes one axis for time, and is given a tensor that has another there."""
    program = fault.program
    for op in program.ops if program else ():
        assert program is not None
        message = f"the layer{at(op)} takes the batch for time; check batch_first"
        edits: Edits = {}
        if op.name == FUSED and len(op.shape or ()) == 4:
            message = f"{op.name}{at(op)} takes heads for time; swap axes 1 and 2 before and after"
            edits = dict.fromkeys([*op.inputs[:3], op], lambda values: values.swapaxes(1, 2))
        elif op.name == MULTI_HEAD:
            results = (each for each in program.readers(op) if each.argument("index") == 0)
            edits = dict.fromkeys(results, lambda values: values.swapaxes(0, 1))
            edits[op] = {
                op.key(n): program.value(op.argument(n)).swapaxes(0, 1)
                for n in ("query", "key", "value")
            }
        elif op.name in ("lstm", "gru") and type(flag := op.argument("batch_first")) is bool:
            source, *rest = op.inputs
            rows = (source.shape or ())[flag]
            for state in (each for each in rest if each.name == "zeros"):
                edits[state] = program.value(state)[:, :1].repeat(rows, axis=1)
            edits[op] = {op.key("batch_first"): not flag}
        if edits:
            yield Repair(edits, CAUSE, message)


def inner_order(fault: Fault) -> Iterator[Idea]:
    """Copies tiled and not repeated, or the parts of a join or a split in another order."""
    program = fault.program
    if program is None:
        return
    for name, has, needs in (
        ("repeat", "tiles", "repeats each one in place, as repeat_interleave does"),
        ("repeat_interleave", "repeats each head in place", "tiles them, as repeat does"),
        ("expand", "spreads its copies one way", "spreads them the other way"),
    ):
        ops = program.named(name, *(["tile"] if name == "repeat" else []))
        edits: Edits = {op: e for op in ops if (e := _other_copies(program, op)) is not None}
        if edits:
            message = f"the candidate {has}{at(next(iter(edits)))}; the reference {needs}"
            yield Repair(edits, CAUSE, message)
    for op in program.named("cat", "stack")[-3:]:
        parts = op.argument("tensors")
        for order in _reorderings(len(parts)):
            message = f"the parts that {op.name} joins{at(op)} must be in the order {order}"
            edits = {op: {op.key("tensors"): [parts[index] for index in order]}}
            yield Repair(edits, CAUSE, message)
    for op in program.named("chunk", "split", "unbind")[-2:]:
        items = [each for each in program.readers(op) if each.name == "item"]
        for order in _reorderings(len(items)):
            message = f"the parts that {op.name} gives{at(op)} must be read in the order {order}"
            edits = {
                item: {item.key("index"): items[index].argument("index")}
                for item, index in zip(items, order)
            }
            yield Repair(edits, CAUSE, message)


def _reorderings(count: int) -> list[tuple[int, ...]]:
    return list(itertools.permutations(range(count)))[1:] if count <= 3 else []


def _other_copies(program: Program, op: Op) -> Array | None:
    before, after = op.inputs[0].shape or (), op.shape or ()
    grown = [axis for axis, (a, b) in enumerate(zip(before, after)) if a != b]
    if len(before) != len(after) or len(grown) != 1 or "float" not in op.dtype:
        return None
    axis, source = grown[0], program.value(op.inputs[0])
    count = after[axis] // before[axis]
    if op.name == "repeat_interleave":
        return np.concatenate([source] * count, axis)
    if op.name != "expand":
        return source.repeat(count, axis)
    # The new axis is merged with a neighbour next, and which neighbour decides the order.
    merged = next((each.shape for each in program.readers(op) if each.shape), None)
    if not merged or len(merged) != len(after) - 1 or math.prod(merged) != math.prod(after):
        return None
    other = axis - 1 if axis and merged[axis - 1] != after[axis - 1] else axis + 1
    return program.value(op).swapaxes(axis, other).reshape(after) if other < len(after) else None
