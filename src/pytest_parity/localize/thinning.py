"""Which of a trace's activations a recording keeps, and the trace as plain data."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Collection
from typing import Any

import numpy as np

from ..core.modules import ancestors
from ..core.store import Store
from ..core.taps import END, Tap
from ..core.tensors import Array, Tensor
from ..core.trace import Activation, Call, Trace

# A place is worth this many of those one level further in.
LEVEL_WORTH = 4


def bytes_of(values: Collection[Activation]) -> int:
    """The outputs are in the recording already, and cost nothing more."""
    return sum(v.size * v.kept.dtype.itemsize for v in values if v.tap.edge != END)


def thin(trace: Trace, wanted: Collection[Activation], budget: int) -> list[Activation]:
    """Those of `wanted` that fit. The deepest and largest go first, all calls of a layer alike."""
    depths: dict[Activation, int] = {}
    for layer, calls in trace.calls.items():
        depth = sum(bool(trace.calls.get(path)) for path in ancestors(layer))
        for value in (v for call in calls for v in (*call.entries.values(), *call.exits.values())):
            depths[value] = min(depth, depths.get(value, depth))
    groups: dict[Tap, list[Activation]] = defaultdict(list)
    for value in sorted(wanted, key=lambda value: value.index):
        groups[value.tap._replace(call=0)].append(value)

    def cost(group: list[Activation]) -> int:
        return int(bytes_of(group) * LEVEL_WORTH ** depths.get(group[0], 0))

    kept = []
    for group in sorted(groups.values(), key=cost):
        if bytes_of(group) <= budget:
            budget -= bytes_of(group)
            kept += group
    return sorted(kept, key=lambda value: value.index)


def to_plain(trace: Trace, kept: list[Activation]) -> dict[str, Any]:
    """Every call stays, so that weights are still credited to the layers that hold them."""
    numbers = {value: number for number, value in enumerate(kept)}
    indices = [value.index for value in kept]

    def slots(values: dict[str, Activation]) -> dict[str, int]:
        # Without its first tensor, a call would seem to be about its second.
        whole = next(iter(values.values()), None) in numbers
        return {slot: numbers[v] for slot, v in values.items() if whole and v in numbers}

    def plain(call: Call) -> tuple[Any, ...]:
        time = bisect.bisect_left(indices, call.time)
        integers = {slot: Tensor.of(array) for slot, array in call.integers.items()}
        entries, exits = slots(call.entries), slots(call.exits)
        return call.layer, call.number, time, entries, exits, integers, call.leaf

    return {
        "values": [((*v.tap,), Tensor.of(v.kept.get()), v.enclosing) for v in kept],
        "calls": [plain(call) for calls in trace.calls.values() for call in calls],
    }


def squeezed(mask: Array) -> Tensor:
    """A mask cut to one slice on each axis along which it does not change."""
    for axis in range(mask.ndim):
        first = np.take(mask, [0], axis)
        mask = first if (mask == first).all() else mask
    return Tensor.of(mask)


def from_plain(data: dict[str, Any], store: Store) -> Trace:
    activations = [
        Activation(index, Tap(*tap), store.keep(tensor.data), enclosing)
        for index, (tap, tensor, enclosing) in enumerate(data["values"])
    ]
    calls = []
    for layer, number, time, entries, exits, integers, leaf in data["calls"]:
        ins, outs = ({arg: activations[n] for arg, n in each.items()} for each in (entries, exits))
        ids = {arg: tensor.data for arg, tensor in integers.items()}
        calls.append(Call(layer, number, time, ins, outs, ids, leaf))
    return Trace.of(activations, calls)
