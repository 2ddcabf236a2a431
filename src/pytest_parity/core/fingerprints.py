"""A number for a weight that survives transposing it, and adds up when weights are fused."""

from __future__ import annotations

import numpy as np

from .spans import BLOCK
from .tensors import HALF, Array, Tensor

MODULUS = 1 << 32


def fingerprint(tensor: Tensor, dtype: str) -> int:
    """The sum of the values' bit patterns, after rounding to `dtype`."""
    flat = tensor.data.reshape(-1)
    total = 0
    for start in range(0, flat.size, BLOCK):
        block = Tensor(flat[start : start + BLOCK], tensor.dtype)
        bits = _half_bits(block.astype(dtype)) if dtype in HALF else _float32_bits(block)
        total += int(bits.sum(dtype=np.uint32))
    return total % MODULUS


def _float32_bits(block: Tensor) -> Array:
    bits: Array = np.ascontiguousarray(block.astype("float32").data).view(np.uint32)
    return bits


def _half_bits(block: Tensor) -> Array:
    """The upper 19 bits of float32, which hold all of a value of either half precision."""
    if block.dtype == "bfloat16":
        bits = np.left_shift(block.data, 3, dtype=np.uint32)
    else:
        bits = _float32_bits(block) >> 13
    # Sums of so few bits would collide unless they were scattered first.
    bits *= np.uint32(2654435761)
    return np.asarray(bits ^ (bits >> 15))
