"""Turns a layer's native arguments and results into events, and applies what a hook returns."""

from __future__ import annotations

import itertools
import weakref
from dataclasses import dataclass
from typing import Any, Callable

from ..core.taps import RESULT, Edge, Event, Hook
from ..core.tensors import Tensor
from ..core.trees import map_leaves


@dataclass
class _Seen:
    alive: Callable[[], Any]
    version: int
    serial: int
    successor: Any = None  # what replaced a tensor that could not be overwritten


@dataclass
class Watcher:
    """One run's worth of events. The adapter supplies the operations on its tensors."""

    hook: Hook
    is_tensor: Callable[[Any], bool]
    export: Callable[[Any], Tensor]
    replace: Callable[[Any, Tensor], Any]  # in place where it can be, else a new tensor
    version: Callable[[Any], int] = lambda tensor: 0  # changes when a tensor is written to
    # A layer's result, on the device and in the dtype of its argument. None if none is skipped.
    make: Callable[[Tensor, Any], Any] | None = None

    def __post_init__(self) -> None:
        self._seen: dict[int, _Seen] = {}
        self._serials = itertools.count()

    def around(self, layer: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Call a layer, with an event before and one after."""
        # A layer that is given more than one tensor may have more to do, such as to fill a cache.
        make = self.make if len(args) == 1 and not kwargs and self.is_tensor(args[0]) else None
        given, known = self._event(layer, "in", {**dict(enumerate(args)), **kwargs}, bool(make))
        if make and known:
            made = make(known, given[0])
            self.hook(Event(layer, "out", {}, {}, natives={RESULT: made}))
            return made
        result = function(*(given[i] for i in range(len(args))), **{k: given[k] for k in kwargs})
        return self.passing(layer, "out", result)

    def passing(self, layer: str, edge: Edge, tree: Any) -> Any:
        """Report the tensors in `tree`, and return the tree to go on with."""
        return self._event(layer, edge, tree, False)[0]

    def _event(
        self, layer: str, edge: Edge, tree: Any, skippable: bool
    ) -> tuple[Any, Tensor | None]:
        natives: dict[str, Any] = {}
        succeeded: list[str] = []

        def collect(slot: str, value: Any) -> Any:
            if self.is_tensor(value):
                successor = self._seen_as(value).successor
                natives[slot] = value if successor is None else successor
                succeeded.extend([slot] * (successor is not None))
            return value

        map_leaves(collect, tree)
        tensors = {slot: self.export(value) for slot, value in natives.items()}
        serials = {slot: self._seen_as(value).serial for slot, value in natives.items()}
        answer = dict(self.hook(Event(layer, edge, tensors, serials, skippable, natives)) or {})
        if not (answer or succeeded):
            return tree, None
        result = answer.pop(RESULT, None)
        for slot, tensor in answer.items():
            old = natives[slot]
            new = self.replace(old, tensor)
            self._remember(new, serials[slot])
            if new is not old:
                self._seen_as(old).successor = new
                natives.update({other: new for other, value in natives.items() if value is old})
        return map_leaves(natives.get, tree), result

    def _seen_as(self, tensor: Any) -> _Seen:
        known = self._seen.get(id(tensor))
        if known and known.alive() is tensor and known.version == self.version(tensor):
            return known
        return self._remember(tensor, next(self._serials))

    def _remember(self, tensor: Any, serial: int) -> _Seen:
        seen, key = self._seen, id(tensor)
        alive = weakref.ref(tensor, lambda _: seen.pop(key, None))
        seen[key] = _Seen(alive, self.version(tensor), serial)
        return seen[key]
