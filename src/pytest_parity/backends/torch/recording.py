"""Records torch's calls, and opens up the fused ones."""

from __future__ import annotations

import functools
from contextlib import nullcontext
from typing import Any, Callable, ContextManager

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from ...core.modules import join
from ...core.tensors import HALF, Array, Tensor
from ...core.trees import leaves
from .. import recording
from ..programs import Op, Program
from .recurrent import TRUSTING, guarded
from .signatures import signature_of
from .snapshot import MAX_STATE
from .state import running
from .structure import find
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

_SYNONYMS = {
    **dict.fromkeys(["radd", "iadd"], "add"),
    **dict.fromkeys(["isub", "subtract"], "sub"),
    **dict.fromkeys(["rmul", "imul", "multiply"], "mul"),
    **dict.fromkeys(["truediv", "itruediv", "true_divide", "divide"], "div"),
    **dict.fromkeys(["concat", "concatenate"], "cat"),
    "clip": "clamp",
}
_FUSED = ("scaled_dot_product_attention", "multi_head_attention_forward")


class Recording(recording.Recording):
    """A tensor that was written to behind its back, as a patched one is, counts as given."""

    model: Any = None

    def recording(self) -> ContextManager[None]:
        return _Calls(self)

    def weight_named(self, native: Any) -> str | None:
        """An offloaded weight is a new tensor in each call of its module."""
        name, path = super().weight_named(native), self._running[-1]
        if name or self.model is None or not isinstance(native, torch.nn.Parameter):
            return name
        own = find(self.model, path)._parameters.items()
        return next((join(path, role) for role, weight in own if weight is native), None)

    def program(self, native: Any) -> Program | None:
        program = super().program(native)
        if program:
            program.calls = program
        return program

    def describe(self, value: Any) -> tuple[tuple[int, ...], str] | None:
        if not is_plain(value):
            return None
        with unmoded():
            return tuple(value.shape), dtype_name(value.dtype)

    def export(self, native: Any) -> Tensor:
        return export(native)

    def version(self, native: Any) -> int:
        return version(native)

    def kept(self, native: Any, is_weight: bool) -> Any:
        with unmoded():
            steady = is_weight and (native.requires_grad or native.numel() > MAX_STATE)
            return native.detach() if steady else copy(native)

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
            upcast = self.upcast_from in HALF and dtype_name(native.dtype) == self.upcast_from
            widest = torch.float64 if holds_float64(native.device) else torch.float32
            dtype = widest if upcast else native.dtype
            if new.shape == native.shape:  # with its strides, which a later `view` relies on
                return torch.empty_like(native, dtype=dtype).copy_(new)
            return new.to(native.device, dtype)

    def running(self) -> ContextManager[None]:
        return running(self.upcast_from)

    def parts(self, op: Op, call: Callable[[], Any]) -> list[tuple[str, list[Any], Any]]:
        if op.name not in _FUSED:
            return []
        with _plain_attention(), _Kernels() as kernels:
            call()
        parts: list[tuple[str, list[Any], Any]] = kernels.parts
        return parts


class _Calls(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, log: Recording) -> None:
        super().__init__()
        self._log = log

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        arguments, name = self._log.arguments(args, kwargs), _name(func)
        target = args[0] if args and is_plain(args[0]) else None
        before = None if target is None else version(target)
        result = made = func(*args, **kwargs)
        if target is not None and version(target) != before:
            func, made = functools.partial(_on_a_copy, func), target
        # A dropout hands its argument back, but would not with other settings.
        elif kwargs.get("out") is not None or (result is target and "dropout" not in name):
            return result
        func = guarded(name, func, args) if name in TRUSTING else func
        self._log.note(name, func, arguments, made, signature_of(name))
        return result


class _Kernels(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.parts: list[tuple[str, list[Any], Any]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given = [each for each in leaves((args, kwargs)).values() if is_plain(each)]
        name = func.__name__.partition(".")[0].strip("_")
        self.parts += [(name, given, each) for each in leaves(result).values() if is_plain(each)]
        return result


def _plain_attention() -> ContextManager[None]:
    """Before torch 2.3 there is no asking for it, and an attention stays one step."""
    kernels = getattr(torch.nn, "attention", None)
    return kernels.sdpa_kernel(kernels.SDPBackend.MATH) if kernels else nullcontext()


def _on_a_copy(func: Callable[..., Any], target: Any, *args: Any, **kwargs: Any) -> Any:
    target = copy(target)
    func(target, *args, **kwargs)
    return target


def _name(func: Any) -> str:
    name = getattr(func, "__name__", "")
    if name == "__get__":  # a property, such as `.T`
        name = getattr(func.__self__, "__name__", name)
    name = name.strip("_")
    return _SYNONYMS.get(name, name)
