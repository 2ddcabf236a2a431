"""A file's tensors as llama.cpp knows them, so that its environment needs no other package."""

from __future__ import annotations

from ctypes import c_char_p, c_int, c_void_p
from pathlib import Path
from typing import Any

from ...formats.gguf_header import Header, StoredTensor, as_typed, parse_shards
from .container import opened
from .ggml import function


def read_header(path: Path) -> Header:
    shards = parse_shards(path)  # llama.cpp is shown no file that is over the limits
    metadata = {key: _setting(value) for key, value in shards[0].metadata.items()}
    tensors: dict[str, StoredTensor] = {}
    for shard in shards:
        tensors.update(_tensors(shard.path))
    return Header(shards[0].path, metadata, tensors)


def _setting(value: Any) -> Any:
    if not isinstance(value, list):
        return as_typed(value)
    if any(isinstance(item, str) for item in value):  # labels or tags
        return None
    return [as_typed(item) for item in value]


def _tensors(path: Path) -> dict[str, StoredTensor]:
    tensors = {}
    with opened(path) as file:
        for node, _, _ in file.tensors():
            rank = function("ggml_n_dims", c_int, c_void_p)(node.address)
            kind = function("ggml_type_name", c_char_p, c_int)(node.type).decode().upper()
            tensors[node.name] = StoredTensor(tuple(node.ne[:rank][::-1]), kind, node.type)
    return tensors
