"""Keeps what a backward pass will need within the memory budget."""

from __future__ import annotations

from contextlib import closing, contextmanager
from typing import Any, Callable, Iterator

import torch

from ...core.store import Store, budget_bytes
from ...core.tensors import Tensor
from .tensors import borrow, export, is_plain, on_accelerator, storage_of, version

# Saved tensors get a quarter of the budget: the captures hold half of it, and the backward pass
# has tensors of its own.
BUDGET_DIVISOR = 4

# What torch holds in the place of a saved tensor. It gives that tensor back.
Fetch = Callable[[], Any]


@contextmanager
def saving_to_disk(model: Any) -> Iterator[None]:
    hooks = getattr(getattr(torch.autograd, "graph", None), "saved_tensors_hooks", None)
    if hooks is None:  # before torch 1.10
        yield
        return
    weights = {storage_of(weight) for weight in model.parameters() if is_plain(weight)}
    room = budget_bytes() // BUDGET_DIVISOR

    def pack(tensor: Any) -> Fetch:
        nonlocal room
        if not _can_go_to_disk(tensor) or storage_of(tensor) in weights:
            return _in_memory(tensor)
        size = tensor.numel() * tensor.element_size()
        is_expanded = 0 in tensor.stride()  # on disk, each repeat would be written out
        if size <= room or is_expanded:
            room -= size
            return _in_memory(tensor)
        return _on_disk(tensor, store)

    def unpack(fetch: Fetch) -> Any:
        return fetch()

    with closing(Store(share=0)) as store, hooks(pack, unpack):
        yield


def _can_go_to_disk(tensor: Any) -> bool:
    if type(tensor) is not torch.Tensor or not is_plain(tensor):
        return False
    return bool(tensor.is_floating_point()) and not on_accelerator(tensor)


def _on_disk(tensor: Any, store: Store) -> Fetch:
    """It comes back with its layout in memory, which some kernels' backward relies on."""
    memory_order = sorted(range(tensor.dim()), key=lambda axis: -tensor.stride(axis))
    original_order = [memory_order.index(axis) for axis in range(tensor.dim())]
    values = export(tensor.permute(memory_order))
    kept, dtype = store.keep(values.data), values.dtype
    return lambda: borrow(Tensor(kept.get(), dtype)).permute(original_order)


def _in_memory(tensor: Any) -> Fetch:
    """With hooks, torch no longer checks that a saved tensor was not written to, so this does."""
    version_when_saved = version(tensor)
    tensor = tensor.detach()

    def fetch() -> Any:
        if version(tensor) != version_when_saved:
            raise RuntimeError("a tensor that the backward pass needs was written to")
        return tensor

    return fetch
