"""Records the torch calls that lead from patches and weights to each tensor."""

from __future__ import annotations

import functools
import itertools
import operator
import os
import sys
import weakref
from typing import Any, Callable, ContextManager

import torch
from torch.overrides import TorchFunctionMode

from ...core.taps import Event, Hook
from ...core.tensors import HALF, Array, Tensor
from ..programs import Op, Program, map_nested
from .hooks import intercept
from .signatures import signature_of
from .snapshot import MAX_STATE
from .state import running
from .tensors import (
    borrow,
    copy,
    dtype_name,
    export,
    fitted,
    holds_float64,
    is_plain,
    unmoded,
    version,
)

_PLUMBING = tuple(
    os.path.dirname(path) + os.sep
    for path in (torch.__file__, os.path.dirname(os.path.dirname(__file__)))
)
_SYNONYMS = {
    **dict.fromkeys(["radd", "iadd"], "add"),
    **dict.fromkeys(["isub", "subtract"], "sub"),
    **dict.fromkeys(["rmul", "imul", "multiply"], "mul"),
    **dict.fromkeys(["truediv", "itruediv", "true_divide", "divide"], "div"),
    **dict.fromkeys(["concat", "concatenate"], "cat"),
    "clip": "clamp",
}


class Recording(TorchFunctionMode):  # type: ignore[misc]
    """A tensor that was written to behind its back, as a patched one is, counts as given.

    Calls are reachable only from live tensors, and hold no results, so little memory is kept.
    """

    def __init__(self, model: Any, upcast_from: str | None) -> None:
        super().__init__()
        self._model, self._upcast_from = model, upcast_from
        weights = itertools.chain(model.named_parameters(), model.named_buffers())
        self._names = {id(weight): name for name, weight in weights}
        self._made: dict[int, tuple[Any, int, Op]] = {}
        self._passing: dict[str, Any] = {}
        self._running = [""]

    def intercept(self, hook: Hook) -> ContextManager[None]:
        natives: dict[int, Any] = {}

        def exporting(native: Any) -> Tensor:
            tensor = export(native)
            natives[id(tensor)] = native
            return tensor

        def inner_hook(event: Event) -> dict[str, Tensor] | None:
            self._passing = {slot: natives[id(tensor)] for slot, tensor in event.tensors.items()}
            natives.clear()
            if event.edge == "in":
                self._running.append(event.layer)
            else:
                self._running.pop()
            return hook(event)

        return intercept(self._model, inner_hook, exporting)

    def recording(self) -> ContextManager[None]:
        return self

    def passing(self, slot: str) -> Program | None:
        return self.program(self._passing[slot])

    def program(self, native: Any) -> Program | None:
        return Program(self._op(native), _Natives(self._upcast_from)) if is_plain(native) else None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = {**dict(enumerate(args)), **kwargs}
        arguments = {key: map_nested(self._op, value) for key, value in given.items()}
        target = args[0] if args and is_plain(args[0]) else None
        before = None if target is None else version(target)
        result = func(*args, **kwargs)
        if target is not None and version(target) != before:
            self._note(target, _name(func), functools.partial(_on_a_copy, func), arguments)
        elif is_plain(result):
            if kwargs.get("out") is None and (result is not target or _is_switch(func)):
                self._note(result, _name(func), func, arguments)
        elif isinstance(result, (tuple, list)) and any(map(is_plain, result)):
            whole = Op(_name(func), None, "", func, arguments, source=_caller())
            whole.signature = signature_of(whole.name)
            for index, item in enumerate(result):
                if is_plain(item):
                    self._note(item, "item", operator.getitem, {0: whole, 1: index})
        return result

    def _op(self, value: Any) -> Any:
        if not is_plain(value):
            return value
        alive, seen_at, op = self._made.get(id(value), (None, None, None))
        if alive and alive() is value and seen_at == version(value):
            return op
        op = self._note(value, "given", None, {})
        op.weight = self._names.get(id(value))
        with unmoded():
            steady = op.weight and (value.requires_grad or value.numel() > MAX_STATE)
            op.native = value.detach() if steady else copy(value)
        return op

    def _note(self, tensor: Any, name: str, function: Any, arguments: dict[Any, Any]) -> Op:
        with unmoded():
            op = Op(name, tuple(tensor.shape), dtype_name(tensor.dtype), function, arguments)
        if function:
            op.source, op.layer, op.signature = _caller(), self._running[-1], signature_of(name)
        made, key = self._made, id(tensor)
        made[key] = weakref.ref(tensor, lambda _: made.pop(key, None)), version(tensor), op
        return op


class _Natives:
    export = staticmethod(export)

    def __init__(self, upcast_from: str | None) -> None:
        self._upcast_from = upcast_from

    def like(self, values: Array, native: Any) -> Any:
        with unmoded():
            new = borrow(Tensor.of(values))
            if isinstance(native, (tuple, list)) and native and is_plain(native[0]):
                return fitted(new, native[0].device).to(native[0].device)
            if not isinstance(native, torch.Tensor):
                return new
            if new.is_floating_point() != native.is_floating_point():
                return fitted(new, native.device).to(native.device)
            # A 16-bit model that runs in float64 must not round a trial's values on the way in.
            upcast = self._upcast_from in HALF and dtype_name(native.dtype) == self._upcast_from
            widest = torch.float64 if holds_float64(native.device) else torch.float32
            dtype = widest if upcast else native.dtype
            if new.shape == native.shape:  # with its strides, which a later `view` relies on
                return torch.empty_like(native, dtype=dtype).copy_(new)
            return new.to(native.device, dtype)

    def running(self) -> ContextManager[None]:
        return running(self._upcast_from)


def _on_a_copy(func: Callable[..., Any], target: Any, *args: Any, **kwargs: Any) -> Any:
    target = copy(target)
    func(target, *args, **kwargs)
    return target


def _is_switch(func: Any) -> bool:
    """A call that handed its argument back, but would not have with other settings."""
    return "dropout" in _name(func)


def _name(func: Any) -> str:
    name = getattr(func, "__name__", "")
    if name == "__get__":  # a property, such as `.T`
        name = getattr(func.__self__, "__name__", name)
    name = name.strip("_")
    return _SYNONYMS.get(name, name)


def _caller() -> str:
    frame: Any = sys._getframe(1)
    while frame and frame.f_code.co_filename.startswith(_PLUMBING):
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else ""
