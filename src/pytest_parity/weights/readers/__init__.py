"""Reads checkpoints with numpy alone, one tensor at a time. A format is known by its content."""

from __future__ import annotations

import os
from contextlib import ExitStack
from pathlib import Path

from .archives import offset_of, open_zip
from .checkpoint import Checkpoint, Entry, reading
from .keras_file import read_hdf5, weights_member
from .limits import Damaged
from .locate import locate, shards_of
from .npz import read_npz
from .onnx import is_onnx, read_onnx
from .safetensors import read_safetensors
from .torch_file import read_torch_legacy, read_torch_zip

__all__ = ["Checkpoint", "Entry", "open_checkpoint"]


def open_checkpoint(source: str | os.PathLike[str], key: str | None = None) -> Checkpoint:
    """Opens a file, a model folder or a hub name. `key` picks a nested state dict."""
    path = locate(source)
    with ExitStack() as resources, reading(path):
        checkpoint = _read(path, key, resources, shard=False)
        if not checkpoint.entries:
            raise Damaged("it holds no tensors")
        checkpoint.label = os.fspath(source)
        checkpoint.resources = resources.pop_all()
    return checkpoint


def _read(path: Path, key: str | None, resources: ExitStack, *, shard: bool) -> Checkpoint:
    if not path.is_file():
        raise Damaged("it is not a regular file")
    with path.open("rb") as file:
        head = file.read(64)
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip()
    if not head:
        raise Damaged("it is empty; copy or download it again")
    if text.startswith(b"version https://git-lfs"):
        raise Damaged("it is a git-lfs pointer, not the weights; run `git lfs pull`")
    if head[4:9] == b"\0\0\0\0{":
        return read_safetensors(path)
    if head.startswith(b"PK"):
        return _read_zip(path, key, resources)
    if head.startswith(b"\x89HDF"):
        return read_hdf5(path, resources)
    if head.startswith(b"\x80"):
        return read_torch_legacy(path, key)
    if is_onnx(head):
        return read_onnx(path)
    if text.startswith(b"{") and not shard:
        return _read_shards(path, key, resources)
    if text.lower().startswith((b"<!doctype", b"<html")):
        raise Damaged("it is a web page, not the weights; download it again by its direct link")
    raise Damaged("it is not a torch, safetensors, npz, ONNX, Keras or HDF5 file, or is cut short")


def _read_zip(path: Path, key: str | None, resources: ExitStack) -> Checkpoint:
    archive = resources.enter_context(open_zip(path))
    names = archive.namelist()
    if pickles := [name for name in names if name.rpartition("/")[2] == "data.pkl"]:
        return read_torch_zip(path, archive, min(pickles, key=len), key)
    if member := weights_member(archive):
        offset = offset_of(path, archive.getinfo(member))
        return read_hdf5(path, resources, resources.enter_context(archive.open(member)), offset)
    if any(name.endswith(".npy") for name in names):
        return read_npz(path, archive)
    raise Damaged("it is a zip archive, but not a torch, npz or Keras file; unpack it first")


def _read_shards(index: Path, key: str | None, resources: ExitStack) -> Checkpoint:
    whole = Checkpoint(str(index), "", {})
    for shard, names in shards_of(index).items():
        path = index.parent / shard
        if not path.exists():
            raise Damaged(f"its shard {shard} is missing; copy or download it again")
        with reading(path):
            part = _read(path, key, resources, shard=True)
            if missing := [name for name in names if name not in part.entries]:
                raise Damaged(f"it lacks {missing[0]!r}, which {index.name} says that it holds")
            if twice := sorted(part.entries.keys() & whole.entries.keys()):
                raise Damaged(f"it holds {twice[0]!r}, and so does another shard")
        whole.entries.update(part.entries)
        whole.format = part.format
    return whole
