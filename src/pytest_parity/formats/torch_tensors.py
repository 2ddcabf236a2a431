"""The tensors that `torch.save` pickles, in every layout."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ..core.tensors import Array
from .checkpoint import Entry, Unread, on_disk, reading
from .dtypes import CODED, encode, stored_as, unpack, upcast_dtype
from .limits import EXPANSION, Damaged, checked_shape
from .pickled_arrays import array_entry, is_array
from .pickles import PERSISTENT, Pickled
from .sparse import densified

_STORAGES = {
    "Double": "float64", "Float": "float32", "Half": "float16", "BFloat16": "bfloat16",
    "Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8",
    "Bool": "bool", "ComplexFloat": "complex64", "ComplexDouble": "complex128",
    "QInt8": "int8", "QUInt8": "uint8", "QInt32": "int32", "Untyped": "uint8",
}  # fmt: skip
DTYPES = {*_STORAGES.values(), "uint16", "uint32", "uint64", *(d for d in CODED if "float8" in d)}
_FLOAT4_PAIRS = "float4_e2m1fn_x2"
_DENSE = ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3")
_MOVED = ("_rebuild_device_tensor_from_cpu_tensor", "_rebuild_device_tensor_from_numpy")
_TENSORS = (
    *_DENSE, *_MOVED, "_rebuild_xla_tensor", "_rebuild_qtensor", "_rebuild_sparse_tensor",
    "_rebuild_meta_tensor_no_storage", PERSISTENT,
)  # fmt: skip

# A storage's size in bytes, and its offset in the file or else a function that unpacks it.
Storage = tuple[int, "int | Callable[[], bytes]"]


class Unsupported(Damaged):
    """One tensor cannot be read, though the rest of its file can."""


def storage_dtype(storage: Pickled) -> str:
    kind = storage.args[1].name.rpartition(".")[2].removesuffix("Storage")
    if kind not in _STORAGES:
        raise Unsupported(f"its {kind}Storage is not supported")
    return _STORAGES[kind]


def unwrapped(node: Any) -> tuple[Any, dict[Any, Any]]:
    """The tensor in a parameter or a subclass, and the attributes that were set on that."""
    attributes: dict[Any, Any] = {}
    for _ in range(3):  # a parameter of a subclass of a parameter, at most
        if torch_function(node).startswith("_rebuild_parameter"):
            node, state = node.args[0], node.args[3:]
        elif torch_function(node).startswith("_rebuild_from_type"):
            node, state = Pickled(node.args[0].name, node.args[2]), node.args[3:]
        else:
            break
        if state:
            attributes |= fields_of(state[0])
    return node, attributes


def is_torch_tensor(node: Any) -> bool:
    inner, _ = unwrapped(node)
    return torch_function(inner) in _TENSORS


def torch_function(node: Any) -> str:
    """The name of the function of torch's whose result this is, if it is one."""
    if not isinstance(node, Pickled) or node.args is None:
        return ""
    return node.name.rpartition(".")[2] if node.name.startswith(("torch.", PERSISTENT)) else ""


def fields_of(state: Any) -> dict[Any, Any]:
    """The attributes in an object's pickled state."""
    if state is None:
        return {}
    if isinstance(state, dict):
        return state
    if isinstance(state, Pickled) and state.items:
        return state.items
    if isinstance(state, tuple) and all(part is None or type(part) is dict for part in state):
        fields = {}  # of its `__dict__` and of its slots
        for part in filter(None, state):
            fields.update(part)
        return fields
    return {"state": state}


@dataclass(frozen=True)
class TorchTensors:
    """Reads those of one pickle."""

    path: Path
    storage: Callable[[str], Storage]

    def read(self, name: str, tensor: Any) -> list[Entry | Unread]:
        call, _ = unwrapped(tensor)
        try:
            if torch_function(call) == "_rebuild_sparse_tensor":
                return [*self._sparse(name, call)]
            return [self._whole(name, call)]
        except Unsupported as error:
            return [Unread(name, str(error), is_tensor=True)]

    def _whole(self, name: str, node: Any) -> Entry:
        if is_array(node):
            return array_entry(self.path, name, node)
        call = unwrapped(node)[0]
        how = torch_function(call)
        if how in _DENSE:
            return self._dense(name, call)
        if how == "_rebuild_qtensor":
            return self._dequantised(name, call)
        if how == PERSISTENT:  # a storage that was saved by itself
            dtype = storage_dtype(call)
            count = self.storage(call.args[2])[0] // stored_as(dtype).itemsize
            return self._strided(name, dtype, call, 0, (count,), (1,))
        if how in (*_MOVED, "_rebuild_xla_tensor"):
            return _cast(self._whole(name, call.args[0]), call.args[1].name.removeprefix("torch."))
        raise Unsupported("it was saved from the meta device, so it has no values")

    def _dense(self, name: str, call: Pickled) -> Entry:
        # After the storage, the offset, the shape, the strides, `requires_grad` and the hooks.
        optional = call.args[6:]
        if torch_function(call).endswith("v3"):
            dtype, optional = optional[0].name.removeprefix("torch."), optional[1:]
        else:
            dtype = storage_dtype(call.args[0])
        if dtype == _FLOAT4_PAIRS:
            return _unpaired(self._strided(name, "uint8", *call.args[:4]))
        if dtype not in DTYPES:
            raise Unsupported(f"its dtype, {dtype}, is not supported")
        entry = self._strided(name, dtype, *call.args[:4])
        metadata = optional[0] if optional else None
        flags = [flag for flag, is_set in (metadata or {}).items() if is_set]
        return _resolved(entry, flags) if flags else entry

    def _strided(
        self, name: str, dtype: str, source: Pickled, start: int, declared: Any, strides: Any
    ) -> Entry:
        path, stored = self.path, stored_as(dtype)
        shape = checked_shape(name, declared, stored.itemsize)
        size, place = self.storage(source.args[2])
        extent = _checked_extent(name, start, shape, strides, size // stored.itemsize)
        identity = (path, self.storage, source.args[2], start, shape, tuple(strides))
        if isinstance(place, int) and _contiguous(shape, strides):
            entry = on_disk(path, place + start * stored.itemsize, name, shape, dtype)
            return replace(entry, storage=identity)

        def load() -> Array:
            with reading(path):
                if isinstance(place, int):
                    offset = place + start * stored.itemsize
                    flat = on_disk(path, offset, name, (extent,), dtype).load()
                else:
                    flat = np.frombuffer(place(), stored)[start : start + extent]
                steps = [step * stored.itemsize for step in strides]
                return np.ndarray(shape, stored, flat.data, strides=steps)  # checks its bounds

        return Entry(name, shape, dtype, load, storage=identity)

    def _dequantised(self, name: str, call: Pickled) -> Entry:
        codes = self._strided(name, storage_dtype(call.args[0]), *call.args[:4])
        _scheme, scale, zero, *channel_axis = call.args[4]  # none, with one scale for all

        def per_channel(given: Any) -> Array:
            values = self._whole(name, given).values() if isinstance(given, Pickled) else given
            shape = [-1 if [axis] == channel_axis else 1 for axis in range(len(codes.shape))]
            return np.asarray(values, np.float32).reshape(shape)

        def load() -> Array:
            with reading(self.path):
                shifted = codes.values().astype(np.float32) - per_channel(zero)
                return np.asarray(shifted * per_channel(scale)).reshape(codes.shape)

        return Entry(name, codes.shape, "float32", load)

    def _sparse(self, name: str, call: Pickled) -> list[Entry]:
        layout, parts = call.args
        kind = layout.args[0].removeprefix("torch.sparse_")
        *stored, size = parts[: 3 if kind == "coo" else 4]
        *indices, values = (self._whole(name, part) for part in stored)
        shape = checked_shape(name, size.args[0], stored_as(values.dtype).itemsize)

        def coordinates() -> Sequence[Array]:
            if kind == "coo":
                return list(indices[0].values())
            counts = np.diff(indices[0].values())
            if counts.sum() != indices[1].size or (counts < 0).any():
                raise Damaged(f"the indices of {name!r} do not fit its values")
            both = [np.repeat(np.arange(len(counts)), counts), indices[1].values()]
            return both if kind == "csr" else both[::-1]

        if kind == "coo" or (kind in ("csr", "csc") and len(indices[0].shape) == 1):
            return densified(self.path, name, shape, values, indices, coordinates)
        return densified(self.path, f"{name}.{kind}", shape, values, indices, None)


def _checked_extent(
    name: str, start: int, shape: tuple[int, ...], strides: Any, stored_elements: int
) -> int:
    """How many elements of its storage a tensor spans, from its first to its last."""
    if any(type(number) is not int or number < 0 for number in (start, *strides)):
        raise Damaged(f"{name!r} lies outside its storage")
    count = math.prod(shape)
    if count == 0:
        return 0
    extent: int = 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
    if start + extent > stored_elements:
        raise Damaged(f"{name!r} lies outside its storage")
    # An expanded tensor (stride 0) is larger than its storage; real ones are masks and ids.
    if count > max(EXPANSION * extent, 2**26):
        raise Damaged(f"{name!r} declares shape {shape} over only {extent} stored elements")
    return extent


def _resolved(entry: Entry, flags: list[str]) -> Entry:
    """torch saves `x.conj()` and `-x` as the bytes of `x`, with a flag."""
    if unknown := set(flags) - {"conj", "neg"}:
        raise Unsupported(f"it has the flag {unknown.pop()!r}, which is not supported")
    dtype = upcast_dtype(entry.dtype)

    def load() -> Array:
        values = entry.values().conj() if "conj" in flags else entry.values()
        return encode(-values if "neg" in flags else values, dtype)

    return Entry(entry.name, entry.shape, dtype, load)


def _cast(entry: Entry, dtype: str) -> Entry:
    if dtype not in DTYPES or dtype in (entry.dtype, *CODED):
        return entry
    return Entry(entry.name, entry.shape, dtype, lambda: encode(entry.values(), dtype))


def _unpaired(pairs: Entry) -> Entry:
    """torch counts the bytes of a float4 tensor, and other formats its elements."""
    shape = (*pairs.shape[:-1], 2 * math.prod(pairs.shape[-1:]))
    dtype = _FLOAT4_PAIRS.removesuffix("_x2")
    return Entry(
        pairs.name, shape, dtype, lambda: unpack(pairs.load().ravel(), dtype).reshape(shape)
    )


def _contiguous(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    if 0 in shape:
        return True
    long_axes = (axis for axis, size in enumerate(shape) if size > 1)
    return all(strides[axis] == math.prod(shape[axis + 1 :]) for axis in long_axes)
