"""Turns a layer's native arguments and results into events, and applies what a hook returns."""

from __future__ import annotations

import itertools
import weakref
from dataclasses import dataclass
from typing import Any, Callable

from ..core.taps import RESULT, Edge, Event, Hook
from ..core.tensors import Tensor
from ..core.trees import leaves, map_leaves


@dataclass
class _SeenTensor:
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
        self._seen: dict[int, _SeenTensor] = {}
        self._serials = itertools.count()

    def around(self, layer: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Call a layer, with an event before and one after. The hook may skip it."""
        # A layer that is given more than one tensor may have more to do, such as to fill a cache.
        has_one_input = len(args) == 1 and not kwargs and self.is_tensor(args[0])
        make = self.make if has_one_input else None
        arguments = {**dict(enumerate(args)), **kwargs}
        arguments, known_result = self._event(layer, "in", arguments, skippable=make is not None)
        if make and known_result:
            result = make(known_result, arguments[0])
            self.hook(Event(layer, "out", {}, {}, natives={RESULT: result}))
            return result
        args = [arguments[position] for position in range(len(args))]
        kwargs = {name: arguments[name] for name in kwargs}
        return self.passing(layer, "out", function(*args, **kwargs))

    def passing(self, layer: str, edge: Edge, tree: Any) -> Any:
        """Report the tensors in `tree`, and return the tree to go on with."""
        tree, _ = self._event(layer, edge, tree, skippable=False)
        return tree

    def _event(
        self, layer: str, edge: Edge, tree: Any, skippable: bool
    ) -> tuple[Any, Tensor | None]:
        """The tree to go on with, and the layer's result if the hook gave that."""
        given = {slot: leaf for slot, leaf in leaves(tree).items() if self.is_tensor(leaf)}
        natives = {slot: self._successor_of(tensor) for slot, tensor in given.items()}
        tensors = {slot: self.export(native) for slot, native in natives.items()}
        serials = {slot: self._seen_as(native).serial for slot, native in natives.items()}
        patches = dict(self.hook(Event(layer, edge, tensors, serials, skippable, natives)) or {})
        if not patches and all(natives[slot] is given[slot] for slot in given):
            return tree, None
        result = patches.pop(RESULT, None)
        for slot, patch in patches.items():
            self._patch(natives, slot, patch, serials[slot])

        def replaced(slot: str, leaf: Any) -> Any:
            # Two keys may print alike, as in a cache by module. Then only one of them has the slot.
            return natives[slot] if slot in given and given[slot] is leaf else leaf

        return map_leaves(replaced, tree), result

    def _successor_of(self, tensor: Any) -> Any:
        """The tensor itself, unless it has given way to another."""
        successor = self._seen_as(tensor).successor
        return tensor if successor is None else successor

    def _patch(self, natives: dict[str, Any], slot: str, patch: Tensor, serial: int) -> None:
        old = natives[slot]
        new = self.replace(old, patch)
        self._remember(new, serial)
        if new is not old:
            self._seen_as(old).successor = new
            # One tensor may be in several slots, as the query, key and value of a self-attention.
            natives.update({held_at: new for held_at, native in natives.items() if native is old})

    def _seen_as(self, tensor: Any) -> _SeenTensor:
        known = self._seen.get(id(tensor))
        if known and known.alive() is tensor and known.version == self.version(tensor):
            return known
        return self._remember(tensor, next(self._serials))

    def _remember(self, tensor: Any, serial: int) -> _SeenTensor:
        seen, key = self._seen, id(tensor)
        alive = weakref.ref(tensor, lambda _: seen.pop(key, None))
        seen[key] = _SeenTensor(alive, self.version(tensor), serial)
        return seen[key]
