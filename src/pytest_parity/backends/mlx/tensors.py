"""Conversion between MLX's arrays and neutral ones."""

from __future__ import annotations

from typing import Any

import mlx.core as mx
import numpy as np

from ...core.tensors import Tensor

# A run in float64 rebinds these names in `mx`.
FLOATS = {name: getattr(mx, name) for name in ("float16", "bfloat16", "float32", "float64")}


def is_tensor(value: Any) -> bool:
    return isinstance(value, mx.array)


def dtype_name(array: Any) -> str:
    return str(array.dtype).rpartition(".")[2]


def export(value: Any) -> Tensor:
    """A copy, since `x += y` rebinds an array and frees its memory."""
    if value.dtype == FLOATS["bfloat16"]:
        return Tensor.of(np.array(value.astype(FLOATS["float32"])), "bfloat16")
    return Tensor.of(np.array(value))


def adopt(tensor: Tensor, model: Any = None) -> Any:
    """float64 is narrowed, as `mx.array` itself does."""
    values = tensor.values()
    if values.dtype.kind not in "biufc":
        return values.copy()
    return exactly(tensor.astype("float32") if tensor.dtype == "float64" else tensor)


def exactly(tensor: Tensor, dtype: Any = None) -> Any:
    values = np.array(tensor.values(), order="C")
    made = mx.array(values, dtype=FLOATS.get(values.dtype.name))
    return made.astype(dtype or FLOATS.get(tensor.dtype, made.dtype))


def copy(value: Any) -> Any:
    return mx.array(value)
