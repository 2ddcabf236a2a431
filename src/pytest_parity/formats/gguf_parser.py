"""Parses a GGUF header, and holds every count in it to the file's size and to the limits.

No library sees a file before this has. The gguf package's reader believes any count, and takes a
kilobyte for each item of an array. llama.cpp makes room for a count before it reads the items.
"""

from __future__ import annotations

import mmap
import struct
from pathlib import Path
from typing import Any, Literal, NamedTuple

from .limits import (
    AGAIN,
    GGUF_KEYS,
    GGUF_SETTINGS,
    GGUF_TENSORS,
    VALUES,
    Budget,
    Damaged,
    check_axes,
    check_header,
    check_name,
    check_nesting,
    checked_shape,
    over_limit,
)

MAGIC = b"GGUF"
CUT = f"it is cut short or damaged; {AGAIN}"
_STRING, _ARRAY = 8, 9
# The other types of value, as `struct` spells them.
_NUMBERS = {
    0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d",
}  # fmt: skip
_VERSIONS = (2, 3)
_DEFAULT_ALIGNMENT = 32

ByteOrder = Literal["<", ">"]


class Declared(NamedTuple):
    name: str
    shape: tuple[int, ...]  # as numpy has it
    number: int  # of its ggml type
    offset: int  # from the start of the data


class Parsed(NamedTuple):
    path: Path
    byte_order: ByteOrder
    metadata: dict[str, Any]  # a tokenizer's tables are None
    tensors: list[Declared]
    data_start: int


def parse(path: Path) -> Parsed:
    with path.open("rb") as file:
        if file.read(len(MAGIC)) != MAGIC:
            raise Damaged("it is no GGUF file; make one with llama.cpp's convert_hf_to_gguf.py")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            cursor = _Cursor(content)
            cursor.read_version()
            tensor_count = cursor.count("tensors", GGUF_TENSORS)
            key_count = cursor.count("keys", GGUF_KEYS)
            metadata = _metadata(cursor, key_count)
            tensors = [cursor.tensor() for _ in range(tensor_count)]
    _check_settings(metadata)
    padding = -cursor.position % _alignment(metadata)
    return Parsed(path, cursor.byte_order, metadata, tensors, cursor.position + padding)


def _metadata(cursor: _Cursor, key_count: int) -> dict[str, Any]:
    metadata: dict[str, Any] = {}
    for _ in range(key_count):
        key = cursor.name()
        if key in metadata:
            raise Damaged(f"it has the key {key!r} twice; convert the model again")
        kind = cursor.number("I")
        value = cursor.value(kind, depth=0)
        is_table = kind == _ARRAY and key.startswith("tokenizer.")
        metadata[key] = None if is_table else value
    return metadata


def _check_settings(metadata: dict[str, Any]) -> None:
    architecture = metadata.get("general.architecture", "")
    if not isinstance(architecture, str):
        raise Damaged("its general.architecture is not a name; convert the model again")
    for setting, limit in GGUF_SETTINGS.items():
        key = f"{architecture}.{setting}"
        size = metadata.get(key, 0)
        if type(size) is not int or size < 0:
            raise Damaged(f"its {key} is not a count; convert the model again")
        if size > limit:
            raise over_limit(f"its {key} is {size:,}", limit)


def _alignment(metadata: dict[str, Any]) -> int:
    alignment = metadata.get("general.alignment", _DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
        raise Damaged("its general.alignment is not a power of two; convert the model again")
    return alignment


class _Cursor:
    """Reads on from the magic number, and never past the file's end."""

    def __init__(self, content: mmap.mmap) -> None:
        self.position = len(MAGIC)
        self.byte_order: ByteOrder = "<"
        self._content = content
        self._values = Budget(VALUES, "values in its header")

    def read_version(self) -> None:
        stored = self._take(4)
        if stored.startswith(b"\0\0"):  # nothing else marks a big-endian file
            self.byte_order = ">"
        (version,) = struct.unpack(f"{self.byte_order}I", stored)
        if version not in _VERSIONS:
            raise Damaged(
                f"it is of GGUF's version {version}, and only 2 and 3 are read; upgrade "
                "pytest-parity, or convert the model again"
            )

    def count(self, unit: str, limit: int) -> int:
        count: int = self.number("Q")
        if count > limit:
            raise over_limit(f"it declares {count:,} {unit}", limit)
        return count

    def tensor(self) -> Declared:
        name = self.name()
        axes = self.number("I")
        check_axes(name, axes)
        shape = checked_shape(name, self._numbers("Q", axes)[::-1], itemsize=1)
        number = self.number("I")
        return Declared(name, shape, number, offset=self.number("Q"))

    def name(self) -> str:
        length = self.number("Q")
        check_name(length)
        return self._take(length).decode(errors="replace")

    def number(self, code: str) -> Any:
        return self._numbers(code, 1)[0]

    def value(self, kind: int, depth: int) -> Any:
        if kind == _STRING:
            return self._take(self.number("Q")).decode(errors="replace")
        if kind == _ARRAY:
            return self._array(depth + 1)
        if kind not in _NUMBERS:
            raise Damaged(CUT)
        return self.number(_NUMBERS[kind])

    def _array(self, depth: int) -> list[Any]:
        check_nesting(depth)
        kind = self.number("I")
        count = self.count("items in one array", VALUES)
        self._values.spend(count)
        if kind in _NUMBERS:
            return list(self._numbers(_NUMBERS[kind], count))
        return [self.value(kind, depth) for _ in range(count)]

    def _numbers(self, code: str, count: int) -> tuple[Any, ...]:
        layout = f"{self.byte_order}{count}{code}"
        return struct.unpack(layout, self._take(struct.calcsize(layout)))

    def _take(self, size: int) -> bytes:
        start, self.position = self.position, self.position + size
        if self.position > len(self._content):
            raise Damaged(CUT)
        check_header(self.position)
        return self._content[start : self.position]
