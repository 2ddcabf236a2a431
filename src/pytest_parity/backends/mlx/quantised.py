"""A quantised layer's packed `weight`, `scales` and `biases`, as the one matrix that they mean."""

from __future__ import annotations

from contextlib import ExitStack, contextmanager
from typing import Any, Iterator

import mlx.core as mx
import numpy as np

from ...core.tensors import Array
from ...errors import UsageError
from ..introspection import patched
from .tensors import FLOATS, export

GRID = ("scales", "biases")
_DEQUANTIZE = mx.dequantize


def is_packed(module: Any) -> bool:
    return "weight" in module and "scales" in module and hasattr(module, "bits")


def shape_of(module: Any) -> tuple[int, ...]:
    *rows, groups = module["scales"].shape
    return (*rows, groups * module.group_size)


def unpacked(module: Any) -> Any:
    return _dequantize(*map(module.get, ("weight", *GRID)), **_how(module))


def rounded(module: Any, rows: Any) -> Any:
    """Its scales have the dtype that its weight had."""
    dtype = module["scales"].dtype if module.get("biases") is not None else rows.dtype
    return _dequantize(*mx.quantize(rows.astype(dtype), **_how(module)), **_how(module))


def _how(module: Any) -> dict[str, Any]:
    return {key: getattr(module, key) for key in ("group_size", "bits", "mode")}


def _dequantize(weight: Any, scales: Any, biases: Any = None, *args: Any, **how: Any) -> Any:
    single = FLOATS["float32"]
    grid = (scales, None) if biases is None else (scales.astype(single), biases.astype(single))
    return _DEQUANTIZE(weight, *grid, *args, **how).astype(single)


@contextmanager
def in_float64() -> Iterator[None]:
    """The kernels have no float64, so the weights are unpacked for an ordinary product."""
    double = FLOATS["float64"]

    def dequantize(*args: Any, **how: Any) -> Any:
        return _dequantize(*args, **how).astype(double)

    def matrix(*args: Any, transpose: bool = True, **how: Any) -> Any:
        weight = dequantize(*args, **how)
        return weight.swapaxes(-1, -2) if transpose else weight

    def product(x: Any, /, *args: Any, **how: Any) -> Any:
        return x @ matrix(*args, **how)

    def gathered(x: Any, /, *args: Any, **how: Any) -> Any:
        indices = {key: how.pop(key) for key in list(how) if key.endswith("_indices")}
        return mx.gather_mm(x, matrix(*args, **how), **indices)

    with ExitStack() as stack:
        stack.enter_context(patched(mx, "dequantize", dequantize))
        stack.enter_context(patched(mx, "quantized_matmul", product))
        stack.enter_context(patched(mx, "gather_qmm", gathered))
        yield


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
