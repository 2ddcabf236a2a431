"""Notes the autocast blocks of a run, which its outputs need not show, and suspends them."""

from __future__ import annotations

from contextlib import contextmanager, nullcontext
from typing import Any, ContextManager, Iterator, cast

import torch

from .. import runs
from .tensors import dtype_name

# Before torch 1.10 there was CUDA's alone, in float16.
_AUTOCAST = getattr(torch, "autocast", None) or torch.cuda.amp.autocast
_enter = _AUTOCAST.__enter__
_DEVICES = ("cpu", "cuda", "mps", "xpu")


@contextmanager
def noting_autocast() -> Iterator[None]:
    for dtype in _enclosing():
        runs.current().log.note_autocast(dtype_name(dtype))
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
        runs.current().log.note_autocast(dtype_name(getattr(self, "fast_dtype", torch.float16)))
    return entered


def _enclosing() -> list[Any]:
    """The dtypes of the autocast blocks that the check itself was called in."""
    if hasattr(torch, "get_autocast_dtype"):  # from torch 2.4
        devices = filter(torch.amp.is_autocast_available, _DEVICES)
        return list(map(torch.get_autocast_dtype, filter(torch.is_autocast_enabled, devices)))
    if not hasattr(torch, "autocast"):
        return [torch.float16] if torch.is_autocast_enabled() else []
    blocks = [
        (torch.is_autocast_cpu_enabled(), torch.get_autocast_cpu_dtype()),
        (torch.is_autocast_enabled(), torch.get_autocast_gpu_dtype()),
    ]
    return [dtype for enabled, dtype in blocks if enabled]
