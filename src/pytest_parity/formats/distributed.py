"""torch's distributed checkpoints: `.distcp` shards, and the `.metadata` that says what is where.

A shard is the output of many calls to `torch.save` in a row, each a chunk of one tensor.
"""

from __future__ import annotations

import io
import math
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..core.tensors import Array
from .archives import open_zip
from .checkpoint import Checkpoint, Entry, Unread, reading
from .dtypes import byte_count, stored_as
from .limits import AGAIN, DISTRIBUTED_VALUES, Budget, Damaged, check_header, checked_shape
from .links import file_beside
from .nested import read_tree
from .pickles import Pickled, read_pickle
from .state_dicts import WHOLE
from .torch_file import main_pickle, unpickle
from .torch_objects import Ready, TorchObjects
from .torch_tensors import DTYPES, Storage

METADATA = ".metadata"
SHARD = ".distcp"
_OBJECT = "object"


@dataclass(frozen=True)
class _Chunk:
    path: Path
    start: int
    length: int
    corner: tuple[int, ...]

    def read(self, name: str) -> Checkpoint:
        with reading(self.path), self.path.open("rb") as file:
            file.seek(self.start)
            archive = open_zip(file.read(self.length))
            if (pickle := main_pickle(archive)) is None:
                raise Damaged(f"{name!r} was not written by torch.save")
            root, objects = unpickle(self.path, archive, pickle, in_memory=True)
            return read_tree({name: root}, WHOLE, objects, str(self.path), "torch")


def read_distributed(metadata: Path, key: str | None, shard: Path | None = None) -> Checkpoint:
    """The whole checkpoint, or only what lies in one `shard`."""
    check_header(metadata.stat().st_size)
    state = read_pickle(io.BytesIO(metadata.read_bytes()), DISTRIBUTED_VALUES).state
    chunks = _chunks(metadata, state["storage_data"], shard)
    paths = state.get("planner_data") or {}
    root: dict[Any, Any] = {}
    for name, about in state["state_dict_metadata"].items():
        if shard and name not in chunks:
            continue
        *above, leaf = paths.get(name, (name,))
        parent = root
        for part in above:
            parent = parent.setdefault(part, {})
        if about.name.endswith("TensorStorageMetadata"):
            parent[leaf] = Ready(partial(_tensor, about.state, chunks[name], whole=not shard))
        else:
            (chunk,) = chunks[name]
            parent[leaf] = _as_node(chunk.read(_OBJECT))
    storages: dict[str, Storage] = {}  # each chunk has its own
    objects = TorchObjects(metadata, storages.__getitem__)
    checkpoint = read_tree(root, key, objects, str(metadata), "torch")
    checkpoint.data_files = {chunk.path for parts in chunks.values() for chunk in parts}
    return checkpoint


def _chunks(
    metadata: Path, stored: dict[Pickled, Pickled], shard: Path | None
) -> dict[str, list[_Chunk]]:
    chunks = defaultdict(list)
    paths: dict[str, Path] = {}
    claimed: Counter[str] = Counter()  # the bytes of each shard
    for index, place in stored.items():
        name, start, length = (place.state[key] for key in ("relative_path", "offset", "length"))
        if name not in paths:
            paths[name] = file_beside(metadata, name, "shard")
        if shard and name != shard.name:
            continue
        if place.state.get("transform_descriptors"):
            raise Damaged("its shards are compressed; save it without stream transforms")
        corner = index.state.get("offset")
        chunk = _Chunk(paths[name], start, length, tuple(corner.args[0]) if corner else ())
        claimed[name] += length
        _check_fits(chunk, name, claimed[name])
        chunks[index.state["fqn"]].append(chunk)
    return chunks


def _check_fits(chunk: _Chunk, shard: str, claimed: int) -> None:
    """`claimed` counts the bytes of all the shard's chunks so far."""
    if not chunk.path.is_file():
        raise Damaged(f"its shard {shard} is missing; {AGAIN}")
    size = chunk.path.stat().st_size
    if not 0 <= chunk.start <= chunk.start + chunk.length <= size:
        raise Damaged(f"its shard {shard} is cut short; {AGAIN}")
    if claimed > size:
        raise Damaged(f"the chunks in its shard {shard} overlap; {AGAIN}")


def _as_node(pickled: Checkpoint) -> Any:
    """What was pickled whole, in the form that a tree of one pickle would have."""
    nodes: dict[str, Any] = {}
    numbers = Budget(DISTRIBUTED_VALUES, "numbers in one object")
    for constant in pickled.constants:
        numbers.spend(constant.entry.size)
        nodes[constant.entry.name] = constant.entry.values().tolist()
    tensors: list[Entry | Unread] = [*pickled.entries.values(), *pickled.unread]
    for tensor in tensors:
        nodes[tensor.name] = Ready(partial(_renamed, tensor))
    if list(nodes) == [_OBJECT]:
        return nodes[_OBJECT]
    return {name.removeprefix(f"{_OBJECT}."): node for name, node in nodes.items()}


def _renamed(tensor: Entry | Unread, name: str) -> list[Entry | Unread]:
    return [replace(tensor, name=name)]


def _tensor(
    about: dict[str, Any], chunks: list[_Chunk], name: str, *, whole: bool
) -> list[Entry | Unread]:
    properties = about["properties"].state
    given = properties["dtype"] if isinstance(properties, dict) else properties[0]
    if (dtype := given.name.removeprefix("torch.")) not in DTYPES:
        return [Unread(name, f"its dtype, {dtype}, is not supported", is_tensor=True)]
    itemsize = stored_as(dtype).itemsize
    shape = checked_shape(name, about["size"].args[0], itemsize)
    shapes = _chunk_shapes(name, about["chunks"])
    counts = [math.prod(shapes[chunk.corner]) for chunk in chunks]
    if any(byte_count(count, dtype) > chunk.length for count, chunk in zip(counts, chunks)):
        raise Damaged(f"{name!r} declares more bytes than its shards hold")
    if sum(counts) == math.prod(shape):
        return [Entry(name, shape, dtype, partial(_joined, name, shape, dtype, chunks))]
    if whole:
        raise Damaged(f"the chunks of {name!r} do not add up to its shape, {shape}")
    return [_lone_chunk(name, shapes[chunk.corner], dtype, chunk) for chunk in chunks]


def _chunk_shapes(name: str, declared: list[Pickled]) -> dict[tuple[int, ...], tuple[int, ...]]:
    """By the corner of each."""
    shapes = {}
    for chunk in declared:
        corner = tuple(chunk.state["offsets"].args[0])
        shapes[corner] = checked_shape(name, chunk.state["sizes"].args[0], 1)
    return shapes


def _lone_chunk(name: str, shape: tuple[int, ...], dtype: str, chunk: _Chunk) -> Entry:
    """As a tensor of its own, which is named after its corner."""
    load = partial(_joined, name, shape, dtype, [replace(chunk, corner=())])
    return Entry(f"{name}@{','.join(map(str, chunk.corner))}", shape, dtype, load)


def _joined(name: str, shape: tuple[int, ...], dtype: str, chunks: list[_Chunk]) -> Array:
    joined = np.zeros(shape, stored_as(dtype))
    filled = np.zeros(shape, bool)
    for chunk in chunks:
        with reading(chunk.path):
            entry = chunk.read(name).entries[name]
            block: Any = (*(slice(at, at + n) for at, n in zip(chunk.corner, entry.shape)), ...)
            target = joined[block]
            if (entry.shape, entry.dtype) != (target.shape, dtype):
                raise Damaged(f"its chunk of {name!r} is not the one that {METADATA} describes")
            if filled[block].any():  # their sizes add up, so another part would stay zero
                raise Damaged(f"the chunks of {name!r} overlap; {AGAIN}")
            filled[block] = True
            target[...] = entry.load()
    return joined
