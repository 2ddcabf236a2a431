"""Tells of a write to a tensor just before it, so that a large one is copied only if it changes.

A torch mode would see writes too, but it would take the model off its compiled or fused path.
"""

from __future__ import annotations

import functools
from contextlib import ExitStack, contextmanager
from typing import Any, Callable, Dict, Iterator

import torch

from .tensors import storage_of

_OPERATORS = "setitem iadd isub imul itruediv ifloordiv imod ipow iand ior ixor"
_METHODS = [
    *(f"__{name}__" for name in _OPERATORS.split()),
    *(name for name in dir(torch.Tensor) if name.endswith("_") and not name.startswith("_")),
]
_KEEP_VALUES = ("requires_grad_", "detach_", "share_memory_")

Callbacks = Dict[int, Callable[[], None]]  # by storage. Each is called at most once

_watches: list[Callbacks] = []


@contextmanager
def watching(callbacks: Callbacks) -> Iterator[None]:
    with ExitStack() as stack:
        if not _watches:
            for name, method in _announcing().items():
                original = vars(torch.Tensor).get(name)
                setattr(torch.Tensor, name, method)
                if original:
                    stack.callback(setattr, torch.Tensor, name, original)
                else:  # it is inherited
                    stack.callback(delattr, torch.Tensor, name)
        _watches.append(callbacks)
        stack.callback(_watches.pop)
        yield


@contextmanager
def unwatched() -> Iterator[None]:
    """For a write that its maker undoes."""
    suspended = list(_watches)
    _watches[:] = [{} for _ in suspended]
    try:
        yield
    finally:
        _watches[:] = suspended


@functools.lru_cache(maxsize=None)
def _announcing() -> dict[str, Callable[..., Any]]:
    def announcing(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def write(self: Any, *args: Any, **kwargs: Any) -> Any:
            _announce(self)
            return method(self, *args, **kwargs)

        return write

    names = (name for name in _METHODS if name not in _KEEP_VALUES)
    methods = {name: getattr(torch.Tensor, name, None) for name in names}
    return {name: announcing(method) for name, method in methods.items() if callable(method)}


def _announce(tensor: Any) -> None:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return
    try:
        storage = storage_of(tensor)
    except RuntimeError:  # sparse, or under vmap
        return
    for callbacks in _watches:
        if storage in callbacks:
            callbacks.pop(storage)()
