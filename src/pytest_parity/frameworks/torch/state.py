"""Running torch code without leaving a trace."""

from __future__ import annotations

from contextlib import ExitStack, contextmanager
from typing import Any, Iterator

import torch

from .tensors import unmoded


@contextmanager
def running(wide: str | None) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        if wide:
            from .upcast import in_float64  # needs a newer torch than the rest does

            stack.enter_context(in_float64(wide))
        yield


@contextmanager
def keeping_rng() -> Iterator[None]:
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with torch.random.fork_rng(devices=list(devices)):
        yield


@contextmanager
def keeping_state(model: Any) -> Iterator[None]:
    """A module in training mode updates its running statistics even under `no_grad`."""
    saved = [
        (module, name, buffer, buffer.detach().clone())
        for module in model.modules()
        if getattr(module, "training", False)
        for name, buffer in module._buffers.items()
        if buffer is not None
    ]
    try:
        yield
    finally:
        with unmoded(), torch.no_grad():
            for module, name, buffer, values in saved:
                if buffer.shape == values.shape and not torch.equal(buffer, values):
                    buffer.copy_(values)
                module._buffers[name] = buffer
