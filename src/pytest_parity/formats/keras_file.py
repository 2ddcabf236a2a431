"""Keras's `.keras`, `.weights.h5` and legacy `.h5` files, and any other HDF5 file of arrays."""

from __future__ import annotations

import json
import re
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from .archives import member_bytes, offset_of
from .checkpoint import (
    Checkpoint,
    Entry,
    by_name,
    held,
    held_bytes,
    reading,
)
from .hdf5_arrays import read_attributes, read_dataset
from .hdf5_heaps import open_hdf5
from .json_values import read_json
from .limits import (
    HDF5_REPEATS,
    NODES,
    Budget,
    Damaged,
    check_header,
    check_name,
    check_nesting,
    element_budget,
    name_budget,
)

_WEIGHTS = "model.weights.h5"
_ARCHIVE = "keras archive"
_TRAINING = ("optimizer", "optimizer_weights", "metrics")
_ONLY_FOR_TRAINING = ("initializer", "regularizer", "compile_config")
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
    if _is_floats(node):
        yield held(name, np.array(node), "float64")
    elif isinstance(node, list) and name.endswith(".vocabulary"):
        yield held_bytes(name, json.dumps(node).encode())
    else:
        for step, child in _settings_in(node):
            yield from _configured(child, f"{name}.{step}", names)


def _is_floats(node: Any) -> bool:
    items = node if isinstance(node, list) else [node]
    return bool(items) and all(type(item) is float for item in items)


def _settings_in(node: Any) -> Iterator[tuple[object, Any]]:
    """Each with what it adds to a name. A layer's own config goes by the layer's class."""
    if isinstance(node, list):
        yield from enumerate(node)
    elif isinstance(node, dict):
        for key, child in node.items():
            if key == "config":
                yield node.get("class_name", key), child
            elif not key.endswith(_ONLY_FOR_TRAINING):
                yield key, child


def weights_member(archive: zipfile.ZipFile) -> str | None:
    names = (name for name in archive.namelist() if name.endswith(_WEIGHTS))
    return min(names, key=len, default=None)


def _read(files: list[tuple[Path, Any]], offset: int | None) -> Checkpoint:
    """Each HDF5 file starts at `offset` in its path, unless it is compressed."""
    roots = [root for _, root in files]
    first_path, _ = files[0]
    checkpoint = Checkpoint(str(first_path), "keras" if any(map(_is_keras, roots)) else "hdf5", {})
    top_keys = set(chain.from_iterable(roots))
    checkpoint.skipped = tuple(key for key in _TRAINING if key in top_keys)
    checkpoint.data_files = {path for path, _ in files}
    reader = _GroupReader(checkpoint, roots, offset)
    for path, root in files:
        with reading(path):
            reader.visit(path, root, ())
    return checkpoint


def _is_keras(root: Any) -> bool:
    return "vars" in root or "model_weights" in root or "layer_names" in root.attrs


class _GroupReader:
    """Adds the arrays in a model's HDF5 files to its checkpoint."""

    def __init__(self, checkpoint: Checkpoint, roots: list[Any], offset: int | None) -> None:
        self.checkpoint, self.roots, self.offset = checkpoint, roots, offset
        self._limits = _Hdf5Limits(checkpoint.data_files)
        self._above: list[int] = []  # the open groups, by hash: HDF5 is slow to compare ids

    def visit(self, path: Path, group: Any, place: tuple[str, ...]) -> None:
        import h5py

        check_nesting(len(self._above))
        is_root = not self._above
        self._above.append(hash(group.id))
        self.checkpoint.add(read_attributes(group, ".".join(place)))
        for key in group:
            if not isinstance(group.get(key, getlink=True), h5py.HardLink):
                raise Damaged(f"{key!r} is a link, which is not followed; save the arrays in place")
            if is_root and key in self.checkpoint.skipped:
                continue
            node = group[key]
            self._limits.count(node)
            if isinstance(node, h5py.Dataset):
                self._add_array(path, node, ".".join((*place, key.removesuffix(":0"))))
            elif isinstance(node, h5py.Group) and hash(node.id) not in self._above:
                self.visit(path, node, place + _step(key, node, place, self.roots))
        self._above.pop()

    def _add_array(self, path: Path, dataset: Any, name: str) -> None:
        if name in self.checkpoint.entries:  # a name leaves groups out, so two may come to one
            name = dataset.name.strip("/").replace("/", ".")
        self.checkpoint.add(read_dataset(path, name, dataset, self.offset))
        self.checkpoint.add(read_attributes(dataset, name))


class _Hdf5Limits:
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


def _step(key: str, group: Any, place: tuple[str, ...], roots: list[Any]) -> tuple[str, ...]:
    """What a group adds to the names of the arrays in it."""
    if key == "vars" or key in _LISTS or place[-1:] == (key,):  # legacy files repeat the layer
        return ()
    # Keras files a listed layer under its class and position. The name that the user gave says
    # more, but an automatic one (dense_17) depends on what else the process had built.
    is_listed = group.name.split("/")[-2] in _LISTS
    given = _layer_name(group, roots) if is_listed else None
    if isinstance(given, str) and _stem(given) != _stem(key):
        return (given,)
    return (key,)


def _layer_name(group: Any, roots: list[Any]) -> Any:
    """It may be in another shard than the weights of the layers within this one."""
    variables = f"{group.name}/vars"
    for root in roots:
        if variables in root and "name" in root[variables].attrs:
            return root[variables].attrs["name"]
    return None


def _stem(name: str) -> str:
    return re.sub(r"_\d+$", "", name).replace("_", "")
