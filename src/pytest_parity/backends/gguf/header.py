"""A file's header as llama.cpp itself reads it, so that its environment needs no other package."""

from __future__ import annotations

import ctypes
import os
import re
from contextlib import ExitStack
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

from ...formats.gguf_header import CUT, Header, Stored, as_typed, shards_of
from ...formats.limits import Damaged
from .ggml import Node, function
from .runtime import RELEASE, complaint

_STRING, _ARRAY = 8, 9
_NUMBERS = dict(
    enumerate(("u1", "i1", "u2", "i2", "u4", "i4", "f4", "?", "", "", "u8", "i8", "f8"))
)


class _How(ctypes.Structure):
    _fields_ = (("without_values", ctypes.c_bool), ("tensors", POINTER(c_void_p)))


def read_header(path: Path) -> Header:
    shards = shards_of(path)
    parts = [_read(shard) for shard in shards]
    return Header(shards[0], parts[0][0], {n: t for _, part in parts for n, t in part.items()})


def _read(path: Path) -> tuple[dict[str, Any], dict[str, Stored]]:
    nodes, tensors = c_void_p(), {}
    start = function("gguf_init_from_file", c_void_p, c_char_p, _How)
    file = start(os.fsencode(path), _How(True, ctypes.pointer(nodes)))
    if not file:
        raise Damaged(_refusal(complaint()))

    def ask(what: str, result: Any, *index: int) -> Any:
        return function(f"gguf_get_{what}", result, c_void_p, *[c_int64] * len(index))(file, *index)

    with ExitStack() as stack:
        stack.callback(function("gguf_free", None, c_void_p), file)
        stack.callback(function("ggml_free", None, c_void_p), nodes)
        for at in range(ask("n_tensors", c_int64)):
            end = ask("tensor_offset", c_size_t, at) + ask("tensor_size", c_size_t, at)
            if ask("data_offset", c_size_t) + end > path.stat().st_size:
                raise Damaged(CUT)
            named = function("ggml_get_tensor", c_void_p, c_void_p, c_char_p)
            node = Node.at(named(nodes, ask("tensor_name", c_char_p, at)))
            rank = function("ggml_n_dims", c_int, c_void_p)(node.address)
            kind = function("ggml_type_name", c_char_p, c_int)(node.type).decode().upper()
            tensors[node.name] = Stored(tuple(node.ne[:rank][::-1]), kind, node.type)
        keys = (ask("key", c_char_p, at).decode() for at in range(ask("n_kv", c_int64)))
        return {key: _value(ask, key, at) for at, key in enumerate(keys)}, tensors


def _value(ask: Any, key: str, at: int) -> Any:
    kind = ask("kv_type", c_int, at)
    if kind == _STRING:
        return ask("val_str", c_char_p, at).decode(errors="replace")
    if kind != _ARRAY:
        return _numbers(ask("val_data", c_void_p, at), kind, 1)[0]
    kind = ask("arr_type", c_int, at)
    if kind == _STRING or key.startswith("tokenizer."):
        return None
    return _numbers(ask("arr_data", c_void_p, at), kind, ask("arr_n", c_size_t, at))


def _numbers(address: int, kind: int, count: int) -> list[Any]:
    dtype = np.dtype(_NUMBERS[kind])
    values = np.frombuffer(ctypes.string_at(address, count * dtype.itemsize), dtype)
    return list(map(as_typed, values.tolist()))


def _refusal(said: str) -> str:
    if re.search(r"ggml type|version", said):
        return f"{RELEASE} lacks its quantisation or its version ({said}); upgrade that"
    return CUT
