"""Notes the autocast blocks of a run, which its outputs need not show, and suspends them."""

from __future__ import annotations

from contextlib import contextmanager, nullcontext
from typing import Any, ContextManager, Iterator, cast

import torch

from .. import runs
from .tensors import devices_of, dtype_name, unmoded

# Before torch 1.10 there was CUDA's alone, in float16.
_AUTOCAST = getattr(torch, "autocast", None) or torch.cuda.amp.autocast
_enter = _AUTOCAST.__enter__
_DEVICES = ("cpu", "cuda", "mps", "xpu")

_models: list[Any] = []  # that the run in progress is known to call


@contextmanager
def calling(model: Any) -> Iterator[None]:
    """Meanwhile, a block for a device that this model is not on is no part of its arithmetic."""
    _models.append(model)
    try:
        yield
    finally:
        _models.pop()


@contextmanager
def noting_autocast() -> Iterator[None]:
    for device, dtype in _enclosing().items():
        _note(device, dtype)
    before, _AUTOCAST.__enter__ = _AUTOCAST.__enter__, _entering
    # A block keeps its casts of the weights, though they were altered or made without gradients.
    torch.clear_autocast_cache()
    try:
        yield
    finally:
        _AUTOCAST.__enter__ = before
        torch.clear_autocast_cache()


def suspending_autocast() -> ContextManager[None]:
    """On every device. Before torch 2.1 the guard is no context manager, and this does nothing."""
    guard = torch._C._DisableAutocast
    return cast(ContextManager[None], guard()) if hasattr(guard, "__enter__") else nullcontext()


def _entering(self: Any) -> Any:
    entered = _enter(self)
    if self._enabled:
        _note(getattr(self, "device", "cuda"), getattr(self, "fast_dtype", torch.float16))
    return entered


def _note(device_type: str, dtype: Any) -> None:
    used: set[str] = set()
    with unmoded():
        for model in _models:
            used.update(device.type for device in devices_of(model))
    used.discard("meta")
    if device_type in used or not used:
        runs.current().log.note_autocast(dtype_name(dtype))


def _enclosing() -> dict[str, Any]:
    """By device: the dtypes of the autocast blocks that the check itself was called in."""
    if hasattr(torch, "get_autocast_dtype"):  # from torch 2.4
        devices = filter(torch.amp.is_autocast_available, _DEVICES)
        return {d: torch.get_autocast_dtype(d) for d in devices if torch.is_autocast_enabled(d)}
    if not hasattr(torch, "autocast"):
        return {"cuda": torch.float16} if torch.is_autocast_enabled() else {}
    blocks = {"cpu": torch.get_autocast_cpu_dtype(), "cuda": torch.get_autocast_gpu_dtype()}
    enabled = {"cpu": torch.is_autocast_cpu_enabled(), "cuda": torch.is_autocast_enabled()}
    return {device: dtype for device, dtype in blocks.items() if enabled[device]}
