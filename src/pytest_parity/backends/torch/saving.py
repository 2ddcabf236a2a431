"""Keeps what a backward pass will need within the memory budget."""

from __future__ import annotations

from contextlib import closing, contextmanager
from typing import Any, Callable, Iterator

import torch

from ...core.store import Store, budget_bytes
from ...core.tensors import Tensor
from .tensors import borrow, export, is_plain, on_accelerator, storage_of, version

# Of the budget. The captures hold half of it, and the backward pass has tensors of its own.
SHARE = 4


@contextmanager
def saving_to_disk(model: Any) -> Iterator[None]:
    hooks = getattr(getattr(torch.autograd, "graph", None), "saved_tensors_hooks", None)
    if hooks is None:  # before torch 1.10
        yield
        return
    weights = {storage_of(weight) for weight in model.parameters() if is_plain(weight)}
    room = budget_bytes() // SHARE

    def pack(tensor: Any) -> Callable[[], Any]:
        nonlocal room
        if not _can_go_to_disk(tensor) or storage_of(tensor) in weights:
            return _unchanged(tensor)
        size = tensor.numel() * tensor.element_size()
        is_expanded = 0 in tensor.stride()  # on disk, each repeat would be written out
        if size <= room or is_expanded:
            room -= size
            return _unchanged(tensor)
        return _on_disk(tensor, store)

    with closing(Store(share=0)) as store, hooks(pack, lambda fetch: fetch()):
        yield


def _can_go_to_disk(tensor: Any) -> bool:
    if type(tensor) is not torch.Tensor or not is_plain(tensor):
        return False
    return bool(tensor.is_floating_point()) and not on_accelerator(tensor)


def _on_disk(tensor: Any, store: Store) -> Callable[[], Any]:
    """In the order in which it lies in memory, which some kernels' backward relies on."""
    order = sorted(range(tensor.dim()), key=lambda axis: -tensor.stride(axis))
    values = export(tensor.permute(order))
    kept, dtype = store.keep(values.data), values.dtype
    back = [order.index(axis) for axis in range(len(order))]
    return lambda: borrow(Tensor(kept.get(), dtype)).permute(back)


def _unchanged(tensor: Any) -> Callable[[], Any]:
    """With hooks, torch leaves this check to us."""
    tensor, then = tensor.detach(), version(tensor)

    def fetch() -> Any:
        if version(tensor) != then:
            raise RuntimeError("a tensor that the backward pass needs was written to")
        return tensor

    return fetch
