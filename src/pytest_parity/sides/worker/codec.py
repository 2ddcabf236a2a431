"""Values as JSON and raw buffers. Decoding runs no code that the sender chose."""

from __future__ import annotations

import collections
import dataclasses
import os
import sys
from functools import lru_cache
from typing import Any, Callable, Mapping

import numpy as np

from ... import backends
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


class Encoder:
    """`other` gives the JSON for an object that cannot travel by value, and `holds` any object."""

    def __init__(self, other: Callable[[Any], Any], *, holds: bool = False) -> None:
        self.other, self.holds = other, holds
        self.buffers: list[Array] = []

    def encode(self, value: Any, path: str = "", parents: tuple[int, ...] = ()) -> Any:
        if value is None or type(value) in _PLAIN:
            return value
        if isinstance(value, Tensor):
            return self._tensor(value, None)
        framework = backends.of_tensor(value)
        if framework and isinstance(value, np.ma.MaskedArray):
            return ["masked", self.encode(value.data), self.encode(np.ma.getmaskarray(value))]
        if framework:
            origin = "scalar" if isinstance(value, np.generic) else framework.name
            return self._tensor(framework.export(value), origin)
        tag, parts = self._open(value)
        if tag is None:
            return ["other", self.other(value)]
        inner = descend(value, path, parents)
        body = [tag, *(self.encode(p, child_path(path, i), inner) for i, p in enumerate(parts))]
        if self.holds and isinstance(value, Encoding):
            return ["encoding", body, ["other", self.other(value.original)]]
        if self.holds and tag == "dict" and hasattr(type(value), "__getattr__"):
            return ["encoding", body, ["other", self.other(value)]]
        return body

    def _tensor(self, tensor: Tensor, origin: str | None) -> Any:
        data = tensor.data
        self.buffers.append(np.ascontiguousarray(data).reshape(-1).view(np.uint8))
        return ["tensor", len(self.buffers) - 1, data.dtype.str, tensor.dtype, data.shape, origin]

    def _open(self, value: Any) -> tuple[str | None, list[Any]]:
        """The value's tag and the parts from which `_BUILDERS` makes it again."""
        kind = type(value)
        if STORED_TYPES.get(kind.__name__) is kind:
            return "ours", [kind.__name__, dict(vars(value))]
        if value is Ellipsis:
            return "ellipsis", []
        if kind is slice:
            return "slice", [value.start, value.stop, value.step]
        if kind is complex:
            return "complex", [value.real, value.imag]
        if kind is bytes:
            return "bytes", [value.hex()]
        if kind in (set, frozenset):
            return "set", sorted(value, key=repr)
        if isinstance(value, os.PathLike):
            return "text", [os.fspath(value)]
        for backend in backends.declared().values():
            if parts := backend.pack(value):
                return backend.name, parts
        if isinstance(value, np.ndarray):  # of objects
            return "list", value.tolist()
        if is_frame(value):
            columns = {name: _cells(value[name]) for name in value.columns}
            return "frame", [columns, _cells(value.index)]
        if backends.of_model(value):  # some are dataclasses
            return None, []
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return "namedtuple", [list(value._fields), *value]
        if isinstance(value, (tuple, list)):
            return "tuple" if isinstance(value, tuple) else "list", list(value)
        items = children(value)
        if items is None:
            return None, []
        plain = isinstance(value, Mapping) and not dataclasses.is_dataclass(value)
        tag = "dict" if plain and not isinstance(value, Record) else "record"
        return tag, [part for item in items.items() for part in item]


def _cells(column: Any) -> Any:
    array = column.to_numpy()
    return array if array.dtype.kind != "O" else [None if c is _missing() else c for c in array]


def _missing() -> Any:
    return sys.modules["pandas"].NA


def _frame(columns: dict[Any, Any], index: Any) -> Any:
    try:
        import pandas
    except ImportError:
        return columns
    series = {name: pandas.Series(cells, index=index) for name, cells in columns.items()}
    return pandas.DataFrame(series, index=index)


@lru_cache(maxsize=256)
def _named_tuple(*fields: str) -> Any:
    return collections.namedtuple("Output", fields)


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
    "dict": lambda *parts: dict(zip(parts[::2], parts[1::2])),
    "encoding": Encoding,
    "record": lambda *parts: Record(zip(parts[::2], parts[1::2])),
}


def native(tensor: Tensor, origin: str) -> Any:
    """A tensor in the framework that it came from, or in numpy where that is not installed."""
    if origin == "scalar":
        return tensor.values()[()]
    return backends.named(origin).borrow(tensor) if backends.installed(origin) else tensor.values()


def decode(
    body: Any,
    buffers: list[Array],
    other: Callable[[Any], Any],
    adopt: Callable[[Tensor, str], Any] = native,
) -> Any:
    def build(node: Any, depth: int) -> Any:
        if not isinstance(node, list):
            return node
        if depth > MAX_DEPTH + 1:  # a masked array is a leaf that holds two more
            raise ValueError(f"it is nested over {MAX_DEPTH} deep")
        tag, *parts = node
        if tag == "other":
            return other(*parts)
        if tag == "tensor":
            index, storage, dtype, shape, origin = parts
            tensor = Tensor(buffers[index].view(storage).reshape(shape), dtype)
            if tensor.data.dtype.name != ("uint16" if dtype == "bfloat16" else dtype):
                raise ValueError(f"a {dtype} tensor is not stored as {storage}")
            return tensor if origin is None else adopt(tensor, origin)
        builder: Any = _BUILDERS.get(tag) or backends.declared()[tag].unpack
        return builder(*(build(part, depth + 1) for part in parts))

    try:
        return build(body, 0)
    except UsageError:
        raise
    except Exception as error:  # each builder and each framework has types of its own
        raise WireError(f"unreadable value ({type(error).__name__}: {error})") from None
