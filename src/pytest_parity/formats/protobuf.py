"""Walks the fields of an ONNX file's protobuf messages, without reading the large ones."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from .limits import NODES, Damaged, check_name

_CUT = "it is cut short; copy or download it again"


class Span(NamedTuple):
    start: int
    stop: int


Message = dict[int, list[Span]]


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


def message(file: BinaryIO, *spans: Span) -> Message:
    """Where the bytes of each field lie, without reading them. A message in parts is merged."""
    fields: Message = defaultdict(list)
    for count, (number, span) in enumerate(each for part in spans for each in _fields(file, part)):
        fields[number].append(span)
        if count >= NODES:
            raise Damaged(f"it holds more than {NODES:,} objects")
    return fields


def _fields(file: BinaryIO, span: Span) -> Iterator[tuple[int, Span]]:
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
        yield number, Span(start, file.seek(length, os.SEEK_CUR))


def content(file: BinaryIO, spans: list[Span]) -> bytes:
    return b"".join(file.read(stop - file.seek(start)) for start, stop in spans)


def text(file: BinaryIO, spans: list[Span]) -> str:
    check_name(sum(stop - start for start, stop in spans))
    return content(file, spans).decode(errors="replace")


def numbers(file: BinaryIO, spans: list[Span]) -> Iterator[int]:
    for start, stop in spans:
        file.seek(start)
        while file.tell() < stop:
            yield _varint(file)
