"""Puts a model back as it was: its attributes, the containers in them, and its tensors' values."""

from __future__ import annotations

import functools
import logging
from collections import defaultdict, deque
from contextlib import contextmanager
from types import ModuleType
from typing import Any, Iterator

import torch
from torch.nn.parameter import is_lazy

from ..interrupts import uninterrupted
from .tensors import is_plain, storage_of, unmoded, version, writing
from .writes import unwatched, watching

# A larger buffer, like a parameter, is copied only when it is about to be written to. A smaller
# one is copied at once, since a kernel such as batch norm's writes unannounced.
MAX_STATE = 1 << 18
# From a module's attribute to a tensor in the list of a layer of its cache.
MAX_DEPTH = 8
_SCALARS = frozenset([bool, int, float, str, type(None)])


@contextmanager
def keeping_state(model: Any) -> Iterator[None]:
    """Even under `no_grad`, a run may update statistics, fill a table or rescale a weight."""
    with unmoded():
        snapshot = _Snapshot(model)
    try:
        with watching(snapshot.before_writes()):
            yield
    finally:
        with uninterrupted(), unmoded():
            snapshot.restore()


class _Values:
    """One tensor's memory, and a copy of it once one is made."""

    def __init__(self, tensor: Any) -> None:
        self.tensor, self.data, self.version = tensor, tensor.data, version(tensor)
        self.copy: Any = None
        self.in_graph = tensor.grad_fn is not None

    def keep(self) -> None:
        with unmoded():
            self.copy = self.data.clone()

    def is_lost(self) -> bool:
        return self.copy is None and version(self.tensor) != self.version and not self._moved()

    def restore(self) -> None:
        # A cache that was written to under autograd could no longer be copied.
        if self.tensor.grad_fn is not None and not (self.in_graph or self.tensor._is_view()):
            self.tensor.detach_()
        if self._moved():
            self.tensor.data = self.data
        if self.copy is not None and not torch.equal(self.data, self.copy):
            with writing(self.data), unwatched():
                self.data.copy_(self.copy)

    def _moved(self) -> bool:
        now, then = self.tensor, self.data
        return bool(now.data_ptr() != then.data_ptr() or now.shape != then.shape)


class _Snapshot:
    def __init__(self, model: Any) -> None:
        self._seen: set[int] = set()
        self._tensors: list[_Values] = []
        # For each module: its outline, and each of its containers with what that held.
        self._modules: list[tuple[Any, Any, list[tuple[Any, Any]]]] = []
        for module in model.modules():
            self._modules.append((module, _outline(module), []))
            if vars(module).get("max_norm"):  # an embedding that clips its rows
                self._visit(module._parameters.get("weight"), 0, at_once=True)
            training = bool(getattr(module, "training", False))
            for buffer in module._buffers.values():
                self._visit(buffer, 0, at_once=training)
            self._visit(vars(module), 0)

    def _visit(self, value: Any, depth: int, at_once: bool = False) -> None:
        if id(value) in self._seen or depth > MAX_DEPTH:
            return
        self._seen.add(id(value))
        if isinstance(value, torch.Tensor):
            if not is_lazy(value) and is_plain(value):
                self._tensors.append(_Values(value))
                small = not isinstance(value, torch.nn.Parameter) and value.numel() <= MAX_STATE
                if at_once or small:
                    self._tensors[-1].keep()
            return
        items = _items(value)
        if isinstance(value, (dict, list, set, deque)):
            self._modules[-1][2].append((value, items))
        for item in items.values() if isinstance(items, dict) else items:
            if type(item) not in _SCALARS:
                self._visit(item, depth + 1)

    def before_writes(self) -> dict[int, Any]:
        sharing = defaultdict(list)
        for values in self._tensors:
            if values.copy is None and type(values.data) is torch.Tensor:
                with unmoded():
                    sharing[storage_of(values.data)].append(values)
        return {storage: functools.partial(_keep, each) for storage, each in sharing.items()}

    def restore(self) -> None:
        # Half of a change, such as a weight rescaled and the flag that says so, is the worst.
        if any(values.is_lost() for values in self._tensors):
            return
        for values in self._tensors:
            values.restore()
        for module, outline, containers in self._modules:
            if _outline(module) == outline:  # or it has built itself, with random weights
                for container, items in containers:
                    _refill(container, items)


def _keep(sharing: list[_Values]) -> None:
    for values in sharing:
        values.keep()


def _outline(module: Any) -> tuple[type, int, list[bool]]:
    weights = (weight for weight in module._parameters.values() if weight is not None)
    return type(module), len(module._modules), list(map(is_lazy, weights))


def _items(value: Any) -> Any:
    """A copy of what a container holds. For an ordinary object, such as a cache, its attributes."""
    if isinstance(value, dict):
        return dict(value.items())
    if isinstance(value, (list, tuple, set, deque)):
        return list(value)
    if callable(value) or isinstance(value, (ModuleType, logging.Logger)):
        return []
    return [getattr(value, "__dict__", None)]


def _refill(container: Any, items: Any) -> None:
    if not (container or items):
        return
    if isinstance(container, dict):
        same = list(container) == list(items) and _are_same(container.values(), items.values())
    else:
        same = len(container) == len(items) and _are_same(container, items)
    if not same:
        container.clear()
        (container.update if isinstance(container, (dict, set)) else container.extend)(items)


def _are_same(now: Any, then: Any) -> bool:
    return all(a is b for a, b in zip(now, then))
