"""How torch lays out its weights. The canonical form is torch's, so little moves here."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from ...core.modules import Layer
from ..layout import Unit, block, convolution, gates, norm, slots

_WEIGHT_NORMS = {
    "weight": "",
    "weight_v": "weight_g",
    "parametrizations.weight.original1": "parametrizations.weight.original0",
}


def units(layer: Layer, before: Sequence[Layer]) -> list[Unit]:
    roles = {weight.role for weight in layer.weights}
    if layer.kind in ("lstm", "gru", "rnn"):
        return _recurrent(layer)
    if roles & {"in_proj_weight", "q_proj_weight"}:
        return _attention(layer)
    if layer.type == "Conv1D" and "nf" in layer.settings:  # transformers' transposed Linear
        found = slots(layer, kernel=("weight", np.transpose, "transposed"), bias="bias")
        return [Unit(layer, "dense", found)]
    kernel = next((role for role in _WEIGHT_NORMS if role in roles), None)
    if kernel is None or layer.kind not in ("dense", "conv", "conv-transpose", "embedding"):
        return norm(layer)
    found = slots(layer, kernel=kernel, gain=_WEIGHT_NORMS[kernel], bias="bias")
    traits = {name: layer.settings.get(name) for name in ("stride", "dilation")}
    if layer.kind == "conv":
        return [convolution(layer, found, traits=traits)]
    return [Unit(layer, layer.kind, found, traits=traits)]


def _recurrent(layer: Layer) -> list[Unit]:
    levels = range(layer.settings.get("num_layers", 0))
    directions = ("", "_reverse")[: 1 + layer.settings.get("bidirectional", False)]
    ends = [(n, f"_l{n}{direction}") for n, direction in itertools.product(levels, directions)]
    made = []
    for level, end in ends or [(0, "")]:
        found = slots(
            layer,
            kernel=f"weight_ih{end}",
            recurrent=f"weight_hh{end}",
            bias=f"bias_ih{end}",
            recurrent_bias=f"bias_hh{end}",
            projection=f"weight_hr{end}",
        )
        if layer.kind == "gru":
            found = gates(found, ("reset", "update", "new"))
        part = end.lstrip("_") if len(ends) > 1 else ""
        if found:
            made.append(Unit(layer, layer.kind, found, part, level, {"backward": "rev" in end}))
    return made


def _attention(layer: Layer) -> list[Unit]:
    made = []
    for index, part in enumerate(("query", "key", "value")):
        fused = slots(layer, kernel="in_proj_weight", bias="in_proj_bias")
        found = slots(layer, kernel=f"{part[0]}_proj_weight")
        found.update({role: block(slot, index, 3, "Q, K, V fused") for role, slot in fused.items()})
        made.append(Unit(layer, "dense", found, part))
    return made
