"""A file's tensors as llama.cpp knows them, so that its environment needs no other package."""

from __future__ import annotations

import ctypes
import os
import re
from contextlib import ExitStack
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from ...formats.gguf_header import Header, StoredTensor, as_typed, parse_shards
from ...formats.gguf_parser import CUT
from ...formats.limits import Damaged
from .ggml import GgmlNode, function
from .runtime import RELEASE, complaint


class _InitParameters(ctypes.Structure):
    _fields_ = (("without_values", ctypes.c_bool), ("tensors", POINTER(c_void_p)))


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
    nodes, tensors = c_void_p(), {}
    start = function("gguf_init_from_file", c_void_p, c_char_p, _InitParameters)
    file = start(os.fsencode(path), _InitParameters(True, ctypes.pointer(nodes)))
    if not file:
        raise Damaged(_refusal(complaint()))

    def ask(what: str, result: Any, *index: int) -> Any:
        index_types = [c_int64 for _ in index]
        return function(f"gguf_get_{what}", result, c_void_p, *index_types)(file, *index)

    with ExitStack() as stack:
        stack.callback(function("gguf_free", None, c_void_p), file)
        stack.callback(function("ggml_free", None, c_void_p), nodes)
        for at in range(ask("n_tensors", c_int64)):
            end = ask("tensor_offset", c_size_t, at) + ask("tensor_size", c_size_t, at)
            if ask("data_offset", c_size_t) + end > path.stat().st_size:
                raise Damaged(CUT)
            named = function("ggml_get_tensor", c_void_p, c_void_p, c_char_p)
            node = GgmlNode.at(named(nodes, ask("tensor_name", c_char_p, at)))
            rank = function("ggml_n_dims", c_int, c_void_p)(node.address)
            kind = function("ggml_type_name", c_char_p, c_int)(node.type).decode().upper()
            tensors[node.name] = StoredTensor(tuple(node.ne[:rank][::-1]), kind, node.type)
    return tensors


def _refusal(reason: str) -> str:
    if re.search(r"ggml type|version", reason):
        return f"{RELEASE} lacks its quantisation or its version ({reason}); upgrade that"
    return CUT
