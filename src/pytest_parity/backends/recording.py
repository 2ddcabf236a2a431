"""Keeps the operations that lead from patches and weights to each tensor, with their lines."""

from __future__ import annotations

import math
import os
import re
import sys
import sysconfig
import weakref
from abc import ABC, abstractmethod
from contextlib import nullcontext
from functools import lru_cache
from operator import getitem
from typing import AbstractSet, Any, Callable, ContextManager, Mapping, NamedTuple

from .. import backends
from ..core.taps import RESULT, Calls, Event, Hook, Tap
from ..core.tensors import Array, Tensor
from .programs import InnerCall, Op, Program, SourceLine, Stack, map_nested
from .sketches import WholeRun
from .watcher import Watcher

_HOME = os.path.dirname(os.path.dirname(__file__)) + os.sep
_SIDES = f"{_HOME}sides{os.sep}"
_LAYER_CODE = ("forward", "call", "__call__")
Intercept = Callable[[Hook], ContextManager[None]]


class _Provenance(NamedTuple):
    """How a live tensor was made."""

    alive: Callable[[], Any]  # a weak reference to it
    version: int | None  # that it had then. None once it is cut off from the call that made it
    op: Op


class BaseOpRecorder(ABC):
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
        self._names: dict[int, str] = {}
        for name, weight in weights.items():
            self._names.setdefault(id(weight), name)  # a tied weight goes by its first name
        self._made: dict[int, _Provenance] = {}  # by a tensor's id
        self._passing: dict[str, Any] = {}  # the tensors of the event that is being seen
        self._running = [""]  # the layers that have been entered, the innermost last
        # Only for a sketch, which follows a tensor back through code that is not seen:
        self._is_sketching = False
        self._entries: list[list[Op]] = [[]]  # the inputs of each running layer
        self._latest: list[Op] = []  # the latest call, once there is one
        self._writes: dict[object, Op] = {}  # the latest call that wrote to each storage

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

    def parts(self, op: Op, call: Callable[[], Any]) -> list[InnerCall]:
        return []

    def finer_parts(self, op: Op, call: Callable[[], Any]) -> list[InnerCall]:
        return self.parts(op, call)

    def weight_named(self, native: Any) -> str | None:
        return self._names.get(id(native))

    def version(self, native: Any) -> int:
        """It changes when a tensor is written to."""
        return 0

    def storage(self, native: Any) -> object:
        """Equal for the views of one memory."""
        return id(native)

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
            taps = calls.taps(event)
            if self._is_sketching:
                self._note_boundary(event, taps)
            if event.edge == "in":
                self._running.append(event.layer)
            else:
                self._running.pop()
            cut = [event.natives[slot] for slot, tap in taps.items() if tap in self._cuts]
            try:
                return hook(event)
            finally:
                self._passing = {}
                for native in cut:
                    self._cut(native)

        return self._intercept(inner_hook)

    def _note_boundary(self, event: Event, taps: dict[str, Tap]) -> None:
        ops = []
        for slot, tap in taps.items():
            op = self.op_of(event.natives.get(slot))
            if isinstance(op, Op):
                op.taps += (tap,)
                ops.append(op)
        if event.edge == "in":
            self._entries.append(ops)
        else:
            self._entries.pop()

    def for_a_sketch(self) -> None:
        self._is_sketching = True

    def whole_run(self, native: Any) -> WholeRun | None:
        return WholeRun(self.op_of(native), self) if self.describe(native) else None

    def whole_run_passing(self, slot: str) -> WholeRun | None:
        return self.whole_run(self._passing[slot])

    def passing(self, slot: str) -> Program | None:
        return self.program(self._passing[slot])

    def program(self, native: Any) -> Program | None:
        return Program(self.op_of(native), self) if self.describe(native) else None

    def op_of(self, value: Any) -> Any:
        """The operation that made a tensor. Anything else stays as it is."""
        about = self.describe(value)
        if about is None:
            return value
        made = self._made.get(id(value))
        if made and made.alive() is not value:  # a tensor that is gone had this id
            made = None
        if made and made.version == self.version(value):
            if made.op.function is None and not made.op.weight:
                made.op.weight = self.weight_named(value)  # it may have been given its place since
            return made.op
        weight = self.weight_named(value)
        given = Op("given", *about, native=self.kept(value, bool(weight)), weight=weight)
        if made:  # it was patched or cut, and keeps the lines that first made it
            given.stack, given.layer = made.op.stack, made.op.layer
        if self._is_sketching and not weight:
            self._trace_back(given, value, made)
        return self._remember(value, given)

    def _trace_back(self, given: Op, native: Any, made: _Provenance | None) -> None:
        """Where a tensor may have come from, if no call that was seen returned it as it is."""
        if made:  # it was written to through a view
            write = self._writes.get(self.storage(native))
            given.after = (made.op, write) if write else (made.op,)
        elif len(self._running) == 1:
            return  # the caller gave it
        elif "float" in given.dtype and math.prod(given.shape or ()) > 1:
            # Unseen code, such as numpy's or a compiled function's, made it in this layer.
            given.after = (*self._entries[-1], *self._latest)
            given.stack, given.layer = _stack() or (), self._running[-1]
        else:
            given.name = "constant"  # such as a list of axes, which some frameworks make a tensor

    def note_write(self, native: Any) -> None:
        """After `note`, for a call that changed this tensor in place."""
        if self._is_sketching:
            self._writes[self.storage(native)] = self.op_of(native)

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
        """Keeps a call that gave a tensor, or several. With no `stack`, its lines are Python's."""
        about = self.describe(result)
        items = self._described_items(result)
        if not about and not items:
            return
        stack = stack or _stack()
        if stack is None:
            return
        shape, dtype = about or (None, "")
        op = Op(name, shape, dtype, function, arguments, signature=signature)
        op.stack, op.layer = stack, self._running[-1]
        if self._is_sketching:
            self._latest = [op]
        if about:
            self._remember(result, op)
        for index, about_item in items.items():
            picked = Op("item", *about_item, getitem, {0: op, 1: index}, signature=("_", "index"))
            picked.stack, picked.layer = op.stack, op.layer
            self._remember(result[index], picked)

    def _described_items(self, result: Any) -> dict[int, tuple[tuple[int, ...], str]]:
        """The shape and the dtype of each tensor in a result of several, by its position."""
        if not isinstance(result, (tuple, list)):
            return {}
        described = enumerate(map(self.describe, result))
        return {index: about for index, about in described if about}

    def _remember(self, native: Any, op: Op) -> Op:
        made, key = self._made, id(native)
        alive = weakref.ref(native, lambda _: made.pop(key, None))
        made[key] = _Provenance(alive, self.version(native), op)
        return op

    def _cut(self, native: Any) -> None:
        """At its next use it is given, with whatever values it has by then."""
        made = self._made.get(id(native))
        if made:
            lines_only = Op("given", None, stack=made.op.stack, layer=made.op.layer)
            self._made[id(native)] = _Provenance(made.alive, None, lines_only)


def _stack() -> Stack | None:
    """The lines of the model's own code, or else of a stock layer. None inside one of our hooks."""
    users_lines: list[SourceLine] = []
    stock: Stack = ()
    inside = None  # how many of the user's lines lie within the model
    frame: Any = sys._getframe(2)
    while frame:
        code = frame.f_code
        owner = _owner(code.co_filename)
        if owner == "user":
            users_lines.append(SourceLine(code.co_filename, frame.f_lineno, frame.f_lasti))
        elif owner == "stock" and not stock and code.co_name in _LAYER_CODE:
            stock = (SourceLine(code.co_filename, frame.f_lineno, frame.f_lasti),)
        elif code is Watcher.around.__code__:  # a layer's entry. The outermost is the model's
            inside = len(users_lines)
        elif code is Watcher._event.__code__:
            return None
        elif owner == "side":  # which called the model, so nothing further out belongs to it
            break
        frame = frame.f_back
    return tuple(users_lines[:inside]) or stock


@lru_cache(maxsize=None)
def _owner(file: str) -> str:
    if file.startswith(_SIDES):
        return "side"
    if file.startswith(_HOME):
        return "parity"
    if is_stock(file):
        return "stock"
    if _is_standard(file) or file.startswith(_framework_folders()):
        return "library"
    return "user"


def _is_standard(file: str) -> bool:
    """Whether it is of Python's own library, within whose folder `site-packages` may lie."""
    if file.startswith("<frozen"):
        return True
    return file.startswith(sysconfig.get_path("stdlib")) and "-packages" not in file


def _framework_folders() -> tuple[str, ...]:
    folders = []
    for backend in backends.declared().values():
        for library in backend.libraries:
            paths = getattr(sys.modules.get(library), "__path__", ())
            folders += [os.path.join(path, "") for path in paths]
    return tuple(folders)


def is_stock(file: str) -> bool:
    """Whether it holds a framework's own layers."""
    patterns = (backend.stock for backend in backends.declared().values() if backend.stock)
    return any(re.search(rf"[/\\]{pattern}[/\\]", file) for pattern in patterns)
