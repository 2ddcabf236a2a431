"""Keeps the operations that lead from patches and weights to each tensor, with their lines."""

from __future__ import annotations

import os
import re
import sys
import sysconfig
import weakref
from abc import ABC, abstractmethod
from contextlib import nullcontext
from functools import lru_cache
from operator import getitem
from typing import AbstractSet, Any, Callable, ContextManager, Mapping

from .. import backends
from ..core.taps import RESULT, Calls, Event, Hook, Tap
from ..core.tensors import Array, Tensor
from .programs import Frame, Op, Program, Stack, map_nested
from .watcher import Watcher

_HOME = os.path.dirname(os.path.dirname(__file__)) + os.sep
_SIDES = f"{_HOME}sides{os.sep}"
_LAYER_CODE = ("forward", "call", "__call__")
Intercept = Callable[[Hook], ContextManager[None]]


class Recording(ABC):
    """A backend's subclass tells it of each operation. Its programs begin at the `cuts`.

    Operations are reachable only from live tensors, and hold no results, so little memory is kept.
    """

    def __init__(
        self,
        intercept: Intercept,
        weights: Mapping[str, Any],
        upcast_from: str | None,
        cuts: AbstractSet[Tap],
    ) -> None:
        self._intercept, self.upcast_from, self._cuts = intercept, upcast_from, cuts
        self.weights = weights
        self._names = {id(weight): name for name, weight in [*weights.items()][::-1]}
        self._made: dict[int, tuple[Any, int | None, Op]] = {}
        self._passing: dict[str, Any] = {}
        self._running = [""]

    @abstractmethod
    def recording(self) -> ContextManager[None]:
        """Within it, `note` is called for each operation."""

    @abstractmethod
    def describe(self, value: Any) -> tuple[tuple[int, ...], str] | None:
        """The shape and the dtype of a tensor that has values."""

    @abstractmethod
    def like(self, values: Array, native: Any) -> Any: ...

    def export(self, native: Any) -> Tensor:
        return backends.export(native)

    def running(self) -> ContextManager[None]:
        return nullcontext()

    def parts(self, op: Op, call: Callable[[], Any]) -> list[tuple[str, list[Any], Any]]:
        return []

    def weight_named(self, native: Any) -> str | None:
        return self._names.get(id(native))

    def version(self, native: Any) -> int:
        """It changes when a tensor is written to."""
        return 0

    def kept(self, native: Any, is_weight: bool) -> Any:
        """A given tensor, out of reach of later writes."""
        return native

    def intercept(self, hook: Hook, reading: object = None) -> ContextManager[None]:
        calls = Calls()

        def inner_hook(event: Event) -> dict[str, Tensor] | None:
            self._passing = event.natives
            if RESULT in event.natives:  # the module was skipped, but its caller is known
                given = self.op_of(event.natives[RESULT])
                given.stack, given.layer = _stack() or (), event.layer
            if event.edge == "in":
                self._running.append(event.layer)
            else:
                self._running.pop()
            cut = [
                event.natives[arg] for arg, tap in calls.taps(event).items() if tap in self._cuts
            ]
            try:
                return hook(event)
            finally:
                self._passing = {}
                for native in cut:
                    self._cut(native)

        return self._intercept(inner_hook)

    def passing(self, slot: str) -> Program | None:
        return self.program(self._passing[slot])

    def program(self, native: Any) -> Program | None:
        return Program(self.op_of(native), self) if self.describe(native) else None

    def op_of(self, value: Any) -> Any:
        """The operation that made a tensor. Anything else stays as it is."""
        about = self.describe(value)
        if about is None:
            return value
        alive, version, op = self._made.get(id(value), (None, None, None))
        known = op is not None and alive() is value  # type: ignore[misc]
        if known and version == self.version(value):
            if op and op.function is None:  # it may have been given its place since
                op.weight = op.weight or self.weight_named(value)
            return op
        weight = self.weight_named(value)
        given = Op("given", *about, native=self.kept(value, bool(weight)), weight=weight)
        if op and known:
            given.stack, given.layer = op.stack, op.layer
        return self._remember(value, given)

    def arguments(self, args: Any, kwargs: Mapping[str, Any]) -> dict[int | str, Any]:
        given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        return {key: map_nested(self.op_of, value) for key, value in given.items()}

    def note(
        self,
        name: str,
        function: Callable[..., Any],
        arguments: dict[int | str, Any],
        result: Any,
        signature: tuple[str, ...] = (),
        stack: Stack | None = None,
    ) -> None:
        about = self.describe(result)
        items = [*enumerate(result)] if isinstance(result, (tuple, list)) else []
        described = [(i, item, its) for i, item in items if (its := self.describe(item))]
        stack = stack or (_stack() if about or described else None)
        if stack is None:
            return
        where: Any = {"stack": stack, "layer": self._running[-1]}
        value, dtype = about or (None, "")
        op = Op(name, value, dtype, function, arguments, signature=signature, **where)
        if about:
            self._remember(result, op)
        for index, item, its in described:
            picked = Op(
                "item",
                its[0],
                its[1],
                getitem,
                {0: op, 1: index},
                signature=("_", "index"),
                **where,
            )
            self._remember(item, picked)

    def _remember(self, native: Any, op: Op) -> Op:
        made, key = self._made, id(native)
        made[key] = weakref.ref(native, lambda _: made.pop(key, None)), self.version(native), op
        return op

    def _cut(self, native: Any) -> None:
        """At its next use it is given, with whatever values it has by then."""
        if id(native) in self._made:
            alive, _, op = self._made[id(native)]
            self._made[id(native)] = alive, None, Op("given", None, stack=op.stack, layer=op.layer)


def _stack() -> Stack | None:
    """The lines of the model's own code, or else of a stock layer. None inside one of our hooks."""
    own: list[Frame] = []
    stock: Stack = ()
    inside = None  # how many of them lie within the model
    frame: Any = sys._getframe(2)
    while frame:
        code = frame.f_code
        owner = _owner(code.co_filename)
        if owner == "user":
            own.append(Frame(code.co_filename, frame.f_lineno, frame.f_lasti))
        elif owner == "stock" and not stock and code.co_name in _LAYER_CODE:
            stock = (Frame(code.co_filename, frame.f_lineno, frame.f_lasti),)
        elif code is Watcher.around.__code__:
            inside = len(own)
        elif code is Watcher._event.__code__:
            return None
        elif owner == "runner":
            break
        frame = frame.f_back
    return tuple(own[:inside]) or stock


@lru_cache(maxsize=None)
def _owner(file: str) -> str:
    if file.startswith(_HOME):
        return "runner" if file.startswith(_SIDES) else "ours"
    if is_stock(file):
        return "stock"
    modules = (sys.modules.get(n) for each in backends.declared().values() for n in each.libraries)
    folders = [os.path.join(path, "") for each in modules for path in getattr(each, "__path__", ())]
    standard = file.startswith(sysconfig.get_path("stdlib")) and "-packages" not in file
    return "library" if standard or file.startswith((*folders, "<frozen")) else "user"


def is_stock(file: str) -> bool:
    """Whether it holds a framework's own layers."""
    patterns = (each.stock for each in backends.declared().values() if each.stock)
    return any(re.search(rf"[/\\]{pattern}[/\\]", file) for pattern in patterns)
