"""numpy's `.npy`, and its `.npz`: a zip of those."""

from __future__ import annotations

import hashlib
import math
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from ..core.tensors import Array
from .archives import member_bytes, offset_of
from .checkpoint import Checkpoint, Constant, Entry, Unread, by_name, on_disk, reading
from .limits import NPY_HEADER_BYTES, Damaged, checked_shape, over_limit


def read_npy(path: Path) -> Checkpoint:
    checkpoint = Checkpoint(str(path), "npy", {})
    checkpoint.add([_array(path, lambda: path.open("rb"), 0, path.stat().st_size, "tensor")])
    return checkpoint


def read_npz(path: Path, archive: zipfile.ZipFile) -> Checkpoint:
    checkpoint = Checkpoint(str(path), "npz", {})
    for member in archive.infolist():
        name = member.filename.removesuffix(".npy")
        if name != member.filename:
            opener, offset = partial(archive.open, member), offset_of(path, member)
            checkpoint.add([_array(path, opener, offset, member.file_size, name)])
        elif not member.is_dir():
            checkpoint.add([member_bytes(path, archive, member, name)])
    return checkpoint


def _read_header(file: IO[bytes], name: str) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """The shape, whether it is in Fortran's order, and the dtype."""
    if npy.read_magic(file) == (1, 0):
        return npy.read_array_header_1_0(file)
    # Later versions have four bytes for the header's length, and numpy makes room for it unseen.
    start = file.tell()
    length = int.from_bytes(file.read(4), "little")
    if length > NPY_HEADER_BYTES:
        raise over_limit(f"the header of {name!r} declares {length:,} bytes", NPY_HEADER_BYTES)
    file.seek(start)
    return npy.read_array_header_2_0(file)


def _array(
    path: Path, opener: Callable[[], IO[bytes]], offset: int | None, size: int, name: str
) -> Entry | Constant | Unread:
    """`offset` is where the array's `size` bytes lie in the file, unless they are compressed."""

    def content() -> bytes:
        with reading(path), opener() as file:
            return file.read()

    with opener() as file:
        declared, fortran, stored = _read_header(file, name)
        header = file.tell()
    # numpy writes the bfloat16 of JAX and TensorFlow as two opaque bytes.
    dtype = "bfloat16" if stored.str == "|V2" and not stored.names else stored.name
    if dtype == "bfloat16":
        stored = np.dtype(np.uint16)
    elif stored.kind in "SU":  # labels, or a configuration
        return by_name(Entry(name, (size,), "uint8", lambda: np.frombuffer(content(), np.uint8)))
    elif stored.kind not in "biufc":
        return _unread(name, stored, content)
    shape = checked_shape(name, declared, stored.itemsize)
    if header + math.prod(shape) * stored.itemsize != size:
        raise Damaged(f"{name!r} does not hold the {dtype} {shape} that it declares")
    if offset is not None and not fortran and stored.isnative:
        return on_disk(path, offset + header, name, shape, dtype)

    def load() -> Array:
        with reading(path):
            flat = np.frombuffer(content(), stored, offset=header)
        native = flat.astype(stored.newbyteorder("="), copy=False)
        return native.reshape(shape, order="F" if fortran else "C")

    return Entry(name, shape, dtype, load)


def _unread(name: str, dtype: np.dtype[Any], content: Callable[[], bytes]) -> Unread:
    what = "pickled objects" if dtype.hasobject else f"of dtype {dtype}"
    why = f"its elements are {what}; save plain arrays instead"
    return Unread(name, why, lambda: hashlib.sha256(content()).hexdigest())
