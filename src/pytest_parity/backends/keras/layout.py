"""How Keras lays out its weights: kernels as (*space, in, out), and one bias for an LSTM."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from ...core.modules import RECURRENT, Layer
from ...core.terms import Term
from ..layout import (
    GATES_REORDERED,
    GRU_RESET_BEFORE,
    TRANSPOSED,
    Unit,
    channels_first,
    convolution,
    flattened_channels,
    gates,
    norm,
    slots,
    then,
)

_CONVOLUTIONS = ("conv", "depthwise", "conv-transpose")


def units(layer: Layer, before: Sequence[Layer]) -> list[Unit]:
    """`before` are the layers listed before this one, the nearest first."""
    roles = {weight.role for weight in layer.weights}
    if layer.kind in RECURRENT:
        return _recurrent(layer, before)
    if layer.kind == "embedding":
        return [Unit(layer, "embedding", slots(layer, kernel="embeddings"))]
    if roles >= {"depthwise_kernel", "pointwise_kernel"}:
        return _separable(layer)
    if "kernel" not in roles:
        return norm(layer)
    if "equation" in layer.settings:
        return _einsum(layer)
    if layer.kind not in ("dense", *_CONVOLUTIONS):
        return []
    rearrange = _depthwise if layer.kind == "depthwise" else channels_first
    by_role = slots(layer, kernel=("kernel", rearrange, TRANSPOSED), bias="bias")
    if layer.kind == "dense":
        width = by_role["kernel"].shape[1]
        return [Unit(layer, "dense", by_role, flattens=_flattened(width, before))]
    if layer.kind == "conv-transpose":
        return [Unit(layer, layer.kind, by_role, traits=_traits(layer))]
    return [convolution(layer, by_role, traits=_traits(layer))]


def _traits(layer: Layer) -> dict[str, Any]:
    settings = layer.settings
    return {"stride": settings.get("strides"), "dilation": settings.get("dilation_rate")}


def _separable(layer: Layer) -> list[Unit]:
    depthwise = slots(layer, kernel=("depthwise_kernel", _depthwise, TRANSPOSED))
    pointwise = slots(layer, kernel=("pointwise_kernel", channels_first, TRANSPOSED), bias="bias")
    return [
        convolution(layer, depthwise, part="depthwise", traits=_traits(layer)),
        convolution(layer, pointwise, part="pointwise", stage=1),
    ]


def _depthwise(kernel: Term) -> Term:
    """(*space, channels, multiplier) is a grouped convolution with one input to each group."""
    return channels_first(kernel.reshape(*kernel.shape[:-2], 1, -1))


def _flattened(width: int, before: Sequence[Layer]) -> int:
    between = list(takewhile(lambda layer: not layer.weights, before))
    if not any(layer.kind in _CONVOLUTIONS for layer in before):
        return 0
    if not _flattens_channels_last(between, before):
        return 0
    feeder = before[len(between)]
    if feeder.kind == "dense":
        return 0
    channels = feeder.settings.get("filters") or math.prod(feeder.weights[0].shape[-2:])
    return flattened_channels(channels, width)


def _flattens_channels_last(between: Sequence[Layer], before: Sequence[Layer]) -> bool:
    """A port that means to keep torch's order permutes first, or is channels-first throughout."""
    types = {layer.type for layer in between}
    formats = {layer.settings.get("data_format") for layer in before[: len(between) + 1]}
    return "Flatten" in types and "Permute" not in types and "channels_first" not in formats


def _recurrent(layer: Layer, before: Sequence[Layer]) -> list[Unit]:
    by_role = slots(
        layer,
        kernel=("kernel", Term.transpose, TRANSPOSED),
        recurrent=("recurrent_kernel", Term.transpose, TRANSPOSED),
        bias="bias",
    )
    if not by_role:
        return []
    kind = layer.kind
    if kind == "gru":
        if not layer.settings.get("reset_after"):
            kind = GRU_RESET_BEFORE
        elif "bias" in by_role:
            both_biases = by_role["bias"]
            by_role["bias"] = then(both_biases, lambda rows: rows[0])
            by_role["recurrent_bias"] = then(both_biases, lambda rows: rows[1])
        by_role = gates(by_role, ("update", "reset", "new"), GATES_REORDERED)
    # The weights are a cell's, and the direction is a setting of the layer around it.
    holders = (holder for holder in before if layer.path.startswith(holder.path))
    backward = any(holder.settings.get("go_backwards") for holder in holders)
    return [Unit(layer, kind, by_role, traits={"backward": backward})]


def _einsum(layer: Layer) -> list[Unit]:
    """An EinsumDense, such as a projection of MultiHeadAttention, with its heads joined."""
    operands, _, of_output = layer.settings["equation"].partition("->")
    of_input, _, of_kernel = operands.partition(",")
    output_axes = [axis for axis, letter in enumerate(of_kernel) if letter not in of_input]
    input_axes = [axis for axis, letter in enumerate(of_kernel) if letter not in of_output]
    if len(output_axes) + len(input_axes) != len(of_kernel):
        return []

    def matrix(kernel: Term) -> Term:
        outputs = math.prod(kernel.shape[axis] for axis in output_axes)
        return kernel.transpose(output_axes + input_axes).reshape(outputs, -1)

    by_role = slots(layer, kernel=("kernel", matrix, TRANSPOSED), bias=("bias", Term.ravel, ""))
    return [Unit(layer, "dense", by_role)]
