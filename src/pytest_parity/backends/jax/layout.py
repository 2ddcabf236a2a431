"""How Flax lays out its weights: kernels as (*space, in, out), and attention with a head axis."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ...core.modules import Layer
from ...core.tensors import Array
from ..layout import Unit, channels_first, convolution, norm, slots

_MOVED = "transposed"


def units(layer: Layer, before: Sequence[Layer]) -> list[Unit]:
    if layer.kind == "embedding":
        return [Unit(layer, "embedding", slots(layer, kernel="embedding"))]
    shapes = {weight.role: weight.shape for weight in layer.weights}
    if "kernel" not in shapes:
        return norm(layer)
    if layer.kind == "dense":
        return _dense(layer, shapes["kernel"], before)
    rank = len(shapes["kernel"]) - 2
    traits = {
        trait: (value,) * rank if isinstance(value := layer.settings.get(name), int) else value
        for trait, name in (("stride", "strides"), ("dilation", "kernel_dilation"))
    }
    if layer.kind == "conv":
        found = slots(layer, kernel=("kernel", channels_first, _MOVED), bias="bias")
        return [convolution(layer, found, traits=traits)]
    if layer.kind != "conv-transpose":
        return []
    kernel = ("kernel", _mirrored, f"{_MOVED}, mirrored")
    if layer.settings.get("transpose_kernel"):
        kernel = ("kernel", channels_first, _MOVED)
    return [Unit(layer, layer.kind, slots(layer, kernel=kernel, bias="bias"), traits=traits)]


def _mirrored(kernel: Array) -> Array:
    """By default Flax's transposed convolution is a plain one, over an input that is spread out."""
    return np.moveaxis(np.flip(kernel, tuple(range(kernel.ndim - 2))), (-2, -1), (0, 1))


def _dense(layer: Layer, shape: tuple[int, ...], before: Sequence[Layer]) -> list[Unit]:
    axis = layer.settings.get("axis")
    if axis is None and len(shape) != 2:  # such as the stacked layers of a scan
        return []
    width = math.prod(shape[: len(axis) if isinstance(axis, tuple) else 1])

    def matrix(kernel: Array) -> Array:
        return kernel.reshape(width, -1).T

    found = slots(layer, kernel=("kernel", matrix, _MOVED), bias=("bias", np.ravel, ""))
    return [Unit(layer, "dense", found, flattens=_flattened(layer, width, before))]


def _flattened(layer: Layer, width: int, before: Sequence[Layer]) -> int:
    """A reshape is no layer, so its sign is an input that is a multiple of a map's channels."""
    earlier = [each for each in before if each.kind in ("dense", "conv", "conv-transpose")]
    feeder = next((each for each in earlier if each.path in (layer.fed_by or ())), None)
    feeder = feeder or next(iter(earlier), None)
    if feeder is None or feeder.kind == "dense":
        return 0
    channels = max(feeder.weights, key=lambda weight: len(weight.shape)).shape[-1]
    return channels if 1 < channels < width and width % channels == 0 else 0
