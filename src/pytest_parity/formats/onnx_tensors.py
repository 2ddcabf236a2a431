"""ONNX's dense and sparse tensors, with their external data."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ..core.tensors import Array
from .checkpoint import Entry, Unread, held, held_bytes, on_disk
from .dtypes import CODED, byte_count, stored_as, unpack
from .limits import NODES, Damaged, checked_shape
from .onnx_data import byte_position, data_file
from .protobuf import ByteSpan, Message, content, message, messages, numbers, spans_of, text
from .sparse import densified

# The numbers of the fields, from onnx.proto.
_DIMS, _TYPE, _STRINGS, _NAME, _RAW, _EXTERNAL = 1, 2, 6, 8, 9, 13
_FLOATS, _INTEGERS = (4, 10), (5, 7, 11)
_VALUES, _INDICES, _DENSE_DIMS = 1, 2, 3
_STRING = 8
_DTYPES = {
    1: "float32", 2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64",
    9: "bool", 10: "float16", 11: "float64", 12: "uint32", 13: "uint64", 14: "complex64",
    15: "complex128", 16: "bfloat16", 17: "float8_e4m3fn", 18: "float8_e4m3fnuz",
    19: "float8_e5m2", 20: "float8_e5m2fnuz", 21: "uint4", 22: "int4", 23: "float4_e2m1fn",
    24: "float8_e8m0fnu", 25: "uint2", 26: "int2", 27: "float6_e2m3fn", 28: "float6_e3m2fn",
}  # fmt: skip


@dataclass
class OnnxTensors:
    """Reads those of one open file."""

    file: BinaryIO
    path: Path
    checked: bool = True  # that its data files are there and whole
    locations: set[str] = field(default_factory=set)
    data_files: set[Path] = field(default_factory=set)

    def dense(self, span: ByteSpan, name: str | None = None) -> Entry | Unread:
        """Under its own name, unless another is given."""
        file, fields = self.file, message(self.file, span)
        name = text(file, fields[_NAME]) if name is None else name
        code = next(numbers(file, fields[_TYPE]), 0)
        if code == _STRING:
            return self.strings(fields[_STRINGS], name)
        if code not in _DTYPES:
            return Unread(name, f"its ONNX data type, {code}, is not supported", is_tensor=True)
        dtype = _DTYPES[code]
        shape = self._shape(name, fields[_DIMS], dtype)
        size = byte_count(math.prod(shape), dtype)
        if fields[_EXTERNAL]:
            data, offset = self._external(name, fields[_EXTERNAL], size)
            return on_disk(data, offset, name, shape, dtype)
        spans = spans_of(fields, _RAW, *_FLOATS)
        if len(spans) == 1 and spans[0].stop - spans[0].start == size:
            return on_disk(self.path, spans[0].start, name, shape, dtype)
        return held(name, self._by_element(name, fields, spans, shape, dtype), dtype)

    def sparse(self, span: ByteSpan, name: str | None = None) -> Sequence[Entry | Unread]:
        fields = message(self.file, span)
        (values,) = map(self.dense, fields[_VALUES])
        (indices,) = map(self.dense, fields[_INDICES])
        name = values.name if name is None else name
        if isinstance(values, Unread) or isinstance(indices, Unread):
            return [Unread(name, "its ONNX data type is not supported", is_tensor=True)]
        shape = self._shape(name, fields[_DENSE_DIMS], values.dtype)

        def coordinates() -> Sequence[Array]:
            places = indices.values()
            return np.unravel_index(places, shape) if places.ndim == 1 else list(places.T)

        return densified(self.path, name, shape, values, [indices], coordinates)

    def strings(self, spans: list[ByteSpan], name: str) -> Entry:
        return held_bytes(name, b"\0".join(content(self.file, [span]) for span in spans))

    def _external(self, name: str, spans: list[ByteSpan], size: int) -> tuple[Path, int]:
        """The file that holds a tensor's bytes, and where in it they start."""
        pairs = list(messages(self.file, spans))
        where = {text(self.file, pair[1]): text(self.file, pair[2]) for pair in pairs}
        offset = byte_position(name, where.get("offset", "0"))
        location = where.get("location", "")
        self.locations.add(location)
        data = data_file(self.path, location, offset + size) if self.checked else self.path
        self.data_files.add(data)
        return data, offset

    def _shape(self, name: str, spans: list[ByteSpan], dtype: str) -> tuple[int, ...]:
        dims = itertools.islice(numbers(self.file, spans), NODES)
        return checked_shape(name, list(dims), stored_as(dtype).itemsize)

    def _by_element(
        self, name: str, fields: Message, floats: list[ByteSpan], shape: tuple[int, ...], dtype: str
    ) -> Array:
        """Integers, and the bits of narrow floats, may be stored one varint each."""
        varints = numbers(self.file, spans_of(fields, *_INTEGERS))
        bits = np.fromiter(varints, np.uint64).astype(f"u{min(stored_as(dtype).itemsize, 8)}")
        count = math.prod(shape)
        if CODED.get(dtype) == 6 and bits.size == count:  # unlike the other widths, not packed
            return np.asarray(bits & 63).reshape(shape)
        data = content(self.file, floats) or bits.tobytes()
        if len(data) != byte_count(count, dtype):
            raise Damaged(f"{name!r} has {len(data)} bytes, which is not {dtype} {shape}")
        return unpack(np.frombuffer(data, np.uint8), dtype)[:count].reshape(shape)
