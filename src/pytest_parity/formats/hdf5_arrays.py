"""One array of an HDF5 file, and the numbers among the attributes of an array or a group."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..core.tensors import Array
from .checkpoint import (
    Constant,
    Entry,
    Unread,
    by_name,
    held,
    held_bytes,
    on_disk,
    reading,
)
from .dtypes import stored_as
from .limits import (
    AGAIN,
    EXPANSION,
    HDF5_CHUNK_BYTES,
    Damaged,
    checked_shape,
)


def read_dataset(
    path: Path, name: str, dataset: Any, offset: int | None
) -> list[Entry | Constant | Unread]:
    import h5py

    if dataset.shape is None:
        return []
    shape = checked_shape(name, dataset.shape, dataset.dtype.itemsize)
    if dataset.external or dataset.is_virtual:
        raise Damaged(f"{name!r} is kept in another file, which is not followed")
    _check_size(name, dataset, path.stat().st_size)
    if dataset.attrs.get("dtype") == "bfloat16" and dataset.dtype.itemsize == 2:
        return [_entry(path, name, dataset, "bfloat16", offset)]
    if dataset.dtype.kind in "biufc":
        return [_entry(path, name, dataset, dataset.dtype.name, offset)]
    if h5py.check_string_dtype(dataset.dtype):  # labels, or a configuration
        return [by_name(held_bytes(name, b"\0".join(np.ravel(dataset[()]))))]

    def digest() -> str:
        with reading(path):
            return f"{dataset.dtype} {shape} {hashlib.sha256(dataset[()].tobytes()).hexdigest()}"

    why = f"its elements are of dtype {dataset.dtype}; save plain arrays instead"
    return [Unread(name, why, None if dataset.dtype.hasobject else digest, is_tensor=True)]


def _check_size(name: str, dataset: Any, file_size: int) -> None:
    """An array that was never written takes no room in the file, whatever it declares."""
    itemsize, shape = dataset.dtype.itemsize, dataset.shape
    if dataset.size * itemsize > EXPANSION * file_size:
        raise Damaged(f"{name!r} declares shape {shape}, more than the file can hold; {AGAIN}")
    if dataset.chunks is None:
        return
    too_large = math.prod(dataset.chunks) * itemsize > max(EXPANSION * file_size, HDF5_CHUNK_BYTES)
    # HDF5 takes kilobytes of memory for each chunk, and a written one has an address of 8 bytes.
    count = math.prod(math.ceil(size / chunk) for size, chunk in zip(shape, dataset.chunks))
    if too_large or 8 * count > file_size:
        raise Damaged(
            f"{name!r} declares shape {shape} in chunks of {dataset.chunks}, more than the file "
            f"can hold; {AGAIN}"
        )


def _entry(path: Path, name: str, dataset: Any, dtype: str, offset: int | None) -> Entry:
    stored, shape = stored_as(dtype), dataset.shape
    start = dataset.id.get_offset() if dataset.size else None
    if offset is not None and start is not None and dataset.dtype.isnative:
        return on_disk(path, offset + start, name, shape, dtype)

    def load() -> Array:
        with reading(path):
            array = np.asarray(dataset[()])
            return array.view(stored) if dtype == "bfloat16" else array.astype(stored, copy=False)

    return Entry(name, shape, dtype, load)


def read_attributes(node: Any, owner: str) -> Iterator[Constant]:
    for key in node.attrs:
        about = node.attrs.get_id(key)
        if about.shape is not None and about.dtype.kind in "biufc":
            array = np.asarray(node.attrs[key], about.dtype.newbyteorder("="))
            if array.size:
                yield by_name(held(f"{owner}.{key}".lstrip("."), array, array.dtype.name))
