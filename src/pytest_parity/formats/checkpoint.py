"""A checkpoint is a table of entries, item of which reads its tensor only when asked."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ..core.tensors import Array
from ..errors import UsageError
from .dtypes import byte_count, decode, unpack
from .limits import Damaged
from .outlines import GraphNode


@dataclass(frozen=True, eq=False)
class Entry:
    name: str
    shape: tuple[int, ...]
    dtype: str
    load: Callable[[], Array]
    """The whole tensor, as stored: bits for the dtypes that numpy lacks."""
    load_span: Callable[[int, int], Array] | None = None
    """A run of its elements, where the format can give one without reading the rest."""
    storage: Hashable = None
    """Equal for entries that are one tensor under several names."""
    buffer: bool = False
    part: str = ""
    """What follows the name where this is not all of one stored tensor, such as `[0:768]`."""
    base: Entry | None = None
    """The same in its own layout, where it is read here in another."""
    file: str = ""
    """Which of a folder's further files holds it."""

    @property
    def label(self) -> str:
        return self.name + self.part

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def values(self) -> Array:
        return decode(self.load(), self.dtype)

    def spans(self) -> Callable[[int, int], Array]:
        """A function from a start and a stop to those of the flattened values."""
        if (load_span := self.load_span) is not None:
            return lambda start, stop: decode(load_span(start, stop), self.dtype)
        flat = self.load().reshape(-1)
        return lambda start, stop: decode(flat[start:stop], self.dtype)


@dataclass(frozen=True)
class Constant:
    """A value that belongs to a model's code, such as an epsilon or an axis of its graph.

    A state dict has no place for one, so it is compared where the other side has it too.
    """

    entry: Entry
    places: tuple[Hashable, ...]
    """Where it is used, the surest first. Its counterpart has an equal place at the same index."""
    program: str = ""
    """The kind of program, such as a graph, from which it must not be missing."""


@dataclass(frozen=True)
class Unread:
    """Something that may hold weights and cannot be read. No comparison passes over it."""

    name: str
    why: str
    digest: Callable[[], str] | None = None
    """Of all its bytes, which can still show that the other side has the very same."""
    is_tensor: bool = False


@dataclass(frozen=True)
class Beside:
    """The files in a folder that hold no weights."""

    paths: tuple[str, ...]
    fetch: Callable[[str], Path]
    is_listed: bool  # or else the folder may have others too


@dataclass
class Checkpoint:
    """Close it, or use it in a `with` block: some formats keep their file open."""

    label: str
    format: str
    entries: dict[str, Entry]
    key: str | None = None
    """Where the state dict was found, if it was nested."""
    skipped: tuple[str, ...] = ()
    """What is left out and only noted, such as an optimizer's state."""
    constants: list[Constant] = field(default_factory=list)
    programs: set[str] = field(default_factory=set)
    """The kinds of code that it holds beside its weights."""
    unread: list[Unread] = field(default_factory=list)
    data_files: set[Path] = field(default_factory=set)
    """The other files that hold its tensors: a graph's external data, or shards."""
    files: dict[str, int] = field(default_factory=dict)
    """Of a folder: the checkpoints that were read in it, with their counts of tensors."""
    ignored: dict[str, str] = field(default_factory=dict)
    """Of a folder: the files that a filter named, which were not opened, with their prefixes."""
    settings: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Of a folder: the fields of item of its configs, by file."""
    beside: Beside | None = None
    outlines: dict[str, list[GraphNode]] = field(default_factory=dict)
    """Of item graph, by the prefix of its tensors' names."""
    naming: Callable[[str], str | None] | None = None
    """Gives its own name for a tensor of another format, where the format fixes its names."""
    resources: ExitStack = field(default_factory=ExitStack)

    @property
    def names(self) -> list[str]:
        """All that a filter can name."""
        constants = dict.fromkeys(constant.entry.name for constant in self.constants)
        unread = (item.name for item in self.unread)
        return [
            *self.entries,
            *constants,
            *unread,
            *self.settings,
            *(self.beside.paths if self.beside else ()),
            *self.ignored,
            *self.ignored.values(),
        ]

    def add(self, items: Iterable[Entry | Constant | Unread]) -> None:
        for item in items:
            if isinstance(item, Constant):
                self.constants.append(item)
            elif isinstance(item, Unread):
                self.unread.append(item)
            elif self.entries.setdefault(item.name, item) is not item:
                raise Damaged(f"two of its tensors are both named {item.name!r}")

    def absorb(self, other: Checkpoint) -> None:
        self.add([*other.entries.values(), *other.constants, *other.unread])
        self.skipped = tuple(dict.fromkeys(self.skipped + other.skipped))
        self.programs |= other.programs
        self.outlines.update(other.outlines)
        self.naming = self.naming or other.naming
        self.settings = {**other.settings, **self.settings}

    def __enter__(self) -> Checkpoint:
        return self

    def __exit__(self, *_: object) -> None:
        self.resources.close()


def held(name: str, array: Array, dtype: str) -> Entry:
    """An entry for an array that is already in memory."""
    storage = (array.ctypes.data, array.shape, array.strides, dtype) if array.size else None
    return Entry(name, array.shape, dtype, lambda: array, storage=storage)


def held_bytes(name: str, content: bytes) -> Entry:
    return held(name, np.frombuffer(content, np.uint8), "uint8")


def by_name(entry: Entry, program: str = "") -> Constant:
    """A constant that only its name can pair."""
    return Constant(entry, (entry.name,), program)


def on_disk(path: Path, offset: int, name: str, shape: tuple[int, ...], dtype: str) -> Entry:
    """An entry for a contiguous little-endian tensor at `offset` in a file."""

    def span(start: int, stop: int) -> Array:
        first = start - start % 4  # any four packed elements fill whole bytes
        # Read, not mapped: mapped pages would count as this process's memory.
        out = np.empty(byte_count(stop - first, dtype), np.uint8)
        with reading(path), path.open("rb") as file:
            file.seek(offset + byte_count(first, dtype))
            if file.readinto(out.data) != out.nbytes:
                raise Damaged(f"it is cut short inside {name!r}; copy or download it again")
        return unpack(out, dtype)[start - first : stop - first]

    size = math.prod(shape)
    return Entry(name, shape, dtype, lambda: span(0, size).reshape(shape), span, (path, offset))


def digest_of(path: Path, start: int = 0, stop: int | None = None) -> str:
    total = hashlib.sha256()
    with reading(path), path.open("rb") as file:
        left = (path.stat().st_size if stop is None else stop) - file.seek(start)
        while block := file.read(min(left, 1 << 20)):
            total.update(block)
            left -= len(block)
    return total.hexdigest()


class CannotRead(UsageError):
    def __init__(self, path: Path, why: str) -> None:
        super().__init__(f"cannot read {path}: {why}")
        self.why = why


def why_unread(error: Exception) -> str:
    """Without the name of the file, for a sentence that has named it already."""
    if isinstance(error, CannotRead):
        return error.why
    return getattr(error, "strerror", None) or str(error)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns whatever a parser makes of a bad file into one error that names the file."""
    try:
        yield
    except UsageError:
        raise
    except Damaged as error:
        raise CannotRead(path, str(error)) from None
    except Exception as error:  # zipfile, zlib and h5py have no common error for damaged input
        if isinstance(error, OSError) and error.errno and error.filename:
            raise CannotRead(path, str(error.strerror)) from None
        cause = f"{type(error).__name__}: {str(error)[:200]}"
        why = f"it is damaged or cut short ({cause}); copy or download it again"
        raise CannotRead(path, why) from error
