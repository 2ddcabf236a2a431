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


class _TensorState:
    """One tensor's memory, and a copy of it once one is made."""

    def __init__(self, tensor: Any) -> None:
        self.tensor, self.data, self.version = tensor, tensor.data, version(tensor)
        self.copy: Any = None
        self.in_graph = tensor.grad_fn is not None

    def keep(self) -> None:
        with unmoded():
            self.copy = self.data.clone()

    def is_lost(self) -> bool:
        """Whether it was written to unannounced, so that there is no copy to put back."""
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


class _ModuleState:
    """One module's containers, each with what it held. Its own attributes are one of them."""

    def __init__(self, module: Any) -> None:
        self.module, self.outline = module, _outline(module)
        self.containers: list[tuple[Any, Any]] = []

    def restore(self) -> None:
        if _outline(self.module) != self.outline:  # it has built itself, with random weights
            return
        for container, items in self.containers:
            _refill(container, items)


class _Snapshot:
    def __init__(self, model: Any) -> None:
        self._seen: set[int] = set()
        self._tensors: list[_TensorState] = []
        self._modules: list[_ModuleState] = []
        for module in model.modules():
            self._modules.append(_ModuleState(module))
            if vars(module).get("max_norm"):  # an embedding that clips its rows
                self._visit(module._parameters.get("weight"), 0, at_once=True)
            training = bool(getattr(module, "training", False))
            for buffer in module._buffers.values():
                self._visit(buffer, 0, at_once=training)
            self._visit(vars(module), 0)

    def _visit(self, value: Any, depth: int, at_once: bool = False) -> None:
        """With `at_once`, a tensor is copied now, whatever its size."""
        if id(value) in self._seen or depth > MAX_DEPTH:
            return
        self._seen.add(id(value))
        if isinstance(value, torch.Tensor):
            self._note_tensor(value, at_once)
            return
        items = _items(value)
        if isinstance(value, (dict, list, set, deque)):
            self._modules[-1].containers.append((value, items))
        inner = items.values() if isinstance(items, dict) else items
        for item in inner:
            if type(item) not in _SCALARS:
                self._visit(item, depth + 1)

    def _note_tensor(self, tensor: Any, at_once: bool) -> None:
        if is_lazy(tensor) or not is_plain(tensor):
            return
        state = _TensorState(tensor)
        self._tensors.append(state)
        is_small = not isinstance(tensor, torch.nn.Parameter) and tensor.numel() <= MAX_STATE
        if at_once or is_small:
            state.keep()

    def before_writes(self) -> dict[int, Any]:
        """By storage: a function that copies the tensors in it which are not copied yet."""
        by_storage = defaultdict(list)
        for state in self._tensors:
            if state.copy is None and type(state.data) is torch.Tensor:
                with unmoded():
                    by_storage[storage_of(state.data)].append(state)
        return {storage: functools.partial(_keep, states) for storage, states in by_storage.items()}

    def restore(self) -> None:
        # Half of a change, such as a weight rescaled and the flag that says so, is the worst.
        if any(state.is_lost() for state in self._tensors):
            return
        for state in self._tensors:
            state.restore()
        for module in self._modules:
            module.restore()


def _keep(states: list[_TensorState]) -> None:
    for state in states:
        state.keep()


def _outline(module: Any) -> tuple[type, int, list[bool]]:
    """What changes when a module builds itself in its first call, as a lazy one does."""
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
    if same:
        return
    container.clear()
    if isinstance(container, (dict, set)):
        container.update(items)
    else:
        container.extend(items)


def _are_same(now: Any, then: Any) -> bool:
    return all(a is b for a, b in zip(now, then))
