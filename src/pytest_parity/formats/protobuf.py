"""Walks the fields of an ONNX file's protobuf messages, without reading the large ones."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from typing import BinaryIO, NamedTuple

from .limits import NODES, Damaged, check_name

_CUT = "it is cut short; copy or download it again"
# The wire types, and the sizes of the two that have a fixed one.
_VARINT, _WITH_LENGTH = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


class ByteSpan(NamedTuple):
    start: int
    stop: int


Message = dict[int, list[ByteSpan]]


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


def message(file: BinaryIO, *spans: ByteSpan) -> Message:
    """Where the bytes of each field lie, without reading them. A message in parts is merged."""
    fields: Message = defaultdict(list)
    in_all_parts = chain.from_iterable(_fields(file, part) for part in spans)
    for count, (number, span) in enumerate(in_all_parts):
        fields[number].append(span)
        if count >= NODES:
            raise Damaged(f"it holds more than {NODES:,} objects")
    return fields


def _fields(file: BinaryIO, span: ByteSpan) -> Iterator[tuple[int, ByteSpan]]:
    file.seek(span.start)
    while file.tell() < span.stop:
        number, wire = divmod(_varint(file), 8)
        if wire == _VARINT:
            start = file.tell()
            _varint(file)
            stop = file.tell()
        else:
            length = _length(file, wire)
            start = file.tell()
            stop = start + length
        if stop > span.stop:
            raise Damaged(_CUT)
        file.seek(stop)
        yield number, ByteSpan(start, stop)


def _length(file: BinaryIO, wire: int) -> int:
    if wire == _WITH_LENGTH:
        return _varint(file)
    if wire not in _FIXED_SIZES:
        raise Damaged("it starts like an ONNX file, but is not one")
    return _FIXED_SIZES[wire]


def spans_of(fields: Message, *field_numbers: int) -> list[ByteSpan]:
    return [span for number in field_numbers for span in fields[number]]


def messages(file: BinaryIO, spans: list[ByteSpan]) -> Iterator[Message]:
    """The items of a repeated field."""
    return (message(file, span) for span in spans)


def texts(file: BinaryIO, spans: list[ByteSpan]) -> list[str]:
    """The items of a repeated field."""
    return [text(file, [span]) for span in spans]


def content(file: BinaryIO, spans: list[ByteSpan]) -> bytes:
    return b"".join(file.read(stop - file.seek(start)) for start, stop in spans)


def text(file: BinaryIO, spans: list[ByteSpan]) -> str:
    check_name(sum(stop - start for start, stop in spans))
    return content(file, spans).decode(errors="replace")


def numbers(file: BinaryIO, spans: list[ByteSpan]) -> Iterator[int]:
    for start, stop in spans:
        file.seek(start)
        while file.tell() < stop:
            yield _varint(file)
