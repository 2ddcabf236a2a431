"""Keras's `.keras`, `.weights.h5` and legacy `.h5` files, and any other HDF5 file of arrays."""

from __future__ import annotations

import hashlib
import json
import math
import re
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from .archives import member_bytes, offset_of
from .checkpoint import (
    Checkpoint,
    Constant,
    Entry,
    Unread,
    by_name,
    held,
    held_bytes,
    on_disk,
    reading,
)
from .dtypes import Array, stored_as
from .hdf5_heaps import open_hdf5
from .json_values import read_json
from .limits import (
    AGAIN,
    EXPANSION,
    HDF5_CHUNK_BYTES,
    HDF5_REPEATS,
    NODES,
    Budget,
    Damaged,
    check_header,
    check_name,
    check_nesting,
    checked_shape,
    element_budget,
    name_budget,
)

_WEIGHTS = "model.weights.h5"
_ARCHIVE = "keras archive"
_TRAINING = ("optimizer", "optimizer_weights", "metrics")
_LISTS = ("layers", "_layers", "model_weights")


def read_hdf5(paths: Sequence[Path], resources: ExitStack) -> Checkpoint:
    """One file, or the shards of one model."""
    files = []
    for path in paths:
        with reading(path):
            source = resources.enter_context(path.open("rb"))
            files.append((path, resources.enter_context(open_hdf5(source))))
    return _read(files, 0)


def read_keras_zip(
    path: Path, archive: zipfile.ZipFile, weights: str, resources: ExitStack
) -> Checkpoint:
    source = resources.enter_context(archive.open(weights))
    file = resources.enter_context(open_hdf5(source))
    checkpoint = _read([(path, file)], offset_of(path, archive.getinfo(weights)))
    folder = weights.removesuffix(_WEIGHTS)
    for member in archive.infolist():
        name = member.filename.removeprefix(folder)
        if name == "config.json":
            check_header(member.file_size)
            config = read_json(archive.read(member)).get("config")
            checkpoint.add(map(by_name, _configured(config, "config", name_budget())))
        elif not member.is_dir() and name not in (_WEIGHTS, "metadata.json"):
            entry = member_bytes(path, archive, member, name)
            # An asset is a layer's vocabulary, which only another such archive has.
            checkpoint.add([by_name(entry, _ARCHIVE) if name.startswith("assets/") else entry])
    checkpoint.programs.add(_ARCHIVE)
    return checkpoint


def _configured(node: Any, name: str, names: Budget) -> Iterator[Entry]:
    """The floats and vocabularies that layers were given, such as a `Normalization`'s mean."""
    check_name(len(name))
    names.spend(len(name))
    floats = node if isinstance(node, list) else [node]
    if floats and all(type(each) is float for each in floats):
        yield held(name, np.array(node), "float64")
    elif isinstance(node, list) and name.endswith(".vocabulary"):
        yield held_bytes(name, json.dumps(node).encode())
    elif isinstance(node, list):
        for index, each in enumerate(node):
            yield from _configured(each, f"{name}.{index}", names)
    elif isinstance(node, dict):
        for key, each in node.items():
            step = node.get("class_name", key) if key == "config" else key
            if not key.endswith(("initializer", "regularizer", "compile_config")):
                yield from _configured(each, f"{name}.{step}", names)


def weights_member(archive: zipfile.ZipFile) -> str | None:
    names = (name for name in archive.namelist() if name.endswith(_WEIGHTS))
    return min(names, key=len, default=None)


def _read(files: list[tuple[Path, Any]], offset: int | None) -> Checkpoint:
    """Each HDF5 file starts at `offset` in its path, unless it is compressed."""
    import h5py

    roots = [file for _, file in files]
    keras = any("vars" in f or "model_weights" in f or "layer_names" in f.attrs for f in roots)
    skipped = tuple(key for key in _TRAINING if any(key in list(root) for root in roots))
    checkpoint = Checkpoint(str(files[0][0]), "keras" if keras else "hdf5", {}, skipped=skipped)
    above: list[Any] = []
    checkpoint.data_files = {path for path, _ in files}
    walked = _Walked(checkpoint.data_files)

    def visit(path: Path, group: Any, place: tuple[str, ...]) -> None:
        check_nesting(len(above))
        above.append(group.id)
        checkpoint.add(_attributes(group, ".".join(place)))
        for key in group:
            if not isinstance(group.get(key, getlink=True), h5py.HardLink):
                raise Damaged(f"{key!r} is a link, which is not followed; save the arrays in place")
            if len(above) == 1 and key in skipped:
                continue
            node = group[key]
            walked.count(node)
            if isinstance(node, h5py.Dataset):
                name = ".".join((*place, key.removesuffix(":0")))
                if name in checkpoint.entries:
                    name = node.name.strip("/").replace("/", ".")
                checkpoint.add([*_dataset(path, name, node, offset), *_attributes(node, name)])
            elif isinstance(node, h5py.Group) and node.id not in above:
                visit(path, node, place + _step(key, node, place, roots))
        above.pop()

    for path, file in files:
        with reading(path):
            visit(path, file, ())
    return checkpoint


class _Walked:
    """Holds all the groups and arrays of a model together to the limits."""

    def __init__(self, paths: set[Path]) -> None:
        self._seen: set[int] = set()
        self._objects = Budget(NODES, "groups and arrays")
        self._repeats = Budget(HDF5_REPEATS, "further links to the same groups and arrays")
        self._names = name_budget()
        self._string_bytes = element_budget(sum(path.stat().st_size for path in paths))

    def count(self, node: Any) -> None:
        import h5py

        self._objects.spend()
        self._names.spend(len(node.name))
        identity = hash(node.id)  # of its file and its address there, whichever link led to it
        if identity in self._seen:
            self._repeats.spend()
        self._seen.add(identity)
        # Unlike numbers, strings are read as the file is opened.
        if isinstance(node, h5py.Dataset) and h5py.check_string_dtype(node.dtype):
            self._string_bytes.spend((node.size or 0) * node.dtype.itemsize)


def _attributes(node: Any, owner: str) -> Iterator[Constant]:
    for key in node.attrs:
        about = node.attrs.get_id(key)
        if about.shape is not None and about.dtype.kind in "biufc":
            array = np.asarray(node.attrs[key], about.dtype.newbyteorder("="))
            if array.size:
                yield by_name(held(f"{owner}.{key}".lstrip("."), array, array.dtype.name))


def _step(key: str, group: Any, place: tuple[str, ...], roots: list[Any]) -> tuple[str, ...]:
    """What a group adds to the names of the arrays in it."""
    if key == "vars" or key in _LISTS or place[-1:] == (key,):  # legacy files repeat the layer
        return ()
    # A layer's name may be in another shard than the weights of the layers within it.
    own = (root[where] for root in roots if (where := f"{group.name}/vars") in root)
    given = next((each.attrs["name"] for each in own if "name" in each.attrs), None)
    # Keras files a listed layer under its class and position. The name that the user gave says
    # more, but an automatic one (dense_17) depends on what else the process had built.
    listed = group.parent.name.rpartition("/")[2] in _LISTS
    if listed and isinstance(given, str) and _stem(given) != _stem(key):
        return (given,)
    return (key,)


def _stem(name: str) -> str:
    return re.sub(r"_\d+$", "", name).replace("_", "")


def _dataset(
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
