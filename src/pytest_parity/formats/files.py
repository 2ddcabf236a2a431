"""Reads one checkpoint, with the shards that it names. A format is known by its content."""

from __future__ import annotations

import codecs
from contextlib import ExitStack
from pathlib import Path

from .archives import open_zip
from .checkpoint import Checkpoint, reading
from .distributed import METADATA, SHARD, read_distributed
from .foreign import foreign
from .gguf_file import read_gguf
from .gguf_parser import MAGIC
from .json_values import read_json
from .keras_file import read_hdf5, read_keras_zip, weights_member
from .limits import AGAIN, FILES, Damaged, check_header, check_name, element_budget, over_limit
from .links import file_beside
from .npz import read_npy, read_npz
from .onnx import is_onnx, read_onnx
from .safetensors import read_safetensors
from .torch_file import main_pickle, read_torch_legacy, read_torch_zip

LFS_POINTER = b"version https://git-lfs"


def read_file(
    path: Path, key: str | None, resources: ExitStack, *, shard: bool = False
) -> Checkpoint:
    checkpoint = _read_by_content(path, key, resources, shard=shard)
    _check_totals(checkpoint, path)
    return checkpoint


def _check_totals(checkpoint: Checkpoint, path: Path) -> None:
    stored_bytes = sum(file.stat().st_size for file in {path, *checkpoint.data_files})
    elements = element_budget(stored_bytes)
    # A graph's constant is listed once for each node that uses it.
    constants = {constant.entry for constant in checkpoint.constants}
    for entry in (*checkpoint.entries.values(), *constants):
        check_name(len(entry.name))
        elements.spend(entry.size)


def _read_by_content(
    path: Path, key: str | None, resources: ExitStack, *, shard: bool
) -> Checkpoint:
    head = _head(path)
    if path.name == METADATA or path.suffix == SHARD:
        return _read_distributed(path, key)
    if checkpoint := _read_by_magic(path, head, key, resources):
        return checkpoint
    # ONNX has no magic number, and TensorFlow's files are protobufs too.
    if other_format := foreign([path.name]):
        raise Damaged(other_format)
    if is_onnx(head):
        return read_onnx(path)
    text = _as_text(head)
    if text.startswith(b"{") and not shard:
        return _read_shards(path, key, resources)
    if text.lower().startswith((b"<!doctype", b"<html")):
        raise Damaged("it is a web page, not the weights; download it again by its direct link")
    raise Damaged(
        "it is not a torch, safetensors, npz, GGUF, ONNX, Keras or HDF5 file, or is cut short"
    )


def _head(path: Path) -> bytes:
    """The first bytes of a file that may hold weights."""
    if not path.is_file():
        raise Damaged("it is not a regular file")
    with path.open("rb") as file:
        head = file.read(64)
    if not head:
        raise Damaged("it is empty; copy or download it again")
    if _as_text(head).startswith(LFS_POINTER):
        raise Damaged("it is a git-lfs pointer, not the weights; run `git lfs pull`")
    return head


def _as_text(head: bytes) -> bytes:
    return head.removeprefix(codecs.BOM_UTF8).lstrip()


def _read_distributed(path: Path, key: str | None) -> Checkpoint:
    if path.name == METADATA:
        return read_distributed(path, key)
    metadata = path.with_name(METADATA)
    if not metadata.is_file():
        raise Damaged(f"it is a shard, and the {METADATA} that describes it is not beside it")
    return read_distributed(metadata, key, path)


def _read_by_magic(
    path: Path, head: bytes, key: str | None, resources: ExitStack
) -> Checkpoint | None:
    if head[4:9] == b"\0\0\0\0{":  # the upper half of a header's length, and the header's start
        return read_safetensors(path)
    if head.startswith(MAGIC):
        return read_gguf(path)
    if head.startswith(b"PK"):
        return _read_zip(path, key, resources)
    if head.startswith(b"\x89HDF"):
        return read_hdf5([path], resources)
    if head.startswith(b"\x93NUMPY"):
        return read_npy(path)
    if head.startswith(b"\x80"):  # a pickle
        return read_torch_legacy(path, key)
    return None


def shards_of(index: Path) -> dict[str, list[str]]:
    """The names of the tensors that an index promises, by the file that holds them."""
    check_header(index.stat().st_size)
    content = read_json(index.read_bytes())
    listed = content.get("weight_map") if isinstance(content, dict) else None
    if not isinstance(listed, dict):
        raise Damaged("it is JSON, but not an index of shards: it has no 'weight_map'")
    shards: dict[str, list[str]] = {}
    for name, files in listed.items():
        if not isinstance(files, list):  # Keras may split a layer among several
            files = [files]
        for shard in files:
            if not isinstance(shard, str):
                raise Damaged(f"it names no file for {name!r}; {AGAIN}")
            shards.setdefault(shard, []).append(name)
    if len(shards) > FILES:
        raise over_limit(f"it names {len(shards):,} shards", FILES)
    for shard in shards:
        file_beside(index, shard, "shard")  # raises if it leads elsewhere
    return shards


def _read_zip(path: Path, key: str | None, resources: ExitStack) -> Checkpoint:
    archive = resources.enter_context(open_zip(path))
    if pickle := main_pickle(archive):
        return read_torch_zip(path, archive, pickle, key)
    if member := weights_member(archive):
        return read_keras_zip(path, archive, member, resources)
    if any(name.endswith(".npy") for name in archive.namelist()):
        return read_npz(path, archive)
    raise Damaged("it is a zip archive, but not a torch, npz or Keras file; unpack it first")


def _read_shards(index: Path, key: str | None, resources: ExitStack) -> Checkpoint:
    shards = shards_of(index)
    for shard in shards:
        if not (index.parent / shard).exists():
            raise Damaged(f"its shard {shard} is missing; copy or download it again")
    # Keras and TensorFlow list a shard's groups and variables, which are not its tensors' names.
    if shards and all(shard.endswith(".h5") for shard in shards):
        return read_hdf5([index.parent / shard for shard in shards], resources)
    whole = Checkpoint(str(index), "", {})
    for shard, names in shards.items():
        with reading(path := index.parent / shard):
            part = read_file(path, key, resources, shard=True)
            if missing := sorted(set(names) - set(part.names)):
                raise Damaged(f"it lacks {missing[0]!r}, which {index.name} says that it holds")
            if twice := sorted(part.entries.keys() & whole.entries.keys()):
                raise Damaged(f"it holds {twice[0]!r}, and so does another shard")
        whole.absorb(part)
        whole.format = part.format
        whole.data_files |= {path, *part.data_files}
    return whole
