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

from .archives import open_zip
from .checkpoint import Checkpoint, Entry, Unread, reading
from .dtypes import Array, byte_count, stored_as
from .limits import AGAIN, DISTRIBUTED_VALUES, Budget, Damaged, check_header, checked_shape
from .links import file_beside
from .nested import WHOLE, read_tree
from .pickles import Call, read_pickle
from .torch_file import main_pickle, unpickle
from .torch_objects import DTYPES, Ready, Storage, TorchObjects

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
    metadata: Path, stored: dict[Call, Call], shard: Path | None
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
        if not (path := paths[name]).is_file():
            raise Damaged(f"its shard {name} is missing; copy or download it again")
        if not 0 <= start <= start + length <= path.stat().st_size:
            raise Damaged(f"its shard {name} is cut short; copy or download it again")
        claimed[name] += length
        if claimed[name] > path.stat().st_size:
            raise Damaged(f"the chunks in its shard {name} overlap; {AGAIN}")
        corner = index.state.get("offset")
        chunk = _Chunk(path, start, length, tuple(corner.args[0]) if corner else ())
        chunks[index.state["fqn"]].append(chunk)
    return chunks


def _as_node(found: Checkpoint) -> Any:
    """What was pickled whole, in the form that a tree of one pickle would have."""
    nodes: dict[str, Any] = {}
    numbers = Budget(DISTRIBUTED_VALUES, "numbers in one object")
    for constant in found.constants:
        numbers.spend(constant.entry.size)
        nodes[constant.entry.name] = constant.entry.values().tolist()
    tensors: list[Entry | Unread] = [*found.entries.values(), *found.unread]
    for each in tensors:
        nodes[each.name] = Ready(partial(_renamed, each))
    if list(nodes) == [_OBJECT]:
        return nodes[_OBJECT]
    return {name.removeprefix(f"{_OBJECT}."): node for name, node in nodes.items()}


def _renamed(found: Entry | Unread, name: str) -> list[Entry | Unread]:
    return [replace(found, name=name)]


def _tensor(
    about: dict[str, Any], chunks: list[_Chunk], name: str, *, whole: bool
) -> list[Entry | Unread]:
    properties = about["properties"].state
    given = properties["dtype"] if isinstance(properties, dict) else properties[0]
    if (dtype := given.name.removeprefix("torch.")) not in DTYPES:
        return [Unread(name, f"its dtype, {dtype}, is not supported", is_tensor=True)]
    itemsize = stored_as(dtype).itemsize
    shape = checked_shape(name, about["size"].args[0], itemsize)
    sizes = {
        tuple(each.state["offsets"].args[0]): checked_shape(name, each.state["sizes"].args[0], 1)
        for each in about["chunks"]
    }
    if any(byte_count(math.prod(sizes[c.corner]), dtype) > c.length for c in chunks):
        raise Damaged(f"{name!r} declares more bytes than its shards hold")
    if sum(math.prod(sizes[chunk.corner]) for chunk in chunks) == math.prod(shape):
        return [Entry(name, shape, dtype, partial(_joined, name, shape, dtype, chunks))]
    if whole:
        raise Damaged(f"the chunks of {name!r} do not add up to its shape, {shape}")
    return [
        Entry(f"{name}@{','.join(map(str, c.corner))}", sizes[c.corner], dtype, load)
        for c in chunks
        for load in [partial(_joined, name, sizes[c.corner], dtype, [replace(c, corner=())])]
    ]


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
