"""Which of a trace's values a recording keeps, and the trace as plain data."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Collection
from typing import Any

import numpy as np

from ..numerics.store import Store
from ..numerics.tensors import Array, Tensor
from .partners import ancestors
from .trace import END, Call, Trace, Value

# A place is worth this many of those one level further in.
LEVEL_WORTH = 4


def bytes_of(values: Collection[Value]) -> int:
    """The outputs are in the recording already, and cost nothing more."""
    return sum(v.size * v.kept.dtype.itemsize for v in values if v.origin[2] != END)


def thin(trace: Trace, wanted: Collection[Value], budget: int) -> list[Value]:
    """Those of `wanted` that fit. The deepest and largest go first, all calls of a layer alike."""
    depths: dict[Value, int] = {}
    for layer, calls in trace.calls.items():
        depth = sum(bool(trace.calls.get(path)) for path in ancestors(layer))
        for value in (v for call in calls for v in (*call.entries.values(), *call.exits.values())):
            depths[value] = min(depth, depths.get(value, depth))
    groups: dict[tuple[str, ...], list[Value]] = defaultdict(list)
    for value in sorted(wanted, key=lambda value: value.index):
        groups[(value.origin[0], *value.origin[2:])].append(value)

    def cost(group: list[Value]) -> int:
        return int(bytes_of(group) * LEVEL_WORTH ** depths.get(group[0], 0))

    kept = []
    for group in sorted(groups.values(), key=cost):
        if bytes_of(group) <= budget:
            budget -= bytes_of(group)
            kept += group
    return sorted(kept, key=lambda value: value.index)


def to_plain(trace: Trace, kept: list[Value]) -> dict[str, Any]:
    """Every call stays, so that weights are still credited to the layers that hold them."""
    numbers = {value: number for number, value in enumerate(kept)}
    indices = [value.index for value in kept]

    def slots(values: dict[str, Value]) -> dict[str, int]:
        # Without its first tensor, a call would seem to be about its second.
        whole = next(iter(values.values()), None) in numbers
        return {slot: numbers[v] for slot, v in values.items() if whole and v in numbers}

    def plain(call: Call) -> tuple[Any, ...]:
        time = bisect.bisect_left(indices, call.time)
        integers = {slot: Tensor.of(array) for slot, array in call.integers.items()}
        entries, exits = slots(call.entries), slots(call.exits)
        return call.layer, call.number, time, entries, exits, integers, call.leaf

    return {
        "values": [(v.origin, Tensor.of(v.kept.get()), v.enclosing) for v in kept],
        "calls": [plain(call) for calls in trace.calls.values() for call in calls],
    }


def from_plain(data: dict[str, Any], store: Store) -> Trace:
    trace = Trace()
    for origin, tensor, enclosing in data["values"]:
        trace.add(origin, store.keep(tensor.data), enclosing)
    for layer, number, time, entries, exits, integers, leaf in data["calls"]:
        ins, outs = ({s: trace.values[n] for s, n in each.items()} for each in (entries, exits))
        ids = {slot: tensor.data for slot, tensor in integers.items()}
        trace.calls[layer].append(Call(layer, number, time, ins, outs, ids, leaf))
    return trace


def squeezed(mask: Array) -> Tensor:
    """A mask cut to one slice on each axis along which it does not change."""
    for axis in range(mask.ndim):
        first = np.take(mask, [0], axis)
        mask = first if (mask == first).all() else mask
    return Tensor.of(mask)
