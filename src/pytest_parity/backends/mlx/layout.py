"""How MLX lays out its weights: as torch does, but with a kernel's input channels last."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from ...core.modules import RECURRENT, Layer
from ...core.terms import moveaxis
from ..layout import Unit, WeightSlot, convolution, gates, norm, slots


def units(layer: Layer, before: Sequence[Layer]) -> list[Unit]:
    if layer.kind in ("conv", "conv-transpose"):
        return _convolution(layer)
    if layer.kind in ("dense", "embedding"):
        return [Unit(layer, layer.kind, slots(layer, kernel="weight", bias="bias"))]
    if layer.kind in RECURRENT:
        return [Unit(layer, layer.kind, _recurrent(layer), traits={"backward": False})]
    return norm(layer)


def _convolution(layer: Layer) -> list[Unit]:
    input_axis = 1 if layer.kind == "conv" else 0
    rearrange = partial(moveaxis, source=-1, destination=input_axis)
    by_role = slots(layer, kernel=("weight", rearrange, "channels last"), bias="bias")
    if "kernel" not in by_role:  # every layout is tried on a checkpoint, also on another's names
        return []
    traits = {name: layer.settings.get(name) for name in ("stride", "dilation")}
    if layer.kind == "conv":
        return [convolution(layer, by_role, traits=traits)]
    return [Unit(layer, layer.kind, by_role, traits=traits)]


def _recurrent(layer: Layer) -> dict[str, WeightSlot]:
    if layer.kind == "lstm":
        return slots(layer, kernel="Wx", recurrent="Wh", bias="bias")
    if layer.kind == "rnn":
        return slots(layer, kernel="Wxh", recurrent="Whh", bias="bias")
    by_role = gates(slots(layer, kernel="Wx", recurrent="Wh", bias="b"), ("reset", "update", "new"))
    by_role.update(slots(layer, **{"recurrent_bias.new": "bhn"}))
    return by_role
