"""A checkpoint is a table of entries, each of which reads its tensor only when asked."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ...errors import UsageError
from .dtypes import Array, decode, stored_as
from .limits import Damaged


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
    view: Callable[[Array], Array] = np.asarray
    """Takes the stored tensor, or another of its shape, to the block and layout of this entry."""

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


@dataclass
class Checkpoint:
    """Close it, or use it in a `with` block: some formats keep their file open."""

    label: str
    format: str
    entries: dict[str, Entry]
    key: str | None = None
    """Where the state dict was found, if it was nested."""
    skipped: tuple[str, ...] = ()
    """What else in the file holds tensors, such as an optimizer's state."""
    resources: ExitStack = field(default_factory=ExitStack)

    def __enter__(self) -> Checkpoint:
        return self

    def __exit__(self, *_: object) -> None:
        self.resources.close()


def held(name: str, array: Array, dtype: str) -> Entry:
    """An entry for an array that is already in memory."""
    storage = (array.ctypes.data, array.shape, array.strides, dtype) if array.size else None
    return Entry(name, array.shape, dtype, lambda: array, storage=storage)


def on_disk(path: Path, offset: int, name: str, shape: tuple[int, ...], dtype: str) -> Entry:
    """An entry for a contiguous little-endian tensor at `offset` in a file."""
    stored = stored_as(dtype)

    def span(start: int, stop: int) -> Array:
        # Read, not mapped: mapped pages would count as this process's memory.
        out = np.empty(stop - start, stored)
        with reading(path), path.open("rb") as file:
            file.seek(offset + start * stored.itemsize)
            if file.readinto(out.view(np.uint8).data) != out.nbytes:
                raise Damaged(f"it is cut short inside {name!r}; copy or download it again")
        return out

    size = math.prod(shape)
    return Entry(name, shape, dtype, lambda: span(0, size).reshape(shape), span, (path, offset))


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns whatever a parser makes of a bad file into one error that names the file."""
    try:
        yield
    except UsageError:
        raise
    except Damaged as error:
        raise UsageError(f"cannot read {path}: {error}") from None
    except Exception as error:  # zipfile, zlib and h5py have no common error for damaged input
        if isinstance(error, OSError) and error.errno and error.filename:
            raise UsageError(f"cannot read {path}: {error.strerror}") from None
        raise UsageError(
            f"cannot read {path}: it is damaged or cut short "
            f"({type(error).__name__}: {str(error)[:200]}); copy or download it again"
        ) from error
