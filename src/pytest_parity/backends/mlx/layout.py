"""How MLX lays out its weights: as torch does, but with a kernel's input channels last."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from ...core.modules import Layer
from ..layout import Unit, convolution, gates, norm, slots


def units(layer: Layer, before: Sequence[Layer]) -> list[Unit]:
    traits = {name: layer.settings.get(name) for name in ("stride", "dilation")}
    if layer.kind in ("conv", "conv-transpose"):
        view = partial(np.moveaxis, source=-1, destination=int(layer.kind == "conv"))
        found = slots(layer, kernel=("weight", view, "channels last"), bias="bias")
        if layer.kind == "conv":
            return [convolution(layer, found, traits=traits)]
        return [Unit(layer, layer.kind, found, traits=traits)]
    if layer.kind in ("dense", "embedding"):
        return [Unit(layer, layer.kind, slots(layer, kernel="weight", bias="bias"))]
    if layer.kind == "gru":
        whole = slots(layer, kernel="Wx", recurrent="Wh", bias="b")
        found = gates(whole, ("reset", "update", "new"))
        found.update(slots(layer, **{"recurrent_bias.new": "bhn"}))
    elif layer.kind == "lstm":
        found = slots(layer, kernel="Wx", recurrent="Wh", bias="bias")
    elif layer.kind == "rnn":
        found = slots(layer, kernel="Wxh", recurrent="Whh", bias="bias")
    else:
        return norm(layer)
    return [Unit(layer, layer.kind, found, traits={"backward": False})]
