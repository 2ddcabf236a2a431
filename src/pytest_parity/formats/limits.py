"""What a checkpoint may declare. Each limit is far above what real files need."""

from __future__ import annotations

import math
from collections.abc import Sequence

# safetensors' own cap. A 70B model's header, or its pickle, is under 1 MB.
HEADER_BYTES = 100 * 2**20
# Training checkpoints nest about 5 deep, a whole pickled model about 30.
NESTING = 100
# numpy 1.x cannot hold more.
AXES = 32
# The largest published single tensors are about 30 GB.
TENSOR_BYTES = 2**38
# A small pickle can describe a vast tree by sharing its branches.
NODES = 2_000_000
# A model's folder has tens of files, and one from a large run some thousands.
FILES = 100_000
# Deflate cannot exceed 1032 to 1, so a larger claim is false.
EXPANSION = 1100


class Damaged(Exception):
    """What is wrong with a file. The caller adds which file it is."""


def checked_shape(name: str, shape: object, itemsize: int) -> tuple[int, ...]:
    if not isinstance(shape, Sequence) or any(type(n) is not int or n < 0 for n in shape):
        raise Damaged(f"{name!r} has no valid shape")
    if len(shape) > AXES:
        raise Damaged(f"{name!r} declares {len(shape)} axes; the limit is {AXES}")
    if math.prod(n or 1 for n in shape) * itemsize > TENSOR_BYTES:
        raise Damaged(
            f"{name!r} declares shape {tuple(shape)}, over the limit of "
            f"{TENSOR_BYTES >> 30} GiB for one tensor"
        )
    return tuple(shape)


def check_header(size: int) -> None:
    if size > HEADER_BYTES:
        raise Damaged(f"its header declares {size:,} bytes; the limit is {HEADER_BYTES >> 20} MiB")
