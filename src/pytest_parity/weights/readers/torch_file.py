"""Files of `torch.save`, in the zip and the legacy format, read without torch."""

from __future__ import annotations

import io
import math
import mmap
import zipfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, cast

import numpy as np

from .archives import offset_of
from .checkpoint import Checkpoint, Entry, on_disk, reading
from .dtypes import Array, stored_as
from .limits import EXPANSION, Damaged, check_header, checked_shape
from .nested import find_state_dict
from .pickles import PERSISTENT, Call, read_pickle

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGES = {
    "Double": "float64", "Float": "float32", "Half": "float16", "BFloat16": "bfloat16",
    "Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8",
    "Bool": "bool", "ComplexFloat": "complex64", "ComplexDouble": "complex128",
    "QInt8": "int8", "QUInt8": "uint8", "QInt32": "int32", "Untyped": "uint8",
}  # fmt: skip
_NEWER_DTYPES = ("uint16", "uint32", "uint64", "float8_e4m3fn", "float8_e5m2")
_PLAIN = ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3")

# A storage's size in bytes, and its offset in the file or else a function that unpacks it.
Storage = tuple[int, "int | Callable[[], bytes]"]


def read_torch_zip(
    path: Path, archive: zipfile.ZipFile, pickle: str, key: str | None
) -> Checkpoint:
    folder = pickle.removesuffix("data.pkl")
    if f"{folder}byteorder" in archive.namelist():
        with archive.open(f"{folder}byteorder") as order:
            if order.read(6) != b"little":
                raise Damaged("it was saved on a big-endian machine, which is not supported")
    check_header(archive.getinfo(pickle).file_size)
    tree = read_pickle(io.BytesIO(archive.read(pickle)))

    def storage(name: str) -> Storage:
        member = archive.getinfo(f"{folder}data/{name}")
        offset = offset_of(path, member)
        return member.file_size, (lambda: archive.read(member)) if offset is None else offset

    return _checkpoint(path, tree, storage, key)


def read_torch_legacy(path: Path, key: str | None) -> Checkpoint:
    # A mapped file's `read` stops at the end of the file, whatever length a pickle declares.
    with path.open("rb") as raw, mmap.mmap(raw.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
        file = cast(IO[bytes], mapped)
        if read_pickle(file) != _LEGACY_MAGIC:
            raise Damaged("it is a plain pickle, not a file of torch.save")
        _version, _system, tree, order = (read_pickle(file) for _ in range(4))
        dtypes = _storage_dtypes(tree)
        storages: dict[str, Storage] = {}
        position = file.tell()
        for name in order:
            count = int.from_bytes(mapped[position : position + 8], "little")
            size = count * stored_as(dtypes[name]).itemsize
            storages[name] = size, position + 8
            position += 8 + size
            if position > len(mapped):
                raise Damaged("it is cut short; copy or download it again")
    return _checkpoint(path, tree, storages.__getitem__, key)


def _storage_dtypes(tree: Any) -> dict[str, str]:
    found, seen, pending = {}, set(), [tree]
    while pending:
        node = pending.pop()
        if id(node) in seen:
            continue
        seen.add(id(node))
        if isinstance(node, Call):
            if node.name == PERSISTENT and node.args[0] == "storage":
                found[node.args[2]] = _dtype(node)
            pending += [node.args, node.state, node.items]
        elif isinstance(node, (list, tuple, dict)):
            pending.extend(node.values() if isinstance(node, dict) else node)
    return found


def _dtype(storage: Call) -> str:
    kind = storage.args[1].name.rpartition(".")[2].removesuffix("Storage")
    if kind not in _STORAGES:
        raise Damaged(f"it holds a {kind}Storage, which is not supported")
    return _STORAGES[kind]


def _checkpoint(
    path: Path, tree: Any, storage: Callable[[str], Storage], key: str | None
) -> Checkpoint:
    found = find_state_dict(tree, key, children=_children, is_tensor=_is_tensor)
    entries = {name: _entry(path, name, call, storage) for name, call in found.tensors.items()}
    return Checkpoint(str(path), "torch", entries, found.key, found.skipped)


def _is_tensor(node: Any) -> bool:
    return (
        isinstance(node, Call)
        and node.args is not None
        and node.name.startswith(("torch._utils._rebuild", "torch._tensor._rebuild"))
    )


def _children(node: Any) -> dict[Any, Any] | None:
    if isinstance(node, (list, tuple)):
        return dict(enumerate(node))
    if not isinstance(node, Call):
        return node if isinstance(node, dict) else None
    if node.items or not isinstance(node.state, dict):
        return node.items
    if "_modules" not in node.state:
        return node.state
    merged: dict[Any, Any] = {}  # a whole pickled module: name its tensors as state_dict does
    for group in ("_parameters", "_buffers", "_modules"):
        members = node.state.get(group, {})
        merged.update(members.items if isinstance(members, Call) else members)
    return merged


def _entry(path: Path, name: str, call: Call, storage: Callable[[str], Storage]) -> Entry:
    if "_rebuild_parameter" in call.name:
        call = call.args[0]
    if "_rebuild_from_type" in call.name:
        call = Call(call.args[0].name, call.args[2])
    how = call.name.rpartition(".")[2]
    if how not in _PLAIN:
        raise Damaged(
            f"{name!r} is not a plain dense tensor ({how}); save it dequantised or dense instead"
        )
    source, start, shape, strides = call.args[:4]
    dtype = _dtype(source)
    if how.endswith("v3") and (dtype := call.args[6].name[len("torch.") :]) not in _NEWER_DTYPES:
        raise Damaged(f"{name!r} has dtype {dtype}, which is not supported")
    stored = stored_as(dtype)
    shape = checked_shape(name, shape, stored.itemsize)
    count = math.prod(shape)
    extent = count and 1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
    size, place = storage(source.args[2])
    if any(type(n) is not int or n < 0 for n in (start, *strides)) or (
        count and (start + extent) * stored.itemsize > size
    ):
        raise Damaged(f"{name!r} lies outside its storage")
    # An expanded tensor (stride 0) is larger than its storage; real ones are small masks and ids.
    if count > max(EXPANSION * extent, 2**26):
        raise Damaged(f"{name!r} declares shape {shape} over only {extent} stored elements")
    identity = (path, source.args[2], start, shape, strides)
    if isinstance(place, int) and _contiguous(shape, strides):
        entry = on_disk(path, place + start * stored.itemsize, name, shape, dtype)
        return replace(entry, storage=identity)

    def load() -> Array:
        with reading(path):
            if isinstance(place, int):
                flat = on_disk(path, place + start * stored.itemsize, name, (extent,), dtype).load()
            else:
                flat = np.frombuffer(place(), stored)[start : start + extent]
            steps = [step * stored.itemsize for step in strides]
            return np.ndarray(shape, stored, flat.data, strides=steps)  # checks its bounds

    return Entry(name, shape, dtype, load, storage=identity)


def _contiguous(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    return 0 in shape or all(
        n == 1 or strides[axis] == math.prod(shape[axis + 1 :]) for axis, n in enumerate(shape)
    )
