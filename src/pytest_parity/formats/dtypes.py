"""Dtypes that numpy lacks, held as their bits and decoded on demand."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import Any

import numpy as np

from ..core.tensors import Array, Tensor

CODED = {
    **dict.fromkeys(("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"), 8),
    "float8_e8m0fnu": 8,
    **dict.fromkeys(("float6_e2m3fn", "float6_e3m2fn"), 6),
    **dict.fromkeys(("float4_e2m1fn", "int4", "uint4"), 4),
    **dict.fromkeys(("int2", "uint2"), 2),
}
"""The bits of one element in a file. In memory each has a byte, which a table decodes."""


def stored_as(dtype: str) -> np.dtype[Any]:
    if dtype in CODED:
        return np.dtype("uint8")
    return np.dtype("uint16" if dtype == "bfloat16" else dtype)


def byte_count(count: int, dtype: str) -> int:
    """What so many elements take in a file."""
    if dtype in CODED:
        return (count * CODED[dtype] + 7) // 8
    return count * stored_as(dtype).itemsize


def upcast_dtype(dtype: str) -> str:
    """The nearest dtype that `encode` can write."""
    return _table(dtype).dtype.name if dtype in CODED else dtype


def encode(values: Array, dtype: str) -> Array:
    return Tensor.of(values, dtype).data


def decode(bits: Array, dtype: str) -> Array:
    """The values of `bits`, in a dtype that numpy can compute with."""
    if dtype == "bfloat16":
        return Tensor(bits, dtype).values()
    return np.asarray(_table(dtype)[bits]) if dtype in CODED else bits


def unpack(packed: Array, dtype: str) -> Array:
    """The elements in these bytes. Every format packs the first into the lowest bits."""
    width = CODED.get(dtype, 8)
    if width == 8:
        return packed.view(stored_as(dtype))
    if 8 % width == 0:
        shifts = np.arange(0, 8, width, dtype=np.uint8)
        return np.asarray(packed[:, None] >> shifts & np.uint8(2**width - 1)).reshape(-1)
    bits = np.unpackbits(packed, count=packed.size * 8 // width * width, bitorder="little")
    return np.packbits(bits.reshape(-1, width), axis=1, bitorder="little").reshape(-1)


@lru_cache(maxsize=None)  # noqa: UP033  (a worker may run on Python 3.8)
def _table(dtype: str) -> Array:
    half = 2 ** (CODED[dtype] - 1)
    codes = np.arange(2 * half)
    if dtype.startswith("uint"):
        return codes.astype(np.uint8)
    if dtype.startswith("int"):
        return np.where(codes < half, codes, codes - 2 * half).astype(np.int8)
    if dtype == "float8_e8m0fnu":  # an exponent alone
        return np.where(codes == 255, np.nan, 2.0 ** (codes - 127)).astype(np.float32)
    if dtype == "float8_e5m2":  # the upper byte of a float16
        return (codes << 8).astype(np.uint16).view(np.float16).astype(np.float32)
    return _float_table(dtype)


def _float_table(dtype: str) -> Array:
    """Of a dtype with a sign, an exponent and a fraction, and no infinity."""
    bits, exponent_bits, fraction_bits = map(int, re.findall(r"\d", dtype))
    half = 2 ** (bits - 1)
    codes = np.arange(2 * half)
    has_unsigned_zero = dtype.endswith("uz")
    bias = 2 ** (exponent_bits - 1)
    if not has_unsigned_zero:
        bias -= 1
    exponent, fraction = np.divmod(codes % half, 2**fraction_bits)
    leading_digit = np.where(exponent > 0, 1, 0)  # a subnormal number has none
    size = (leading_digit + fraction / 2**fraction_bits) * 2.0 ** (np.maximum(exponent, 1) - bias)
    if has_unsigned_zero:  # NaN takes the place of -0
        size[half] = np.nan
    elif dtype == "float8_e4m3fn":
        size[codes % half == half - 1] = np.nan
    return np.asarray(np.where(codes < half, size, -size), np.float32)
