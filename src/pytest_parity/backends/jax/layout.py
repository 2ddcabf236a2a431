"""How Flax lays out its weights: kernels as (*space, in, out), and attention with a head axis."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ...core.modules import Layer
from ...core.terms import Term, flip, moveaxis
from ..layout import TRANSPOSED, Unit, channels_first, convolution, flattened_channels, norm, slots


def units(layer: Layer, before: Sequence[Layer]) -> list[Unit]:
    if layer.kind == "embedding":
        return [Unit(layer, "embedding", slots(layer, kernel="embedding"))]
    shapes = {weight.role: weight.shape for weight in layer.weights}
    if "kernel" not in shapes:
        return norm(layer)
    if layer.kind == "dense":
        return _dense(layer, shapes["kernel"], before)
    if layer.kind in ("conv", "conv-transpose"):
        return [_convolution(layer, spatial_axes=len(shapes["kernel"]) - 2)]
    return []


def _convolution(layer: Layer, spatial_axes: int) -> Unit:
    def for_each_axis(name: str) -> Any:
        value = layer.settings.get(name)
        return (value,) * spatial_axes if isinstance(value, int) else value

    traits = {"stride": for_each_axis("strides"), "dilation": for_each_axis("kernel_dilation")}
    if layer.kind == "conv" or layer.settings.get("transpose_kernel"):
        by_role = slots(layer, kernel=("kernel", channels_first, TRANSPOSED), bias="bias")
    else:
        by_role = slots(layer, kernel=("kernel", _mirrored, f"{TRANSPOSED}, mirrored"), bias="bias")
    if layer.kind == "conv":
        return convolution(layer, by_role, traits=traits)
    return Unit(layer, layer.kind, by_role, traits=traits)


def _mirrored(kernel: Term) -> Term:
    """By default Flax's transposed convolution is a plain one, over an input that is spread out."""
    return moveaxis(flip(kernel, tuple(range(kernel.ndim - 2))), (-2, -1), (0, 1))


def _dense(layer: Layer, shape: tuple[int, ...], before: Sequence[Layer]) -> list[Unit]:
    axis = layer.settings.get("axis")
    if axis is None and len(shape) != 2:  # such as the stacked layers of a scan
        return []
    input_axes = len(axis) if isinstance(axis, tuple) else 1
    width = math.prod(shape[:input_axes])

    def matrix(kernel: Term) -> Term:
        return kernel.reshape(width, -1).T

    by_role = slots(layer, kernel=("kernel", matrix, TRANSPOSED), bias=("bias", Term.ravel, ""))
    return [Unit(layer, "dense", by_role, flattens=_flattened(layer, width, before))]


def _flattened(layer: Layer, width: int, before: Sequence[Layer]) -> int:
    """A reshape is no layer, so its sign is an input that is a multiple of a map's channels."""
    earlier = [other for other in before if other.kind in ("dense", "conv", "conv-transpose")]
    feeders = [other for other in earlier if other.path in (layer.fed_by or ())] or earlier
    if not feeders or feeders[0].kind == "dense":
        return 0
    kernel = max(feeders[0].weights, key=lambda weight: len(weight.shape))
    return flattened_channels(kernel.shape[-1], width)
