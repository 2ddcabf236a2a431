"""Notes the autocast blocks of a run. Its outputs need not show them: a last norm stays float32."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Any, Iterator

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
    try:
        yield
    finally:
        _AUTOCAST.__enter__ = before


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
