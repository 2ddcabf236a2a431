"""Where a tensor is seen in a run, and the events by which a backend shows it."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Callable, Dict, Literal, NamedTuple, Optional

import numpy as np

from .tensors import Array, Tensor

# Along a shorter axis, such as a small batch, a ReLU leaves whole lines of zeros by chance.
MIN_ROW = 4


Edge = Literal["in", "out", "end"]
END: Edge = "end"  # the edge of a compared output


class Tap(NamedTuple):
    """Where a tensor was seen."""

    module: str
    call: int  # from 0
    edge: Edge
    arg: str  # its path among the arguments, the results or the compared outputs

    def __str__(self) -> str:
        noun = {"in": "input", "out": "result", "end": "output"}[self.edge]
        arg = f" {self.arg}" if self.arg else ""
        call = f", call {self.call}" if self.call else ""
        return f"the {noun}{arg} of {self.module or 'the model'}{call}"


@dataclass(frozen=True)
class Event:
    """The entry to a layer or the exit from it, with the tensors that pass, by argument path.

    The tensors are views that hold only until the hook returns.
    """

    layer: str
    edge: Edge
    tensors: dict[str, Tensor]
    serials: dict[str, int]  # equal for as long as a tensor is the same object, unchanged
    skippable: bool = False  # the hook may answer with the layer's `RESULT`
    natives: dict[str, Any] = field(default_factory=dict)  # in the model's own interpreter


# Returns the tensors to go on with in place of the event's own, if any.
Hook = Callable[[Event], Optional[Dict[str, Tensor]]]
# In a hook's answer: what the layer returns. It is then not called, and its exit shows no tensor.
RESULT = "->"


class Calls:
    """Numbers the calls of each module."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._open: dict[str, list[int]] = {}

    def number(self, event: Event) -> int:
        """Which call of its layer this is. Give it every event, once and in order."""
        if event.edge == "out":
            return self._open[event.layer].pop()
        call = self.counts[event.layer]
        self.counts[event.layer] += 1
        self._open.setdefault(event.layer, []).append(call)
        return call

    def taps(self, event: Event) -> dict[str, Tap]:
        call = self.number(event)
        return {slot: Tap(event.layer, call, event.edge, slot) for slot in event.tensors}


def rows_that_count(zero: Array) -> Tensor | None:
    """The elements that count, given those whose gradient is zero; None if they all do.

    Only whole rows are left out: a lone zero behind a ReLU or a max pool is not padding.
    """
    if not zero.any():
        return None
    dead = np.array(False)  # it grows only the axes along which it varies
    for axis, length in enumerate(zero.shape):
        rows = zero.all(axis=axis, keepdims=True)
        if length >= MIN_ROW and rows.any():
            dead = dead | rows
    return Tensor.of(np.broadcast_to(~dead, zero.shape)) if dead.any() else None


class Finished(BaseException):
    """Raised by a hook, to end a run that has shown what it was made for."""
