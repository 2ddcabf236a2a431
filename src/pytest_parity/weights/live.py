"""A live model, or a state dict in memory, seen as a checkpoint."""

from __future__ import annotations

import io
import os
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any

from .. import backends
from ..backends.layout import Unit, units_of
from ..backends.protocol import Capability, Model
from ..core.modules import Weight
from ..core.tensors import Array, Tensor
from ..core.trees import children
from ..errors import UsageError
from ..formats.checkpoint import Checkpoint, Entry, Unread, held
from ..formats.dtypes import CODED, encode
from ..formats.limits import Damaged
from ..formats.nested import read_tree
from ..formats.opening import open_checkpoint


class Live:
    """A model's layers and weights, asked for once."""

    def __init__(self, model: Model, label: str) -> None:
        self.model, self.label = model, label
        self.layers = model.layers()
        self.weights = {weight.name: weight for layer in self.layers for weight in layer.weights}
        if Capability.WEIGHTS not in model.can:
            raise UsageError(
                f"the {label}'s backend, {model.backend.name}, does not show weights; use stage or "
                "bisect, or give parity.weights its checkpoint"
            )
        if not self.weights:
            raise UsageError(
                f"the {label} has no weights; if it makes them lazily, as Keras models do, "
                "call it once first"
            )

    @property
    def framework(self) -> str:
        return self.model.backend.name

    @cached_property
    def units(self) -> list[Unit]:
        return units_of(self.model.backend, self.layers)

    def values(self, name: str) -> Array:
        return self.model.read(name).values()

    def entry(self, weight: Weight) -> Entry:
        # Adapters upcast float8, which numpy lacks.
        dtype = "float32" if weight.dtype.startswith("float8") else weight.dtype
        return Entry(
            weight.name,
            weight.shape,
            dtype,
            partial(self._bits, weight.name, dtype),
            storage=weight.first_name,
            buffer=weight.buffer,
        )

    def _bits(self, name: str, dtype: str) -> Array:
        tensor = self.model.read(name)
        return tensor.data if tensor.dtype == dtype else encode(tensor.values(), dtype)

    def checkpoint(self) -> Checkpoint:
        entries = {name: self.entry(weight) for name, weight in self.weights.items()}
        return Checkpoint(self.label, self.framework, entries)


def is_bookkeeping(weight: Weight) -> bool:
    """A buffer that a model makes for itself, which a port need not have."""
    return weight.buffer and (not weight.persistent or weight.role == "num_batches_tracked")


def bookkeeping_names() -> set[str]:
    """What any backend's files call the numbers that are no weights, such as a count of steps."""
    return {name for backend in backends.declared().values() for name in backend.bookkeeping}


def tensor_of(entry: Entry) -> Tensor:
    if entry.dtype in CODED:  # a `Tensor` cannot hold these, so they are decoded
        return Tensor.of(entry.values())
    return Tensor(entry.load(), entry.dtype)


def open_weights(source: Any, label: str, key: str | None, ignore: Sequence[str]) -> Checkpoint:
    """A checkpoint's path or hub name, or a state dict."""
    if isinstance(source, (str, os.PathLike)):
        return open_checkpoint(source, key, ignore)
    if not isinstance(source, (Mapping, list, tuple)):
        raise UsageError(
            f"the {label} is a {type(source).__name__}; pass a model, a state dict, or the path "
            "of a checkpoint"
        )
    try:
        checkpoint = read_tree(source, key, _InMemory(), label, "state dict")
    except Damaged as error:
        raise UsageError(f"cannot read the {label}: {error}") from None
    if not checkpoint.entries:
        raise UsageError(f"the {label} holds no tensors, so there is nothing to compare")
    return checkpoint


class _InMemory:
    """The `Tree` of a state dict. An object that may hide weights stands in for a tensor."""

    def is_tensor(self, node: Any) -> bool:
        packed = type(node).__name__ == "ScriptObject"  # a quantised layer's weights
        return backends.is_tensor(node) or packed or backends.of_model(node) is not None

    def is_module(self, node: Any) -> bool:
        return False

    def children(self, node: Any) -> Mapping[Any, Any] | None:
        if isinstance(node, io.BytesIO):
            return {"bytes": node.getvalue()}
        return children(node)

    def attributes(self, node: Any) -> Mapping[Any, Any]:
        return {}

    def scalar(self, node: Any) -> Any:
        return None if backends.is_tensor(node) else node

    def read(self, name: str, tensor: Any) -> list[Entry | Unread]:
        if not backends.is_tensor(tensor):
            why = f"it is a {type(tensor).__name__}, not a tensor; put its tensors in its place"
            return [Unread(name, why)]
        exported = backends.export(tensor)
        return [held(name, exported.data, exported.dtype)]
