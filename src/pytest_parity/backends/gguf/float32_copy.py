"""A file's copy in float32. With other weights, llama.cpp would round the activations as well.

llama.cpp's quantiser cannot make it: that passes over some tensors by their names, such as a table
of positions, and leaves those in 16 bits.
"""

from __future__ import annotations

import ctypes
import tempfile
from contextlib import ExitStack
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any, BinaryIO, Mapping

import numpy as np

from ...errors import UsageError
from ...formats.gguf_header import Header, shard_paths
from . import ggml
from .container import Container, Placed, opened
from .ggml import F32, function
from .runtime import Loaded

ALIGNMENT = 32  # of each tensor, where a file states none
VALUES_AT_ONCE = 1 << 22
# The copy is one file, with the usual alignment.
_DROPPED_KEYS = (b"split.no", b"split.count", b"split.tensors.count", b"general.alignment")


def loaded_in_float32(file: Header, overrides: Mapping[str, Any]) -> Loaded:
    if not any(ggml.is_narrow(tensor.number) for tensor in file.tensors.values()):
        return Loaded(file.path, overrides, exact=True)
    with tempfile.TemporaryDirectory() as folder:  # the copy stays mapped once it is deleted
        copy = Path(folder, "float32.gguf")
        try:
            _write(file.path, copy)
        except OSError as error:
            raise UsageError(
                f"cannot write {file.path} in float32 ({error.strerror}); that needs 4 bytes for "
                f"each parameter in TMPDIR, which is {tempfile.gettempdir()}"
            ) from None
        return Loaded(copy, overrides, exact=True)


def _write(source: Path, copy: Path) -> None:
    with ExitStack() as stack:
        shards = [stack.enter_context(opened(path)) for path in shard_paths(source)]
        target = stack.enter_context(copy.open("wb"))
        target.write(_header(shards))
        for shard in shards:
            with shard.path.open("rb") as stored:
                for tensor in shard.tensors():
                    _copy_values(tensor, stored, target)
                    target.write(bytes(-target.tell() % ALIGNMENT))


def _header(shards: list[Container]) -> bytes:
    header = function("gguf_init_empty", c_void_p)()
    try:
        function("gguf_set_kv", None, c_void_p, c_void_p)(header, shards[0].keys)
        for key in _DROPPED_KEYS:
            function("gguf_remove_key", c_int64, c_void_p, c_char_p)(header, key)
        set_type = function("gguf_set_tensor_type", None, c_void_p, c_char_p, c_int)
        for shard in shards:
            for node, _, _ in shard.tensors():
                function("gguf_add_tensor", None, c_void_p, c_void_p)(header, node.address)
                if ggml.is_narrow(node.type):
                    set_type(header, node.raw_name, F32)
        size = function("gguf_get_meta_size", c_size_t, c_void_p)(header)
        content = ctypes.create_string_buffer(size)
        function("gguf_get_meta_data", None, c_void_p, c_void_p)(header, content)
        return content.raw
    finally:
        function("gguf_free", None, c_void_p)(header)


def _copy_values(tensor: Placed, stored: BinaryIO, target: BinaryIO) -> None:
    kind = tensor.node.type
    traits = ggml.traits_of(kind)
    step = VALUES_AT_ONCE // traits.block * traits.bytes
    stored.seek(tensor.start)
    for done in range(0, tensor.size, step):
        blocks = stored.read(min(step, tensor.size - done))
        if ggml.is_narrow(kind):
            values = np.empty(len(blocks) // traits.bytes * traits.block, np.float32)
            traits.to_float(blocks, values.ctypes.data, values.size)
            target.write(values.data)
        else:
            target.write(blocks)
