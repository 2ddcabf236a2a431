"""Every activation that passed between a model's modules in one run."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from .store import Kept, Store
from .taps import END, Calls, Edge, Event, Tap
from .tensors import Array, Tensor, kind_of

# By the index of an activation: the elements that the outputs depend on, where not all do.
PaddingMasks = Mapping[int, Array]


def floats_of(tensor: Tensor) -> Array | None:
    """The values of a tensor that can be judged and patched."""
    return tensor.values() if kind_of(tensor.dtype) == "float" and tensor.size else None


@dataclass(frozen=True, eq=False)
class Activation:
    """One tensor, however many modules it then passed through unchanged."""

    index: int  # in the order of execution
    tap: Tap  # where it was first seen
    kept: Kept
    enclosing: str = ""  # if that is an entry: the module whose own code made it

    @property
    def shape(self) -> tuple[int, ...]:
        return self.kept.shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True, eq=False)
class Call:
    layer: str
    number: int
    time: int  # how many activations had been seen when it began
    entries: dict[str, Activation] = field(default_factory=dict)
    exits: dict[str, Activation] = field(default_factory=dict)
    integers: dict[str, Array] = field(default_factory=dict)  # such as the ids for a table
    leaf: bool = True

    def main(self, edge: Edge) -> Activation | None:
        """The tensor that the call is about: its first argument, or its first result."""
        return next(iter((self.entries if edge == "in" else self.exits).values()), None)


class _ByModule(dict[str, list[Call]]):
    def __missing__(self, module: str) -> list[Call]:
        return []


@dataclass(frozen=True)
class Trace:
    activations: tuple[Activation, ...]
    calls: Mapping[str, list[Call]]  # by module; one that never ran has none
    ends: Mapping[str, Activation]  # the compared outputs, by path

    @classmethod
    def of(cls, activations: Iterable[Activation], calls: Iterable[Call]) -> Trace:
        activations, by_module = tuple(activations), _ByModule()
        for call in calls:
            by_module.setdefault(call.layer, []).append(call)
        ends = {end.tap.arg: end for end in activations if end.tap.edge == END}
        return cls(activations, by_module, ends)


class Capture:
    """The hook that makes a trace. `narrow` stores a float64 run's activations as float32."""

    def __init__(self, store: Store, narrow: bool) -> None:
        self._store, self._narrow = store, narrow
        self._activations: list[Activation] = []
        self._calls: list[Call] = []
        self._open: list[Call] = []
        self._callers: set[Call] = set()
        self._numbers = Calls()
        self._by_serial: dict[int, Activation] = {}

    def __call__(self, event: Event) -> None:
        number = self._numbers.number(event)
        is_entry = event.edge == "in"
        call = self._enter(event.layer, number) if is_entry else self._open.pop()
        passing = call.entries if is_entry else call.exits
        for arg, tensor in event.tensors.items():
            serial = event.serials[arg]
            activation = self._by_serial.get(serial)
            if activation is None:
                activation = self._keep(Tap(event.layer, number, event.edge, arg), tensor)
            if activation is not None:
                passing[arg] = self._by_serial[serial] = activation
            elif is_entry and kind_of(tensor.dtype) == "integer":
                call.integers[arg] = tensor.data.copy()

    def _enter(self, layer: str, number: int) -> Call:
        if self._open:
            self._callers.add(self._open[-1])
        call = Call(layer, number, len(self._activations))
        self._calls.append(call)
        self._open.append(call)
        return call

    def finish(self, outputs: Mapping[str, Tensor]) -> Trace:
        for path, tensor in outputs.items():
            self._keep(Tap("", 0, END, path), tensor)
        calls = (replace(call, leaf=call not in self._callers) for call in self._calls)
        return Trace.of(self._activations, calls)

    def _keep(self, tap: Tap, tensor: Tensor) -> Activation | None:
        array = floats_of(tensor)
        if array is None:
            return None
        if self._narrow or array.itemsize < 4:
            with np.errstate(over="ignore"):
                array = array.astype(np.float32, copy=False)
        enclosing = self._open[-2].layer if tap.edge == "in" and len(self._open) > 1 else ""
        index = len(self._activations)
        self._activations.append(Activation(index, tap, self._store.keep(array), enclosing))
        return self._activations[-1]
