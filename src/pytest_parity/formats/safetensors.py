"""The safetensors format: a length, a JSON header, then the tensors' bytes."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

from .checkpoint import Checkpoint, Entry, Unread, digest_of, on_disk
from .dtypes import byte_count, stored_as
from .json_values import read_json
from .limits import AGAIN, Damaged, check_header, checked_shape

DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F6_E2M3": "float6_e2m3fn",
    "F6_E3M2": "float6_e3m2fn",
    "F4": "float4_e2m1fn",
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
        header = read_json(file.read(length))
    header.pop("__metadata__", None)
    checkpoint = Checkpoint(str(path), "safetensors", {})
    end = base = 8 + length
    claimed = 0
    for name, about in header.items():
        start, stop = (base + offset for offset in _offsets(name, about))
        checkpoint.add([_tensor(path, name, about, start, stop)])
        if stop > file_size:
            raise Damaged(
                f"it is cut short at {file_size:,} bytes, before the end of {name!r}; "
                "copy or download it again"
            )
        end = max(end, stop)
        claimed += stop - start
    if end < file_size:
        raise Damaged(f"{file_size - end:,} bytes follow its last tensor; save it again")
    if claimed != end - base:  # a name that is given twice also leaves a gap
        raise Damaged(f"its tensors overlap, or leave a gap between them; {AGAIN}")
    return checkpoint


def _offsets(name: str, about: Any) -> tuple[int, int]:
    if isinstance(about, dict) and isinstance(about.get("dtype"), str):
        offsets: Any = about.get("data_offsets")
        is_pair = isinstance(offsets, list) and list(map(type, offsets)) == [int, int]
        if is_pair and 0 <= offsets[0] <= offsets[1]:
            return offsets[0], offsets[1]
    raise Damaged(f"{name!r} has no valid place in the file, or no dtype; {AGAIN}")


def _tensor(path: Path, name: str, about: dict[str, Any], start: int, stop: int) -> Entry | Unread:
    if (dtype := DTYPES.get(about["dtype"])) is None:
        return Unread(
            name,
            f"its dtype, {about['dtype']}, is not supported",
            lambda: f"{about['dtype']} {about.get('shape')} {digest_of(path, start, stop)}",
            is_tensor=True,
        )
    shape = checked_shape(name, about.get("shape"), stored_as(dtype).itemsize)
    if stop - start != byte_count(math.prod(shape), dtype):
        raise Damaged(f"{name!r} has {stop - start} bytes, which is not {dtype} {shape}")
    return on_disk(path, start, name, shape, dtype)
