"""What `torch.save` pickles: tensors of every layout, modules, and the objects around them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from .checkpoint import Entry, Unread, on_disk, reading
from .dtypes import CODED, Array, encode, stored_as, unpack, upcast_dtype
from .limits import EXPANSION, Damaged, checked_shape
from .pickled_arrays import array_entry, as_number, is_array
from .pickles import PERSISTENT, Call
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
_MEMBERS = ("_parameters", "_buffers", "_modules")

# A storage's size in bytes, and its offset in the file or else a function that unpacks it.
Storage = tuple[int, "int | Callable[[], bytes]"]


class Unsupported(Damaged):
    """One tensor cannot be read, though the rest of its file can."""


@dataclass(frozen=True)
class Ready:
    """A tensor among pickled objects that was read some other way."""

    read: Callable[[str], list[Entry | Unread]]


def storage_dtype(storage: Call) -> str:
    kind = storage.args[1].name.rpartition(".")[2].removesuffix("Storage")
    if kind not in _STORAGES:
        raise Unsupported(f"its {kind}Storage is not supported")
    return _STORAGES[kind]


def _unwrapped(node: Any) -> tuple[Any, dict[Any, Any]]:
    """The tensor in a parameter or a subclass, and the attributes that were set on that."""
    attributes: dict[Any, Any] = {}
    for _ in range(3):  # a parameter of a subclass of a parameter, at most
        if _function(node).startswith("_rebuild_parameter"):
            node, state = node.args[0], node.args[3:]
        elif _function(node).startswith("_rebuild_from_type"):
            node, state = Call(node.args[0].name, node.args[2]), node.args[3:]
        else:
            break
        attributes |= _fields(state[0]) if state else {}
    return node, attributes


def _function(node: Any) -> str:
    if not isinstance(node, Call) or node.args is None:
        return ""
    return node.name.rpartition(".")[2] if node.name.startswith(("torch.", PERSISTENT)) else ""


def _fields(state: Any) -> dict[Any, Any]:
    if isinstance(state, dict):
        return state
    if isinstance(state, Call) and state.items:
        return state.items
    if isinstance(state, tuple) and all(each is None or type(each) is dict for each in state):
        return {name: value for each in state for name, value in (each or {}).items()}  # and slots
    return {} if state is None else {"state": state}


def _is_eager_module(node: Any) -> bool:
    return isinstance(node, Call) and isinstance(node.state, dict) and "_modules" in node.state


def _is_packed(node: Any) -> bool:
    """A quantised layer keeps its weights in such an object, and not as parameters."""
    return _function(node) == "ScriptObject"


@dataclass(frozen=True)
class TorchObjects:
    """The `Tree` of one pickle."""

    path: Path
    storage: Callable[[str], Storage]

    def is_tensor(self, node: Any) -> bool:
        return _function(_unwrapped(node)[0]) in _TENSORS or is_array(node) or type(node) is Ready

    def is_module(self, node: Any) -> bool:
        scripted = isinstance(node, Call) and node.name.startswith("__torch__.")
        return scripted or _is_eager_module(node)

    def scalar(self, node: Any) -> Any:
        return as_number(node)

    def children(self, node: Any) -> dict[Any, Any] | None:
        if isinstance(node, (list, tuple)):
            return dict(enumerate(node))
        if not isinstance(node, Call):
            return node if isinstance(node, dict) else None
        if _is_eager_module(node):  # its tensors are named as state_dict names them
            groups = (self.children(node.state.get(group)) or {} for group in _MEMBERS)
            packed = {name: each for name, each in node.state.items() if _is_packed(each)}
            return {name: member for group in (*groups, packed) for name, member in group.items()}
        # Any other object, a tensor subclass too, is compared as all that it is built from.
        inner, attributes = _unwrapped(node)
        fields = {} if node.items else _fields(inner.state)
        args = inner.args if isinstance(inner.args, (list, tuple)) else ()
        given = {f"args.{n}" if node.items else n: arg for n, arg in enumerate(args)}
        return {**given, **attributes, **fields, **node.items}

    def attributes(self, node: Any) -> dict[Any, Any]:
        if _is_eager_module(node):
            return {name: each for name, each in node.state.items() if name not in _MEMBERS}
        if isinstance(node, Call) and node.items:  # a state dict's versions are no values
            return {name: each for name, each in _fields(node.state).items() if name != "_metadata"}
        return _unwrapped(node)[1] if self.is_tensor(node) else {}

    def read(self, name: str, tensor: Any) -> list[Entry | Unread]:
        if isinstance(tensor, Ready):
            return tensor.read(name)
        try:
            call = _unwrapped(tensor)[0]
            sparse = _function(call) == "_rebuild_sparse_tensor"
            return [*self._sparse(name, call)] if sparse else [self._whole(name, call)]
        except Unsupported as error:
            return [Unread(name, str(error), is_tensor=True)]

    def _whole(self, name: str, node: Any) -> Entry:
        if is_array(node):
            return array_entry(self.path, name, node)
        call = _unwrapped(node)[0]
        how = _function(call)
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

    def _dense(self, name: str, call: Call) -> Entry:
        typed = _function(call).endswith("v3")
        dtype = call.args[6].name.removeprefix("torch.") if typed else storage_dtype(call.args[0])
        if dtype == _FLOAT4_PAIRS:
            return _unpaired(self._strided(name, "uint8", *call.args[:4]))
        if dtype not in DTYPES:
            raise Unsupported(f"its dtype, {dtype}, is not supported")
        entry = self._strided(name, dtype, *call.args[:4])
        flags = call.args[7 if typed else 6 :]
        lazy = [flag for flag, is_set in ((flags and flags[0]) or {}).items() if is_set]
        return _resolved(entry, lazy) if lazy else entry

    def _strided(
        self, name: str, dtype: str, source: Call, start: int, declared: Any, strides: Any
    ) -> Entry:
        path, stored = self.path, stored_as(dtype)
        shape = checked_shape(name, declared, stored.itemsize)
        count = math.prod(shape)
        extent = count and 1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
        size, place = self.storage(source.args[2])
        if any(type(n) is not int or n < 0 for n in (start, *strides)) or (
            count and (start + extent) * stored.itemsize > size
        ):
            raise Damaged(f"{name!r} lies outside its storage")
        # An expanded tensor (stride 0) is larger than its storage; real ones are masks and ids.
        if count > max(EXPANSION * extent, 2**26):
            raise Damaged(f"{name!r} declares shape {shape} over only {extent} stored elements")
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

    def _dequantised(self, name: str, call: Call) -> Entry:
        codes = self._strided(name, storage_dtype(call.args[0]), *call.args[:4])
        _scheme, scale, zero, *axis = call.args[4]

        def per_channel(given: Any) -> Array:
            values = self._whole(name, given).values() if isinstance(given, Call) else given
            shape = [-1 if [n] == axis else 1 for n in range(len(codes.shape))]
            return np.asarray(values, np.float32).reshape(shape)

        def load() -> Array:
            with reading(self.path):
                shifted = codes.values().astype(np.float32) - per_channel(zero)
                return np.asarray(shifted * per_channel(scale)).reshape(codes.shape)

        return Entry(name, codes.shape, "float32", load)

    def _sparse(self, name: str, call: Call) -> list[Entry]:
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
    return 0 in shape or all(
        n == 1 or strides[axis] == math.prod(shape[axis + 1 :]) for axis, n in enumerate(shape)
    )
