"""A GGUF checkpoint, read with the `gguf` package. Its tensors are the floats that they mean."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from .checkpoint import Checkpoint, Entry, by_name, reading
from .dtypes import Array
from .gguf_header import CUT, Header, Stored, as_typed, shards_of
from .limits import Damaged

_PLAIN = {
    "BF16": "bfloat16",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
}


def read_gguf(path: Path) -> Checkpoint:
    readers = [_open(shard) for shard in shards_of(path)]
    tensors = {tensor.name: tensor for reader in readers for tensor in reader.tensors}
    fields = (item for item in readers[0].fields.items() if not item[0].startswith("tokenizer."))
    header = Header(
        path,
        {key: as_typed(field.contents()) for key, field in fields},
        {
            name: Stored((*map(int, each.shape[::-1]),), each.tensor_type.name, each.tensor_type)
            for name, each in tensors.items()
        },
    )
    checkpoint = Checkpoint(str(path), "gguf", {}, naming=_naming(header))
    checkpoint.settings["config.json"] = header.settings
    for name, (shape, kind, _) in header.tensors.items():
        load = partial(_load, header, tensors[name])
        entry = Entry(name, shape, _PLAIN.get(kind, "float32"), load)
        checkpoint.add([by_name(entry) if name.startswith("rope_") else entry])  # others compute it
    return checkpoint


def _open(path: Path) -> Any:
    try:
        import gguf
    except ImportError:
        raise Damaged(
            f"it is GGUF, and gguf is not installed in {sys.executable}; run `pip install gguf`"
        ) from None
    try:
        return gguf.GGUFReader(path)
    except (ValueError, IndexError, KeyError) as error:
        if kind := re.search(r"(\d+)\)? is not a valid GGMLQuantizationType", str(error)):
            why = f"it has a quantisation, number {kind[1]}, that the gguf package lacks"
        elif version := re.search(r"version (\d+)", str(error)):
            why = f"it is of GGUF's version {version[1]}, which the gguf package lacks"
        else:
            raise Damaged(CUT) from None
        raise Damaged(f"{why}; upgrade that, or convert the model again") from None


def _load(header: Header, tensor: Any) -> Array:
    from gguf.quants import dequantize

    (shape, kind, _), order = header.tensors[tensor.name], header.row_order(tensor.name)
    values = tensor.data.view(np.uint16) if kind == "BF16" else tensor.data
    with reading(header.path):
        try:
            values = values if kind in _PLAIN else dequantize(values, tensor.tensor_type)
        except NotImplementedError:
            raise Damaged(f"the gguf package cannot dequantise {kind}; upgrade it") from None
    values = np.asarray(values).reshape(shape)
    return np.asarray(values if order is None else values[order])


def _naming(header: Header) -> Callable[[str], str | None] | None:
    import gguf

    known = {name: architecture for architecture, name in gguf.MODEL_ARCH_NAMES.items()}
    if header.architecture not in known:
        return None
    names = gguf.get_tensor_name_map(known[header.architecture], header.setting("block_count", 0))
    return partial(names.get_name, try_suffixes=(".weight", ".bias"))
