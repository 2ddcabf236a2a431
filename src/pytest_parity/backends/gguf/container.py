"""A GGUF file opened by ggml's own reader, which leaves the values of its tensors on disk."""

from __future__ import annotations

import ctypes
import os
import re
from contextlib import contextmanager
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any, Iterator, NamedTuple

from ...formats.gguf_parser import CUT
from ...formats.limits import Damaged
from .ggml import GgmlNode, function
from .runtime import RELEASE, complaint

_ARRAY, _INT32, _UINT32 = 9, 5, 4  # among GGUF's types of value


class _InitParameters(ctypes.Structure):
    _fields_ = (("without_values", ctypes.c_bool), ("tensors", POINTER(c_void_p)))


class Placed(NamedTuple):
    node: GgmlNode
    start: int  # in the file
    size: int  # in bytes


class Container(NamedTuple):
    path: Path
    keys: int  # the address of its `gguf_context`
    nodes: c_void_p

    def tensors(self) -> Iterator[Placed]:
        named = function("ggml_get_tensor", c_void_p, c_void_p, c_char_p)
        for at in range(self._get("n_tensors", c_int64)):
            start = self._get("data_offset", c_size_t) + self._get("tensor_offset", c_size_t, at)
            size = self._get("tensor_size", c_size_t, at)
            if start + size > self.path.stat().st_size:
                raise Damaged(CUT)
            node = GgmlNode.at(named(self.nodes, self._get("tensor_name", c_char_p, at)))
            yield Placed(node, start, size)

    def integers(self, key: str) -> list[int]:
        """Empty unless the key holds an array of 32-bit integers."""
        at = function("gguf_find_key", c_int64, c_void_p, c_char_p)(self.keys, key.encode())
        if at < 0 or self._get("kv_type", c_int, at) != _ARRAY:
            return []
        if self._get("arr_type", c_int, at) not in (_INT32, _UINT32):
            return []
        values = self._get("arr_data", POINTER(ctypes.c_int32), at)
        return list(values[: self._get("arr_n", c_size_t, at)])

    def _get(self, what: str, result: Any, *index: int) -> Any:
        index_types = [c_int64 for _ in index]
        return function(f"gguf_get_{what}", result, c_void_p, *index_types)(self.keys, *index)


@contextmanager
def opened(path: Path) -> Iterator[Container]:
    nodes = c_void_p()
    start = function("gguf_init_from_file", c_void_p, c_char_p, _InitParameters)
    keys = start(os.fsencode(path), _InitParameters(True, ctypes.pointer(nodes)))
    if not keys:
        raise Damaged(_refusal(complaint()))
    try:
        yield Container(path, keys, nodes)
    finally:
        function("ggml_free", None, c_void_p)(nodes)
        function("gguf_free", None, c_void_p)(keys)


def _refusal(reason: str) -> str:
    if re.search(r"ggml type|version", reason):
        return f"{RELEASE} lacks its quantisation or its version ({reason}); upgrade that"
    return CUT
