"""Everything that passed between the layers of the reference in one run."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from ..frameworks.protocol import Event, Sighting
from ..frameworks.sightings import Calls
from ..numerics.store import Kept, Store
from ..numerics.tensors import Array, Tensor, kind_of

# The edge of the sighting of a compared output, whose slot is the output's path.
END = "end"


def floats_of(tensor: Tensor) -> Array | None:
    """The values of a tensor that can be judged and anchored."""
    return tensor.values() if kind_of(tensor.dtype) == "float" and tensor.size else None


@dataclass(frozen=True, eq=False)
class Value:
    """One tensor, however many layers it then passed through unchanged."""

    index: int  # in the order of execution
    origin: Sighting  # where it was first seen
    kept: Kept
    enclosing: str = ""  # if that is an entry: the layer whose own code made it

    @property
    def shape(self) -> tuple[int, ...]:
        return self.kept.shape

    @property
    def size(self) -> int:
        return int(np.prod(self.shape))


@dataclass(eq=False)
class Call:
    layer: str
    number: int
    time: int  # how many values had been seen when it began
    entries: dict[str, Value] = field(default_factory=dict)
    exits: dict[str, Value] = field(default_factory=dict)
    integers: dict[str, Array] = field(default_factory=dict)  # such as the ids for a table
    leaf: bool = True

    def main(self, edge: str) -> Value | None:
        """The tensor that the call is about: its first argument, or its first result."""
        return next(iter((self.entries if edge == "in" else self.exits).values()), None)


@dataclass
class Trace:
    values: list[Value] = field(default_factory=list)
    calls: dict[str, list[Call]] = field(default_factory=lambda: defaultdict(list))
    ends: dict[str, Value] = field(default_factory=dict)

    def add(self, origin: Sighting, kept: Kept, enclosing: str = "") -> Value:
        self.values.append(Value(len(self.values), origin, kept, enclosing))
        if origin[2] == END:
            self.ends[origin[3]] = self.values[-1]
        return self.values[-1]


class Capture:
    """The visit that fills a trace. `narrow` stores a float64 run's values as float32."""

    def __init__(self, store: Store, narrow: bool) -> None:
        self.trace = Trace()
        self._store, self._narrow = store, narrow
        self._numbers = Calls()
        self._open: list[Call] = []
        self._by_serial: dict[int, Value] = {}

    def __call__(self, event: Event) -> None:
        number = self._numbers.number(event)
        if event.edge == "in":
            if self._open:
                self._open[-1].leaf = False
            self._open.append(Call(event.layer, number, len(self.trace.values)))
            self.trace.calls[event.layer].append(self._open[-1])
        call = self._open[-1] if event.edge == "in" else self._open.pop()
        for slot, tensor in event.tensors.items():
            serial = event.serials[slot]
            if serial not in self._by_serial:
                value = self.keep((event.layer, number, event.edge, slot), tensor)
                if value is None:
                    if event.edge == "in" and kind_of(tensor.dtype) == "integer":
                        call.integers[slot] = tensor.data.copy()
                    continue
                self._by_serial[serial] = value
            (call.entries if event.edge == "in" else call.exits)[slot] = self._by_serial[serial]

    def keep(self, origin: Sighting, tensor: Tensor) -> Value | None:
        array = floats_of(tensor)
        if array is None:
            return None
        if self._narrow or array.itemsize < 4:
            with np.errstate(over="ignore"):
                array = array.astype(np.float32, copy=False)
        enclosing = self._open[-2].layer if origin[2] == "in" and len(self._open) > 1 else ""
        return self.trace.add(origin, self._store.keep(array), enclosing)
