"""Dtypes that numpy lacks, held as their bits and decoded on demand."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

from ...numerics.tensors import Array, Tensor

__all__ = ["Array", "decode", "encode", "stored_as"]

_BITS = {"bfloat16": "uint16", "float8_e4m3fn": "uint8", "float8_e5m2": "uint8"}


def stored_as(dtype: str) -> np.dtype[Any]:
    return np.dtype(_BITS.get(dtype, dtype))


def encode(values: Array, dtype: str) -> Array:
    return Tensor.of(values, dtype).data


def decode(bits: Array, dtype: str) -> Array:
    """The values of `bits`, in a dtype that numpy can compute with."""
    if dtype not in _BITS:
        return bits
    if dtype == "bfloat16":
        return Tensor(bits, dtype).values()
    return np.asarray(_float8_table(dtype)[bits])


@cache
def _float8_table(dtype: str) -> Array:
    codes = np.arange(256, dtype=np.uint16)
    if dtype == "float8_e5m2":  # the upper byte of a float16
        return (codes << 8).view(np.float16).astype(np.float32)
    exponent, fraction = (codes >> 3 & 15).astype(np.int32), (codes & 7) / 8
    size = np.where(exponent == 0, fraction * 2.0**-6, (1 + fraction) * 2.0 ** (exponent - 7))
    size[codes & 127 == 127] = np.nan
    return np.where(codes & 128, -size, size).astype(np.float32)
