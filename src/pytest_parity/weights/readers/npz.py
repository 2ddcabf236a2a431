"""numpy's `.npz`: a zip of `.npy` arrays."""

from __future__ import annotations

import math
import zipfile
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from .archives import offset_of
from .checkpoint import Checkpoint, Entry, on_disk, reading
from .dtypes import Array
from .limits import Damaged, checked_shape


def read_npz(path: Path, archive: zipfile.ZipFile) -> Checkpoint:
    entries, skipped = {}, []
    for member in archive.infolist():
        name = member.filename.removesuffix(".npy")
        entry = _entry(path, archive, member, name) if name != member.filename else None
        if entry is None:
            skipped.append(name)
        else:
            entries[name] = entry
    return Checkpoint(str(path), "npz", entries, skipped=tuple(skipped))


def _entry(
    path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo, name: str
) -> Entry | None:
    offset = offset_of(path, member)
    with archive.open(member) as file:
        old = npy.read_magic(file) == (1, 0)
        declared, fortran, stored = (
            npy.read_array_header_1_0(file) if old else npy.read_array_header_2_0(file)
        )
        header = file.tell()
    # numpy writes the bfloat16 of JAX and TensorFlow as two opaque bytes.
    dtype = "bfloat16" if stored.str == "|V2" else stored.name
    if dtype == "bfloat16":
        stored = np.dtype(np.uint16)
    elif stored.kind not in "biufc":
        return None
    shape = checked_shape(name, declared, stored.itemsize)
    if header + math.prod(shape) * stored.itemsize != member.file_size:
        raise Damaged(f"{name!r} does not hold the {dtype} {shape} that it declares")
    if offset is not None and not fortran and stored.isnative:
        return on_disk(path, offset + header, name, shape, dtype)

    def load() -> Array:
        with reading(path):
            flat = np.frombuffer(archive.read(member), stored, offset=header)
        native = flat.astype(stored.newbyteorder("="), copy=False)
        return native.reshape(shape, order="F" if fortran else "C")

    return Entry(name, shape, dtype, load)
