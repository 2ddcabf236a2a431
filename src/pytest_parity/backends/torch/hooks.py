"""Seeing, and replacing, the tensors that enter and leave torch modules."""

from __future__ import annotations

import functools
import weakref
from contextlib import ExitStack, contextmanager
from typing import Any, Callable, Iterator

import torch

from ...core.taps import Hook
from ...core.tensors import Tensor
from .. import runs
from ..interrupts import undoing
from ..introspection import patched
from ..watcher import Watcher
from .compiled import eagerly
from .structure import modules
from .tensors import borrow, export, fitted, held, is_plain, storage_of, unmoded, version, writing

_FUSING = frozenset(["activation_relu_or_gelu", "enable_nested_tensor", "use_nested_tensor"])


@contextmanager
def intercept(model: Any, hook: Hook) -> Iterator[None]:
    owned = {storage_of(tensor) for tensor in held(model) if is_plain(tensor)}
    overwritten = _Overwritten()
    replace = functools.partial(overwrite, owned, keep=overwritten.keep)
    watcher = Watcher(hook, is_plain, export, replace, version, _like)
    with undoing() as undo, wrapping(model, watcher.around):
        undo.callback(overwritten.restore)
        yield


class _Overwritten:
    """The true values of replaced tensors, for as long as those live.

    One that outlives the run is held somewhere, as by an `lru_cache`, and will be used again.
    """

    def __init__(self) -> None:
        self._kept: dict[Any, tuple[Any, Any]] = {}

    def keep(self, tensor: Any) -> None:
        kept = self._kept
        whole = tensor if tensor._base is None else tensor._base
        alive = _IdentityRef(whole, lambda alive: kept.pop(alive, None))
        kept[alive] = tensor.data, tensor.data.clone()

    def restore(self) -> None:
        with unmoded():
            while self._kept:
                memory, values = self._kept.popitem()[1]
                with writing(memory):
                    memory.copy_(values)


class _IdentityRef(weakref.ref):  # type: ignore[type-arg]
    """Known by its own identity, since tensors compare element by element."""

    __hash__, __eq__ = object.__hash__, object.__eq__


@contextmanager
def wrapping(model: Any, around: Callable[..., Any]) -> Iterator[None]:
    """Route every call of every submodule through `around(path, function, args, kwargs)`."""
    with ExitStack() as stack:
        stack.enter_context(eagerly())
        _unfuse(stack, model)
        for path, module in modules(model):
            _wrap(stack, path, module, around)
        yield


def _unfuse(stack: ExitStack, model: Any) -> None:
    """The fused transformer layer calls none of its submodules."""
    fused = getattr(torch.backends, "mha", None)
    if fused:
        stack.callback(fused.set_fastpath_enabled, fused.get_fastpath_enabled())
        fused.set_fastpath_enabled(False)
        return
    for module in model.modules():  # before torch 2.3, by the flags that only that path reads
        if isinstance(module, (torch.nn.TransformerEncoder, torch.nn.TransformerEncoderLayer)):
            for flag in _FUSING.intersection(vars(module)):
                stack.enter_context(patched(module, flag, False))


def _wrap(stack: ExitStack, path: str, module: Any, around: Callable[..., Any]) -> None:
    """Wrap the whole call, so the module's own hooks count as its work, and a bare `forward`."""
    inside = False

    def wrap(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            nonlocal inside
            if inside:
                return function(*args, **kwargs)
            inside = True
            try:
                return around(path, function, args, kwargs)
            finally:
                inside = False

        return wrapper

    for name in ("_call_impl", "forward"):
        if hasattr(module, name):  # a scripted container has no forward
            stack.enter_context(patched(module, name, wrap(getattr(module, name))))


def overwrite(
    owned: set[int], old: Any, new: Tensor, keep: Callable[[Any], None] | None = None
) -> Any:
    """In place, so that code which holds on to the tensor, as a residual does, sees it too.

    Where that cannot be, it gives a new tensor. `owned` are the storages of the model's own.
    """
    with unmoded(), torch.no_grad():
        if _is_expanded(old) or storage_of(old) in owned or _held_as(old) != old.dtype:
            return _like(new, old)
        if keep:
            keep(old)
        return old.copy_(fitted(borrow(new), old.device))


def _is_expanded(tensor: Any) -> bool:
    """Several of its elements are then one in memory, and cannot take different values."""
    return any(stride == 0 and size > 1 for stride, size in zip(tensor.stride(), tensor.shape))


def _held_as(native: Any) -> Any:
    """In a run in float64, a 16-bit tensor is a stored table, and would round what replaces it."""
    half = native.dtype in (torch.float16, torch.bfloat16)
    return torch.float32 if half and runs.current().options.upcast_from else native.dtype


def _like(values: Tensor, native: Any) -> Any:
    with unmoded():
        on_host = fitted(borrow(values), native.device)
        dtype = _held_as(native)
        return on_host.to(native.device, dtype, copy=True, memory_format=torch.contiguous_format)
