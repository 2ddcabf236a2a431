"""Keras's `.keras`, `.weights.h5` and legacy `.h5` files, and any other HDF5 file of arrays."""

from __future__ import annotations

import re
import zipfile
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import numpy as np

from .checkpoint import Checkpoint, Entry, on_disk, reading
from .dtypes import Array, stored_as
from .heaps import CheckedHeaps
from .limits import EXPANSION, NESTING, NODES, Damaged, checked_shape

_TRAINING = ("optimizer", "optimizer_weights", "metrics")
_LISTS = ("layers", "_layers", "model_weights")


def read_hdf5(
    path: Path, resources: ExitStack, inside: IO[bytes] | None = None, offset: int | None = 0
) -> Checkpoint:
    """Reads `path`, or the HDF5 file `inside` it, which starts at `offset` unless compressed."""
    try:
        import h5py
    except ImportError:
        raise Damaged("Keras and HDF5 files need h5py: pip install h5py") from None
    source = inside or resources.enter_context(path.open("rb"))
    file = resources.enter_context(h5py.File(CheckedHeaps(source), "r"))
    entries: dict[str, Entry] = {}
    seen: set[Any] = set()

    def visit(group: Any, place: tuple[str, ...], depth: int) -> None:
        if depth > NESTING or len(seen) > NODES:
            raise Damaged(f"it is nested over {NESTING} deep, or holds over {NODES:,} groups")
        seen.add(group.id)
        for key in group:
            if not isinstance(group.get(key, getlink=True), h5py.HardLink):
                raise Damaged(f"{key!r} is a link, which is not followed; save the arrays in place")
            node = group[key]
            if not isinstance(node, h5py.Dataset):
                if node.id not in seen and (depth or key not in _TRAINING):
                    visit(node, place + _step(key, node, place), depth + 1)
                continue
            name = ".".join((*place, key.removesuffix(":0")))
            if name in entries:
                name = node.name.strip("/").replace("/", ".")
            if entry := _entry(path, name, node, offset):
                entries[name] = entry

    visit(file, (), 0)
    skipped = tuple(key for key in _TRAINING if key in file)
    keras = "vars" in file or "model_weights" in file or "layer_names" in file.attrs
    return Checkpoint(str(path), "keras" if keras else "hdf5", entries, skipped=skipped)


def weights_member(archive: zipfile.ZipFile) -> str | None:
    return next((name for name in archive.namelist() if name.endswith("model.weights.h5")), None)


def _step(key: str, group: Any, place: tuple[str, ...]) -> tuple[str, ...]:
    """What a group adds to the names of the arrays in it."""
    if key == "vars" or key in _LISTS or place[-1:] == (key,):  # legacy files repeat the layer
        return ()
    given = group["vars"].attrs.get("name") if "vars" in group else None
    # Keras files a listed layer under its class and position. The name that the user gave says
    # more, but an automatic one (dense_17) depends on what else the process had built.
    listed = group.parent.name.rpartition("/")[2] in _LISTS
    if listed and isinstance(given, str) and _stem(given) != _stem(key):
        return (given,)
    return (key,)


def _stem(name: str) -> str:
    return re.sub(r"_\d+$", "", name).replace("_", "")


def _entry(path: Path, name: str, dataset: Any, offset: int | None) -> Entry | None:
    bfloat16 = dataset.attrs.get("dtype") == "bfloat16"
    if dataset.shape is None or not (bfloat16 or dataset.dtype.kind in "biufc"):
        return None
    dtype = "bfloat16" if bfloat16 else dataset.dtype.name
    stored = stored_as(dtype)
    shape = checked_shape(name, dataset.shape, stored.itemsize)
    if dataset.external or dataset.is_virtual:
        raise Damaged(f"{name!r} is kept in another file, which is not followed")
    if dataset.size * stored.itemsize > EXPANSION * path.stat().st_size:
        raise Damaged(f"{name!r} declares shape {shape}, more than the file can hold")
    start = dataset.id.get_offset() if dataset.size else None
    if offset is not None and start is not None and dataset.dtype.isnative:
        return on_disk(path, offset + start, name, shape, dtype)

    def load() -> Array:
        with reading(path):
            array = np.asarray(dataset[()])
            return array.view(stored) if bfloat16 else array.astype(stored, copy=False)

    return Entry(name, shape, dtype, load)
