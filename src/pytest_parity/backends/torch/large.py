"""Weights that are offloaded or mapped from files, which must not all come into memory."""

from __future__ import annotations

from collections import Counter
from contextlib import closing, contextmanager
from typing import Any, Callable, Iterator, Mapping

import torch

from ...core.store import Store
from ...core.tensors import Tensor
from ..interrupts import undoing
from .tensors import borrow, export, held, is_plain, storage_of, unmoded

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


def _offloader(model: Any, name: str) -> tuple[Any, str] | None:
    """The hook that brings a weight in for each call, and its name for it."""
    parts = name.split(".")
    for depth in reversed(range(len(parts))):
        hook = vars(model.get_submodule(".".join(parts[:depth]))).get("_hf_hook")
        for each in getattr(hook, "hooks", [hook]):
            if getattr(each, "offload", False) and each.weights_map is not None:
                return each, ".".join(parts[depth:])
    return None


def read_offloaded(model: Any, name: str, hollow: Any) -> Any:
    """None if it is on the meta device for another reason."""
    found = _offloader(model, name)
    with unmoded():
        return found and found[0].weights_map[found[1]].to(hollow.dtype)


def write_offloaded(model: Any, name: str, hollow: Any, tensor: Tensor | None) -> None:
    """To each of its names. None, or the values in its file, leave the hook as it was."""
    for alias, weight in model.state_dict(keep_vars=True).items():
        if weight is hollow and (found := _offloader(model, alias)):
            hook, key = found
            table = hook.weights_map
            overlay = table if isinstance(table, _Overlay) else _Overlay(table)
            with unmoded():
                values = tensor and borrow(tensor).to(hollow.dtype)
                if values is None or torch.equal(values, overlay.stored[key].to(hollow.dtype)):
                    overlay.written.pop(key, None)
                else:
                    overlay.written[key] = values
            hook.weights_map = overlay if overlay.written else overlay.stored


@contextmanager
def substituting(model: Any) -> Iterator[Callable[[str, Callable[[], Tensor]], bool]]:
    """Points a large weight at other memory, where writing to it would copy its file's pages."""
    users = Counter(
        storage_of(each) for each in {id(t): t for t in held(model) if is_plain(t)}.values()
    )
    weights = model.state_dict(keep_vars=True)

    def substitute(name: str, values: Callable[[], Tensor]) -> bool:
        weight = weights.get(name)
        if type(weight) not in (torch.Tensor, torch.nn.Parameter):
            return False
        with unmoded():
            if weight.is_meta:
                undo.callback(write_offloaded, model, name, weight, read_back(name, weight))
                write_offloaded(model, name, weight, values())
                return True
            if not _is_large(weight) or users[storage_of(weight)] > 1:
                return False
            undo.callback(_point, weight, weight.data)
            _point(weight, borrow(values()))
        return True

    def read_back(name: str, weight: Any) -> Tensor | None:
        hook, key = _offloader(model, name) or (None, "")
        written = getattr(getattr(hook, "weights_map", None), "written", {})
        return export(written[key]) if key in written else None

    with undoing() as undo:
        yield substitute


def spill(model: Any) -> None:
    """Into a file with no name, from which the system reads and drops them as it needs."""
    with closing(Store(0)) as store, unmoded():
        for weight in filter(_is_large, model.parameters()):
            tensor = export(weight)
            _point(weight, borrow(Tensor(store.keep(tensor.data).get(), tensor.dtype)))


def _is_large(weight: Any) -> bool:
    plain = type(weight) in (torch.Tensor, torch.nn.Parameter) and is_plain(weight)
    wide = plain and weight.is_floating_point() and weight.element_size() > 1
    return bool(
        wide and weight.device.type == "cpu" and weight.is_contiguous() and weight.numel() >= LARGE
    )


def _point(weight: Any, memory: Any) -> None:
    with unmoded():
        weight.data = memory
