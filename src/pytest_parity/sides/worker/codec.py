"""Values as JSON and raw buffers. Decoding runs no code that the sender chose.

A plain value stands for itself. Any other is a list of a tag and its parts, as `["tuple", 1, 2]`.
Recordings hold this form and are keyed by digests of it, so it must never change.
"""

from __future__ import annotations

import collections
import dataclasses
import itertools
import os
import sys
from functools import lru_cache
from typing import Any, Callable, Iterable, Mapping, NamedTuple

import numpy as np

from ... import backends
from ...backends.protocol import Adapter
from ...backends.runs import Route, RunLog, RunOptions
from ...core.modules import Layer, Weight
from ...core.taps import Event
from ...core.tensors import Array, Tensor
from ...core.trees import MAX_DEPTH, Encoding, Record, child_path, children, descend, is_frame
from ...errors import UsageError
from .wire import WireError

# Recordings hold these names, and the names of these types' fields. None of them may change.
STORED_TYPES: dict[str, Any] = {
    "Weight": Weight,
    "Layer": Layer,
    "Event": Event,
    "Route": Route,
    "RunOptions": RunOptions,
    "RunLog": RunLog,
}
# What has been renamed since, with the name that recordings still have for it.
STORED_NAMES = {
    "perturbed": "nudged",
    "float64": "wide",
    "pytest_parity.backends.losses:own_loss": "pytest_parity.frameworks.losses:own_loss",
}
CURRENT_NAMES = {old: name for name, old in STORED_NAMES.items()}
_PLAIN = (bool, int, float, str)


def stored(name: str) -> str:
    """What an operation, a rerun or a function is called in a recording."""
    return STORED_NAMES.get(name, name)


class _Tagged(NamedTuple):
    """A value's tag, and the parts from which `_BUILDERS` makes it again."""

    tag: str
    parts: list[Any]


class Encoder:
    """Turns values into JSON data, and collects the bytes of their tensors in `buffers`.

    `other` gives the JSON for an object that cannot travel by value. With `holds`, it can keep any
    object for a proxy, and so is also given the mappings that have methods of their own.
    """

    def __init__(self, other: Callable[[Any], Any], *, holds: bool = False) -> None:
        self.other = other
        self.holds = holds
        self.buffers: list[Array] = []

    def encode(self, value: Any, path: str = "", parents: tuple[int, ...] = ()) -> Any:
        if value is None or type(value) in _PLAIN:
            return value
        if isinstance(value, Tensor):
            return self._encode_tensor(value, origin=None)
        if isinstance(value, np.ndarray) and value.dtype.kind == "O":  # its bytes are pointers
            return self.encode(value.tolist(), path, parents)
        adapter = backends.of_tensor(value)
        if adapter:
            return self._encode_native_tensor(value, adapter)
        tagged = _take_apart(value)
        if tagged is None:
            return self._encode_other(value)
        parents = descend(value, path, parents)
        body = [tagged.tag]
        for position, part in enumerate(tagged.parts):
            body.append(self.encode(part, child_path(path, position), parents))
        return self._with_methods(value, body) if self.holds else body

    def _encode_native_tensor(self, value: Any, adapter: Adapter) -> Any:
        if isinstance(value, np.ma.MaskedArray):
            return ["masked", self.encode(value.data), self.encode(np.ma.getmaskarray(value))]
        origin = "scalar" if isinstance(value, np.generic) else adapter.name
        return self._encode_tensor(adapter.export(value), origin)

    def _encode_tensor(self, tensor: Tensor, origin: str | None) -> Any:
        """`origin` is the framework in which it is to arrive, or None for a `Tensor` of ours."""
        data = tensor.data
        index = len(self.buffers)
        self.buffers.append(np.ascontiguousarray(data).reshape(-1).view(np.uint8))
        return ["tensor", index, data.dtype.str, tensor.dtype, data.shape, origin]

    def _encode_other(self, value: Any) -> Any:
        return ["other", self.other(value)]

    def _with_methods(self, value: Any, body: list[Any]) -> Any:
        """A tokenizer's output travels by value, with a proxy beside it for its methods."""
        if isinstance(value, Encoding):
            return ["encoding", body, self._encode_other(value.original)]
        if body[0] == "dict" and hasattr(type(value), "__getattr__"):
            return ["encoding", body, self._encode_other(value)]
        return body


def _take_apart(value: Any) -> _Tagged | None:
    """None for an object that cannot travel by value."""
    return _as_simple_value(value) or _as_value_of_a_library(value) or _as_container(value)


def _as_simple_value(value: Any) -> _Tagged | None:
    kind = type(value)
    if STORED_TYPES.get(kind.__name__) is kind:
        return _Tagged("ours", [kind.__name__, dict(vars(value))])
    if value is Ellipsis:
        return _Tagged("ellipsis", [])
    if kind is slice:
        return _Tagged("slice", [value.start, value.stop, value.step])
    if kind is complex:
        return _Tagged("complex", [value.real, value.imag])
    if kind is bytes:
        return _Tagged("bytes", [value.hex()])
    if kind in (set, frozenset):
        return _Tagged("set", sorted(value, key=repr))  # so that equal sets have one digest
    if isinstance(value, os.PathLike):
        return _Tagged("text", [os.fspath(value)])
    return None


def _as_value_of_a_library(value: Any) -> _Tagged | None:
    for backend in backends.declared().values():
        parts = backend.pack(value)  # of a dtype or a device
        if parts:
            return _Tagged(backend.name, parts)
    if is_frame(value):
        columns = {name: _cells(value[name]) for name in value.columns}
        return _Tagged("frame", [columns, _cells(value.index)])
    return None


def _as_container(value: Any) -> _Tagged | None:
    if backends.of_model(value):  # some models are dataclasses, and must still stay where they are
        return None
    if isinstance(value, tuple):
        if hasattr(value, "_fields"):
            return _Tagged("namedtuple", [list(value._fields), *value])
        return _Tagged("tuple", list(value))
    if isinstance(value, list):
        return _Tagged("list", list(value))
    items = children(value)
    if items is None:
        return None
    keys_and_values = list(itertools.chain.from_iterable(items.items()))
    return _Tagged("dict" if _is_plain_mapping(value) else "record", keys_and_values)


def _is_plain_mapping(value: Any) -> bool:
    """A `ModelOutput` is a mapping and a dataclass, and must keep its fields as attributes."""
    has_fields = isinstance(value, Record) or dataclasses.is_dataclass(value)
    return isinstance(value, Mapping) and not has_fields


def _cells(column: Any) -> Any:
    array = column.to_numpy()
    if array.dtype.kind != "O":
        return array
    missing = sys.modules["pandas"].NA
    return [None if cell is missing else cell for cell in array]


def _frame(columns: dict[Any, Any], index: Any) -> Any:
    try:
        import pandas
    except ImportError:  # only the sender need have pandas
        return columns
    series = {name: pandas.Series(cells, index=index) for name, cells in columns.items()}
    return pandas.DataFrame(series, index=index)


@lru_cache(maxsize=256)
def _named_tuple(*fields: str) -> Any:
    return collections.namedtuple("Output", fields)


def _items(keys_and_values: tuple[Any, ...]) -> Iterable[tuple[Any, Any]]:
    return zip(keys_and_values[::2], keys_and_values[1::2])


_BUILDERS: dict[str, Callable[..., Any]] = {
    "ours": lambda name, fields: STORED_TYPES[name](**fields),
    "ellipsis": lambda: Ellipsis,
    "slice": slice,
    "complex": complex,
    "float": float,  # a recording is strict JSON, which has no NaN
    "bytes": bytes.fromhex,
    "set": lambda *items: set(items),
    "text": str,
    "frame": _frame,
    "masked": lambda data, mask: np.ma.MaskedArray(data, mask),
    "namedtuple": lambda fields, *items: _named_tuple(*fields)(*items),
    "tuple": lambda *items: items,
    "list": lambda *items: list(items),
    "dict": lambda *parts: dict(_items(parts)),
    "encoding": Encoding,
    "record": lambda *parts: Record(_items(parts)),
}


def decode(body: Any, buffers: list[Array], other: Callable[[Any], Any]) -> Any:
    """`other` gives the value for what the encoder's `other` gave."""
    try:
        return _Decoder(buffers, other).decode(body, depth=0)
    except UsageError:
        raise
    except Exception as error:  # each builder and each framework has types of its own
        raise WireError(f"unreadable value ({type(error).__name__}: {error})") from None


class _Decoder:
    def __init__(self, buffers: list[Array], other: Callable[[Any], Any]) -> None:
        self._buffers = buffers
        self._other = other

    def decode(self, node: Any, depth: int) -> Any:
        if not isinstance(node, list):
            return node
        if depth > MAX_DEPTH + 1:  # a masked array is a leaf that holds two more
            raise ValueError(f"it is nested over {MAX_DEPTH} deep")
        tag, *parts = node
        if tag == "other":
            return self._other(*parts)
        if tag == "tensor":
            return self._decode_tensor(parts)
        build: Any = _BUILDERS.get(tag) or backends.declared()[tag].unpack
        return build(*(self.decode(part, depth + 1) for part in parts))

    def _decode_tensor(self, parts: list[Any]) -> Any:
        index, storage, dtype, shape, origin = parts
        tensor = Tensor(self._buffers[index].view(storage).reshape(shape), dtype)
        expected_storage = "uint16" if dtype == "bfloat16" else dtype
        if tensor.data.dtype.name != expected_storage:
            raise ValueError(f"a {dtype} tensor is not stored as {storage}")
        return _in_its_framework(tensor, origin)


def _in_its_framework(tensor: Tensor, origin: str | None) -> Any:
    """A tensor in the framework that it came from, or in numpy where that is not installed."""
    if origin is None:
        return tensor
    if origin == "scalar":
        return tensor.values()[()]
    if backends.installed(origin):
        return backends.named(origin).borrow(tensor)
    return tensor.values()
