"""A number for a weight that survives transposing it, and adds up when weights are fused."""

from __future__ import annotations

import numpy as np

from .spans import BLOCK
from .tensors import HALF, Tensor

MODULUS = 1 << 32


def fingerprint(tensor: Tensor, dtype: str) -> int:
    """The sum of the values' bit patterns, after rounding to `dtype`."""
    flat = tensor.data.reshape(-1)
    total = 0
    for start in range(0, flat.size, BLOCK):
        block = Tensor(flat[start : start + BLOCK], tensor.dtype)
        block = block.astype(dtype if dtype in HALF else "float32")
        if block.dtype == "bfloat16":
            bits = np.left_shift(block.data, 3, dtype=np.uint32)
        else:
            bits = np.ascontiguousarray(block.data, np.float32).view(np.uint32)
            bits = bits >> 13 if dtype in HALF else bits
        if dtype in HALF:  # sums of so few bits would collide unless they were scattered first
            bits *= np.uint32(2654435761)
            bits ^= bits >> 15
        total += int(bits.sum(dtype=np.uint32))
    return total % MODULUS
