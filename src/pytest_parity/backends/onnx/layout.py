"""How ONNX lays out its weights: as torch does, but for MatMul and the recurrent operators."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...core.modules import Layer
from ...core.tensors import Array
from ..layout import Slot, Unit, block, convolution, gates, norm, slots, then

_REORDERED = "gates reordered"


def units(layer: Layer, before: Sequence[Layer]) -> list[Unit]:
    settings = layer.settings
    if layer.kind in ("lstm", "gru", "rnn"):
        directions = 2 if settings.get("direction") == "bidirectional" else 1
        return [_direction(layer, index, directions) for index in range(directions)]
    if layer.kind not in ("dense", "conv", "conv-transpose", "embedding"):
        return norm(layer)
    found = slots(layer, kernel="weight", bias="bias")
    if settings.get("transposed"):
        found["kernel"] = then(found["kernel"], np.transpose, "transposed")
    traits = {"stride": settings.get("strides"), "dilation": settings.get("dilations")}
    if layer.kind == "conv":
        return [convolution(layer, found, traits=traits)]
    return [Unit(layer, layer.kind, found, traits=traits)]


def _direction(layer: Layer, index: int, directions: int) -> Unit:
    stacked = slots(layer, kernel="W", recurrent="R", bias="B")
    found: dict[str, Slot] = {r: then(s, lambda each: each[index]) for r, s in stacked.items()}
    if both := found.get("bias"):
        found["bias"], found["recurrent_bias"] = block(both, 0, 2), block(both, 1, 2)
    kind = layer.kind
    if kind == "lstm":
        found = {role: then(slot, _ifgo, _REORDERED) for role, slot in found.items()}
    elif kind == "gru":
        found = gates(found, ("update", "reset", "new"), _REORDERED)
        if not layer.settings.get("linear_before_reset"):
            kind = "gru with reset_after=False"
    backward = index == 1 or layer.settings.get("direction") == "reverse"
    part = ("forward", "backward")[index] if directions > 1 else ""
    return Unit(layer, kind, found, part, traits={"backward": backward})


def _ifgo(iofg: Array) -> Array:
    return iofg.reshape(4, -1)[[0, 2, 3, 1]].reshape(iofg.shape)
