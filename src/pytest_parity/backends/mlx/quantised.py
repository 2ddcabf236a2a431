"""A quantised layer's packed `weight`, `scales` and `biases`, as the one matrix that they mean."""

from __future__ import annotations

from typing import Any

import mlx.core as mx
import numpy as np

from ...core.tensors import Array
from ...errors import UsageError
from .tensors import FLOATS, export

GRID = ("scales", "biases")


def is_packed(module: Any) -> bool:
    return "weight" in module and "scales" in module and hasattr(module, "bits")


def shape_of(module: Any) -> tuple[int, ...]:
    *rows, groups = module["scales"].shape
    return (*rows, groups * module.group_size)


def unpacked(module: Any) -> Any:
    grid = [module[role] for role in GRID if module.get(role) is not None]
    grid = [each.astype(FLOATS["float32"]) for each in grid] if len(grid) > 1 else grid
    how = {key: getattr(module, key) for key in ("group_size", "bits", "mode")}
    made = mx.dequantize(module["weight"], *grid, **how)
    return made.astype(FLOATS["float32"])


def packed(module: Any, values: Array) -> Any:
    """On the layer's own grid, so that writing back what was read changes nothing."""
    if module.get("biases") is None:
        raise UsageError(f"weights in {module.mode} cannot be written; use the float model")
    scales, biases = (export(module[role]).values().astype(float)[..., None] for role in GRID)
    groups = values.reshape(*scales.shape[:-1], -1)
    steps = np.rint((groups - biases) / np.where(scales == 0, 1, scales))
    codes = np.clip(steps, 0, 2**module.bits - 1).astype(np.uint8)[..., None]
    bits = np.unpackbits(codes, -1, module.bits, "little").reshape(*values.shape[:-1], -1)
    return mx.array(np.packbits(bits, -1, "little").view(np.uint32))
