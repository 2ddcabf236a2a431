"""A GGUF checkpoint. Its tensors are the floats that they mean, as the `gguf` package has it."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..core.tensors import Array
from .checkpoint import Checkpoint, Entry, by_name, on_disk, reading
from .dtypes import stored_as
from .gguf_header import Header, StoredTensor, as_typed, parse_shards
from .gguf_parser import CUT, ByteOrder, Declared, Parsed
from .limits import AGAIN, Damaged

_PLAIN = {
    "BF16": "bfloat16",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
}


class _Located(NamedTuple):
    stored: StoredTensor
    raw: Entry  # its bytes
    byte_order: ByteOrder


def read_gguf(path: Path) -> Checkpoint:
    shards = parse_shards(path)
    tensors = {tensor.raw.name: tensor for shard in shards for tensor in _located(shard)}
    header = Header(
        path,
        {key: as_typed(value) for key, value in shards[0].metadata.items()},
        {name: tensor.stored for name, tensor in tensors.items()},
    )
    checkpoint = Checkpoint(str(path), "gguf", {}, naming=_naming(header))
    checkpoint.data_files = {shard.path for shard in shards}
    checkpoint.settings["config.json"] = header.settings
    for name, (shape, kind, _) in header.tensors.items():
        load = partial(_load, header, tensors[name])
        entry = Entry(name, shape, _PLAIN.get(kind, "float32"), load)
        checkpoint.add([by_name(entry) if name.startswith("rope_") else entry])  # others compute it
    return checkpoint


def _library() -> Any:
    try:
        import gguf
    except ImportError:
        raise Damaged(
            f"it is GGUF, and gguf is not installed in {sys.executable}; run `pip install gguf`"
        ) from None
    return gguf


def _located(shard: Parsed) -> Iterator[_Located]:
    file_size = shard.path.stat().st_size
    previous_end = 0
    for tensor in sorted(shard.tensors, key=lambda tensor: tensor.offset):
        kind, size = _kind_and_size(tensor)
        start = shard.data_start + tensor.offset
        if start + size > file_size:
            raise Damaged(CUT)
        if size and start < previous_end:
            raise Damaged(f"{tensor.name!r} lies on top of another tensor; {AGAIN}")
        if shard.byte_order == ">" and kind not in _PLAIN:
            raise Damaged("it is quantised and big-endian; convert it with gguf-convert-endian")
        previous_end = max(previous_end, start + size)
        raw = on_disk(shard.path, start, tensor.name, (size,), "uint8")
        yield _Located(StoredTensor(tensor.shape, kind, tensor.number), raw, shard.byte_order)


def _kind_and_size(tensor: Declared) -> tuple[str, int]:
    gguf = _library()
    if tensor.number not in gguf.GGML_QUANT_SIZES:
        raise Damaged(
            f"it has a quantisation, number {tensor.number}, that the gguf package lacks; "
            "upgrade that, or convert the model again"
        )
    kind = gguf.GGMLQuantizationType(tensor.number).name
    block_elements, block_bytes = gguf.GGML_QUANT_SIZES[tensor.number]
    row_length = tensor.shape[-1] if tensor.shape else 1
    if row_length % block_elements:
        raise Damaged(f"the rows of {tensor.name!r} are not whole blocks of {kind}; {AGAIN}")
    return kind, math.prod(tensor.shape) // block_elements * block_bytes


def _load(header: Header, tensor: _Located) -> Array:
    with reading(header.path):
        values = _values(tensor).reshape(tensor.stored.shape)
        order = header.row_order(tensor.raw.name)
        return values if order is None else np.asarray(values[order])


def _values(tensor: _Located) -> Array:
    shape, kind, number = tensor.stored
    raw = tensor.raw.load()
    if kind in _PLAIN:
        native = stored_as(_PLAIN[kind])
        return raw.view(native.newbyteorder(tensor.byte_order)).astype(native, copy=False)
    if not raw.size:
        return np.zeros(shape, np.float32)
    gguf = _library()
    rows = raw.reshape(*shape[:-1], -1)
    try:
        return np.asarray(gguf.quants.dequantize(rows, gguf.GGMLQuantizationType(number)))
    except NotImplementedError:
        raise Damaged(f"the gguf package cannot dequantise {kind}; upgrade it") from None


def _naming(header: Header) -> Callable[[str], str | None] | None:
    gguf = _library()
    known = {name: architecture for architecture, name in gguf.MODEL_ARCH_NAMES.items()}
    if header.architecture not in known:
        return None
    names = gguf.get_tensor_name_map(known[header.architecture], header.setting("block_count", 0))
    return partial(names.get_name, try_suffixes=(".weight", ".bias"))
