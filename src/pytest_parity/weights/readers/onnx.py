"""An ONNX file's initializers, found by walking its protobuf fields, with their external data."""

from __future__ import annotations

import itertools
import math
import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from ...frameworks.onnx.names import is_data, is_path
from .checkpoint import Checkpoint, Entry, held, on_disk
from .dtypes import stored_as
from .limits import NODES, Damaged, check_header, checked_shape

# The numbers of the fields, from onnx.proto.
_GRAPH = 7
_NODE, _INITIALIZER = 1, 5
_INPUT, _OUTPUT, _OPERATOR = 1, 2, 4
_DIMS, _TYPE, _NAME, _RAW, _EXTERNAL = 1, 2, 8, 9, 13
_FLOATS, _INTEGERS = (4, 10), (5, 7, 11)
_DTYPES = {
    1: "float32", 2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64",
    9: "bool", 10: "float16", 11: "float64", 12: "uint32", 13: "uint64", 14: "complex64",
    15: "complex128", 16: "bfloat16", 17: "float8_e4m3fn", 19: "float8_e5m2",
}  # fmt: skip
_CUT = "it is cut short; copy or download it again"


class _Span(NamedTuple):
    start: int
    stop: int


_Message = dict[int, list[_Span]]


def is_onnx(head: bytes) -> bool:
    """It has no magic number, but starts with its small IR version and then another field."""
    return len(head) > 2 and head[0] == 8 and 0 < head[1] < 64 and 2 <= head[2] >> 3 <= _GRAPH


def read_onnx(path: Path) -> Checkpoint:
    entries, literals = {}, []
    with path.open("rb") as file:
        graphs = _message(file, _Span(0, path.stat().st_size))[_GRAPH]
        if not graphs:
            raise Damaged("it starts like an ONNX file, but holds no graph")
        graph = _message(file, graphs[0])
        for span in graph[_INITIALIZER]:
            entry = _tensor(file, path, _message(file, span))
            if is_data(entry.name, entry.dtype, entry.size):
                entries[entry.name] = entry
            else:
                literals.append(entry.name)
        for node in (_message(file, span) for span in graph[_NODE]):
            if _text(file, node[_OPERATOR]) == "Identity":  # how torch stores equal weights once
                source, name = _text(file, node[_INPUT]), _text(file, node[_OUTPUT])
                if source in entries and is_path(name):
                    entries[name] = replace(entries[source], name=name)
    skipped = (f"{len(literals)} literals such as {literals[0]}",) if literals else ()
    return Checkpoint(str(path), "onnx", entries, skipped=skipped)


def _varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        byte = file.read(1)
        if not byte:
            break
        value |= (byte[0] & 127) << shift
        if byte[0] < 128:
            return value
    raise Damaged(_CUT)


def _message(file: BinaryIO, span: _Span) -> _Message:
    """Where the bytes of each field lie, without reading them."""
    fields: _Message = defaultdict(list)
    count = 0
    file.seek(span.start)
    while file.tell() < span.stop:
        number, wire = divmod(_varint(file), 8)
        if wire not in (0, 1, 2, 5):
            raise Damaged("it starts like an ONNX file, but is not one")
        length = _varint(file) if wire == 2 else {0: 0, 1: 8, 5: 4}[wire]
        start = file.tell()
        if wire == 0:
            _varint(file)
        if file.tell() + length > span.stop:
            raise Damaged(_CUT)
        fields[number].append(_Span(start, file.seek(length, os.SEEK_CUR)))
        if (count := count + 1) > NODES:
            raise Damaged(f"it holds more than {NODES:,} objects")
    return fields


def _bytes(file: BinaryIO, spans: list[_Span]) -> bytes:
    return b"".join(file.read(stop - file.seek(start)) for start, stop in spans)


def _text(file: BinaryIO, spans: list[_Span]) -> str:
    check_header(sum(stop - start for start, stop in spans))
    return _bytes(file, spans).decode(errors="replace")


def _numbers(file: BinaryIO, spans: list[_Span]) -> Iterator[int]:
    for start, stop in spans:
        file.seek(start)
        while file.tell() < stop:
            yield _varint(file)


def _tensor(file: BinaryIO, path: Path, fields: _Message) -> Entry:
    name, code = _text(file, fields[_NAME]), next(_numbers(file, fields[_TYPE]), 0)
    if code not in _DTYPES:
        raise Damaged(f"{name!r} has ONNX data type {code}, which is not supported")
    dtype = _DTYPES[code]
    stored = stored_as(dtype)
    dims = itertools.islice(_numbers(file, fields[_DIMS]), NODES)
    shape = checked_shape(name, list(dims), stored.itemsize)
    size = math.prod(shape) * stored.itemsize
    if fields[_EXTERNAL]:
        pairs = [_message(file, span) for span in fields[_EXTERNAL]]
        where = {_text(file, pair[1]): _text(file, pair[2]) for pair in pairs}
        offset = int(where.get("offset", 0))
        data = _beside(path, where.get("location", ""), offset + size)
        return on_disk(data, offset, name, shape, dtype)
    spans = [span for number in (_RAW, *_FLOATS) for span in fields[number]]
    if len(spans) == 1 and spans[0].stop - spans[0].start == size:
        return on_disk(path, spans[0].start, name, shape, dtype)
    # Integers, and the bits of 16-bit floats, may be stored one varint each.
    numbers = _numbers(file, [span for number in _INTEGERS for span in fields[number]])
    bits = np.fromiter(numbers, np.uint64).astype(f"u{min(stored.itemsize, 8)}")
    content = _bytes(file, spans) or bits.tobytes()
    if len(content) != size:
        raise Damaged(f"{name!r} has {len(content)} bytes, which is not {dtype} {shape}")
    return held(name, np.frombuffer(content, stored).reshape(shape), dtype)


def _beside(path: Path, location: str, size: int) -> Path:
    if os.path.isabs(location) or ".." in Path(location).parts:
        raise Damaged(f"its data file {location!r} lies outside its folder")
    data = path.parent / location
    if not data.is_file():
        raise Damaged(f"it keeps its weights in {location}, which is missing; put that beside it")
    if data.stat().st_size < size:
        raise Damaged(f"its data file {location} is cut short; copy or download it again")
    return data
