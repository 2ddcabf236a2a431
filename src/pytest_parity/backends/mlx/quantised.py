"""A quantised layer's packed `weight`, `scales` and `biases`, as the one matrix that they mean."""

from __future__ import annotations

from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, ContextManager, Iterator

import mlx.core as mx
import numpy as np
from mlx import nn

from ...core.tensors import Array
from ..introspection import patched
from .tensors import FLOATS, export

GRID = ("scales", "biases", "global_scale")
# An expert's global scale is its largest value, for which nvfp4's largest code and scale stand.
_NVFP4_LARGEST = 6 * 448
_FP4_LEVELS = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_FP4_SIGN = 8
# The columns by which a row's expert is told.
_TELLING_COLUMNS = 64
_DEQUANTIZE = mx.dequantize


def is_packed(module: Any) -> bool:
    return "weight" in module and "scales" in module and hasattr(module, "bits")


def shape_of(module: Any) -> tuple[int, ...]:
    *rows, groups = module["scales"].shape
    return (*rows, groups * module.group_size)


def stored_as(module: Any) -> str:
    kind = f"{module.mode} {module.bits}-bit"
    return f"{kind} with rounded inputs" if isinstance(module, nn.QQLinear) else kind


def unpacked(module: Any) -> Any:
    weight, scales, biases, global_scale = map(module.get, ("weight", *GRID))
    return _dequantize(weight, scales, biases, global_scale=global_scale, **_how(module))


def rounded(module: Any, rows: Any) -> Any:
    """Its scales have the dtype that its weight had."""
    dtype = module["scales"].dtype if module.get("biases") is not None else rows.dtype
    factors = 1 if module.get("global_scale") is None else _factors_of(module, rows)
    codes = mx.quantize((rows / factors).astype(dtype), **_how(module))
    return _dequantize(*codes, **_how(module)) * factors


def _factors_of(module: Any, rows: Any) -> Any:
    """For each row, that of the expert which has the nearest."""
    held, rows = unpacked(module)[..., :_TELLING_COLUMNS], rows[:, :_TELLING_COLUMNS]
    distances = (held * held).sum(-1, keepdims=True) - 2 * held @ rows.T
    experts = distances.min(axis=1).argmin(axis=0)
    return _factors(module["global_scale"])[experts, 0]


def _factors(global_scale: Any) -> Any:
    """By which each expert's matrix is multiplied."""
    return (global_scale.astype(FLOATS["float32"]) / _NVFP4_LARGEST)[..., None, None]


def _how(module: Any) -> dict[str, Any]:
    return {key: getattr(module, key) for key in ("group_size", "bits", "mode")}


def _dequantize(weight: Any, scales: Any, biases: Any = None, *args: Any, **how: Any) -> Any:
    global_scale = how.pop("global_scale", None)  # mx.dequantize takes only one for all experts
    single = FLOATS["float32"]
    grid = (scales, None) if biases is None else (scales.astype(single), biases.astype(single))
    values = _DEQUANTIZE(weight, *grid, *args, **how).astype(single)
    return values if global_scale is None else values * _factors(global_scale)


def with_exact_inputs() -> ContextManager[None]:
    """A layer that would round its input multiplies it as it is, which shows the logic alone."""

    def product(x: Any, weight: Any, scales: Any = None, **how: Any) -> Any:
        if scales is None:  # in training, it holds floats
            return x @ weight.T
        return mx.quantized_matmul(x, weight, scales, **how)

    return patched(mx, "qqmm", product)


def with_global_scales() -> ContextManager[None]:
    """Only MLX's kernel for a GPU takes them, so on a CPU they are applied to its product."""
    return patched(mx, "gather_qmm", partial(_scaled_afterwards, mx.gather_qmm))


def _scaled_afterwards(gather: Any, *args: Any, global_scale: Any = None, **how: Any) -> Any:
    if global_scale is None:
        return gather(*args, **how)
    if mx.default_device().type != mx.cpu:
        return gather(*args, global_scale=global_scale, **how)
    products, experts = gather(*args, **how), how.get("rhs_indices")
    factors = _factors(global_scale if experts is None else global_scale[experts])
    return (products * factors).astype(products.dtype)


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
    groups = values.reshape(*module["scales"].shape, -1)
    find_codes = _affine_codes if module.get("biases") is not None else _float_codes
    codes = find_codes(module, groups).astype(np.uint8)[..., None]
    bits = np.unpackbits(codes, -1, module.bits, "little").reshape(*values.shape[:-1], -1)
    return mx.array(np.packbits(bits, -1, "little").view(np.uint32))


def _affine_codes(module: Any, groups: Array) -> Array:
    scales, biases = (export(module[role]).values().astype(float)[..., None] for role in GRID[:2])
    steps = np.rint((groups - biases) / np.where(scales == 0, 1, scales))
    return np.asarray(np.clip(steps, 0, 2**module.bits - 1))


def _float_codes(module: Any, groups: Array) -> Array:
    """Of the modes whose codes are small floats, and whose scales are too."""
    if module.mode == "nvfp4":
        scales = mx.from_fp8(module["scales"], FLOATS["float32"])
        if module.get("global_scale") is not None:
            scales = scales * _factors(module["global_scale"])
        steps = np.array(scales, float)
    else:
        steps = 2.0 ** (np.array(module["scales"], float) - 127)  # an exponent, with its bias
    units = groups / np.where(steps == 0, 1, steps)[..., None]
    if module.bits == 8:
        return np.array(mx.to_fp8(mx.array(units.astype(np.float32))))
    midpoints = (_FP4_LEVELS[1:] + _FP4_LEVELS[:-1]) / 2
    sizes = np.searchsorted(midpoints, np.abs(units))
    return np.where(np.signbit(units), sizes + _FP4_SIGN, sizes)
