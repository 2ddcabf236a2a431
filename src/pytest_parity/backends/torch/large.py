"""Weights that are offloaded or mapped from files, which must not all come into memory."""

from __future__ import annotations

from collections import Counter
from contextlib import closing, contextmanager
from typing import Any, Callable, Iterator, Mapping, NamedTuple

import torch

from ...core.store import Store
from ...core.tensors import Tensor
from ..interrupts import undoing
from .tensors import accelerate_hooks, borrow, export, held, is_plain, storage_of, unmoded

# Elements. The pages of a smaller weight cost little.
LARGE = 1 << 18


class _Overlay(Mapping[str, Any]):
    """accelerate's table of a module's offloaded weights, with those that were written."""

    def __init__(self, stored: Any) -> None:
        self.stored = stored
        self.written: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Any:
        return self.written[name] if name in self.written else self.stored[name]

    def __iter__(self) -> Iterator[str]:
        yield from self.stored

    def __len__(self) -> int:
        return len(self.stored)


class _Offloader(NamedTuple):
    hook: Any  # accelerate's, which brings a weight in for each call
    key: str  # the hook's name for that weight


def _offloader(model: Any, name: str) -> _Offloader | None:
    """The nearest module's, from the one that holds the weight outwards."""
    parts = name.split(".")
    for depth in reversed(range(len(parts))):
        module = model.get_submodule(".".join(parts[:depth]))
        for hook in accelerate_hooks(module):
            if getattr(hook, "offload", False) and hook.weights_map is not None:
                return _Offloader(hook, ".".join(parts[depth:]))
    return None


def read_offloaded(model: Any, name: str, hollow: Any) -> Any:
    """None if it is on the meta device for another reason."""
    offloader = _offloader(model, name)
    if offloader is None:
        return None
    with unmoded():
        return offloader.hook.weights_map[offloader.key].to(hollow.dtype)


def write_offloaded(model: Any, hollow: Any, tensor: Tensor | None) -> None:
    """To each of its names. None, or the values in its file, leave the hook as it was."""
    for name, weight in model.state_dict(keep_vars=True).items():
        offloader = _offloader(model, name) if weight is hollow else None
        if offloader:
            _overlay(offloader, hollow.dtype, tensor)


def _overlay(offloader: _Offloader, dtype: Any, tensor: Tensor | None) -> None:
    hook, key = offloader
    table = hook.weights_map
    overlay = table if isinstance(table, _Overlay) else _Overlay(table)
    with unmoded():
        values = None if tensor is None else borrow(tensor).to(dtype)
        if values is None or torch.equal(values, overlay.stored[key].to(dtype)):
            overlay.written.pop(key, None)
        else:
            overlay.written[key] = values
    hook.weights_map = overlay if overlay.written else overlay.stored


def _written_so_far(model: Any, name: str) -> Tensor | None:
    """None if an offloaded weight still has the values in its file."""
    offloader = _offloader(model, name)
    if offloader is None:
        return None
    written = getattr(offloader.hook.weights_map, "written", {})
    return export(written[offloader.key]) if offloader.key in written else None


@contextmanager
def substituting(model: Any) -> Iterator[Callable[[str, Callable[[], Tensor]], bool]]:
    """Points a large weight at other memory, where writing to it would copy its file's pages."""
    distinct = {id(tensor): tensor for tensor in held(model) if is_plain(tensor)}
    users = Counter(map(storage_of, distinct.values()))
    weights = model.state_dict(keep_vars=True)

    def substitute(name: str, values: Callable[[], Tensor]) -> bool:
        weight = weights.get(name)
        if type(weight) not in (torch.Tensor, torch.nn.Parameter):
            return False
        with unmoded():
            if weight.is_meta:
                undo.callback(write_offloaded, model, weight, _written_so_far(model, name))
                write_offloaded(model, weight, values())
                return True
            # Another tensor on the same memory would go on seeing the old values.
            if not _is_large(weight) or users[storage_of(weight)] > 1:
                return False
            undo.callback(_point, weight, weight.data)
            _point(weight, borrow(values()))
        return True

    with undoing() as undo:
        yield substitute


def spill(model: Any) -> None:
    """Into a file with no name, from which the system reads and drops them as it needs."""
    with closing(Store(0)) as store, unmoded():
        for weight in filter(_is_large, model.parameters()):
            tensor = export(weight)
            _point(weight, borrow(Tensor(store.keep(tensor.data).get(), tensor.dtype)))


def _is_large(weight: Any) -> bool:
    """And of a kind that can be pointed at the memory of a numpy array."""
    if type(weight) not in (torch.Tensor, torch.nn.Parameter) or not is_plain(weight):
        return False
    if not weight.is_floating_point() or weight.element_size() == 1:  # numpy has no float8
        return False
    return bool(weight.device.type == "cpu" and weight.is_contiguous() and weight.numel() >= LARGE)


def _point(weight: Any, memory: Any) -> None:
    with unmoded():
        weight.data = memory
