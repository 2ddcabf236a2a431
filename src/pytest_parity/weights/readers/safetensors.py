"""The safetensors format: a length, a JSON header, then the tensors' bytes."""

from __future__ import annotations

import json
import math
from pathlib import Path

from .checkpoint import Checkpoint, on_disk
from .dtypes import stored_as
from .limits import Damaged, check_header, checked_shape

_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "C64": "complex64",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


def read_safetensors(path: Path) -> Checkpoint:
    file_size = path.stat().st_size
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        check_header(length)
        if 8 + length > file_size:
            raise Damaged("it is cut short inside its header; copy or download it again")
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    entries = {}
    for name, about in header.items():
        if (dtype := _DTYPES.get(about["dtype"])) is None:
            raise Damaged(f"{name!r} has dtype {about['dtype']}, which is not supported")
        itemsize = stored_as(dtype).itemsize
        shape = checked_shape(name, about["shape"], itemsize)
        start, stop = map(int, about["data_offsets"])
        if start < 0 or stop - start != math.prod(shape) * itemsize:
            raise Damaged(f"{name!r} has {stop - start} bytes, which is not {dtype} {shape}")
        if 8 + length + stop > file_size:
            raise Damaged(
                f"it is cut short at {file_size:,} bytes, before the end of {name!r}; "
                "copy or download it again"
            )
        entries[name] = on_disk(path, 8 + length + start, name, shape, dtype)
    return Checkpoint(str(path), "safetensors", entries)
