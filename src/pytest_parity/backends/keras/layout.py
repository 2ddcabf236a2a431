"""How Keras lays out its weights: kernels as (*space, in, out), and one bias for an LSTM."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import takewhile

import numpy as np

from ...core.modules import Layer
from ...core.tensors import Array
from ..layout import Unit, channels_first, convolution, gates, norm, slots, then

_MOVED = "transposed"


def units(layer: Layer, before: Sequence[Layer]) -> list[Unit]:
    """`before` are the layers listed before this one, the nearest first."""
    settings = layer.settings
    traits = {"stride": settings.get("strides"), "dilation": settings.get("dilation_rate")}
    roles = {weight.role for weight in layer.weights}
    if layer.kind in ("lstm", "gru", "rnn"):
        return _recurrent(layer, before)
    if layer.kind == "embedding":
        return [Unit(layer, "embedding", slots(layer, kernel="embeddings"))]
    if roles >= {"depthwise_kernel", "pointwise_kernel"}:
        first = slots(layer, kernel=("depthwise_kernel", _depthwise, _MOVED))
        second = slots(layer, kernel=("pointwise_kernel", channels_first, _MOVED), bias="bias")
        return [
            convolution(layer, first, part="depthwise", traits=traits),
            convolution(layer, second, part="pointwise", stage=1),
        ]
    if "kernel" not in roles:
        return norm(layer)
    if "equation" in settings:
        return _einsum(layer)
    view = _depthwise if layer.kind == "depthwise" else channels_first
    found = slots(layer, kernel=("kernel", view, _MOVED), bias="bias")
    if layer.kind in ("conv", "depthwise"):
        return [convolution(layer, found, traits=traits)]
    if layer.kind == "conv-transpose":
        return [Unit(layer, layer.kind, found, traits=traits)]
    if layer.kind == "dense":
        return [Unit(layer, "dense", found, flattens=_flattened(found["kernel"].shape[1], before))]
    return []


def _depthwise(kernel: Array) -> Array:
    """(*space, channels, multiplier) is a grouped convolution with one input to each group."""
    return channels_first(kernel.reshape(*kernel.shape[:-2], 1, -1))


def _flattened(width: int, before: Sequence[Layer]) -> int:
    between = list(takewhile(lambda layer: not layer.weights, before))
    types = {layer.type for layer in between}
    formats = {layer.settings.get("data_format") for layer in before[: len(between) + 1]}
    spatial = (layer for layer in before if layer.kind in ("conv", "depthwise", "conv-transpose"))
    if "Flatten" not in types or "Permute" in types or "channels_first" in formats:
        return 0
    feeder = next(spatial, None) and before[len(between)]
    if not feeder or feeder.kind == "dense":
        return 0
    channels = feeder.settings.get("filters") or math.prod(feeder.weights[0].shape[-2:])
    return channels if 1 < channels < width and width % channels == 0 else 0


def _recurrent(layer: Layer, before: Sequence[Layer]) -> list[Unit]:
    found = slots(
        layer,
        kernel=("kernel", np.transpose, _MOVED),
        recurrent=("recurrent_kernel", np.transpose, _MOVED),
        bias="bias",
    )
    kind = layer.kind
    if kind == "gru":
        if not layer.settings.get("reset_after"):
            kind = "gru with reset_after=False"  # another function, which no weights can turn
        elif both := found.get("bias"):
            found["bias"] = then(both, lambda rows: rows[0])
            found["recurrent_bias"] = then(both, lambda rows: rows[1])
        found = gates(found, ("update", "reset", "new"), "gates reordered")
    holders = (each for each in before if layer.path.startswith(each.path))
    backward = any(each.settings.get("go_backwards") for each in holders)
    return [Unit(layer, kind, found, traits={"backward": backward})] if found else []


def _einsum(layer: Layer) -> list[Unit]:
    """An EinsumDense, such as a projection of MultiHeadAttention, with its heads joined."""
    operands, _, result = layer.settings["equation"].partition("->")
    given, _, letters = operands.partition(",")
    outs = [axis for axis, letter in enumerate(letters) if letter not in given]
    ins = [axis for axis, letter in enumerate(letters) if letter not in result]
    if len(outs) + len(ins) != len(letters):
        return []

    def matrix(kernel: Array) -> Array:
        return kernel.transpose(outs + ins).reshape(math.prod(kernel.shape[i] for i in outs), -1)

    found = slots(layer, kernel=("kernel", matrix, _MOVED), bias=("bias", np.ravel, ""))
    return [Unit(layer, "dense", found)]
