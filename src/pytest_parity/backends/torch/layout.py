"""How torch lays out its weights. The canonical form is torch's, so little moves here."""

from __future__ import annotations

from collections.abc import Sequence

from ...core.modules import RECURRENT, Layer
from ...core.terms import Term
from ..layout import TRANSPOSED, Unit, block, convolution, gates, norm, slots

# Each name that a kernel may have, with that of its gain under weight norm.
_GAINS = {
    "weight": "",
    "weight_v": "weight_g",
    "parametrizations.weight.original1": "parametrizations.weight.original0",
}


def units(layer: Layer, before: Sequence[Layer]) -> list[Unit]:
    roles = {weight.role for weight in layer.weights}
    if layer.kind in RECURRENT:
        return _recurrent(layer)
    if roles & {"in_proj_weight", "q_proj_weight"}:
        return _attention(layer)
    if layer.type == "Conv1D" and "nf" in layer.settings:  # transformers' transposed Linear
        by_role = slots(layer, kernel=("weight", Term.transpose, TRANSPOSED), bias="bias")
        return [Unit(layer, "dense", by_role)]
    kernel = next((role for role in _GAINS if role in roles), None)
    if kernel is None or layer.kind not in ("dense", "conv", "conv-transpose", "embedding"):
        return norm(layer)
    by_role = slots(layer, kernel=kernel, gain=_GAINS[kernel], bias="bias")
    traits = {name: layer.settings.get(name) for name in ("stride", "dilation")}
    if layer.kind == "conv":
        return [convolution(layer, by_role, traits=traits)]
    return [Unit(layer, layer.kind, by_role, traits=traits)]


def _recurrent(layer: Layer) -> list[Unit]:
    suffixes = _suffixes(layer)
    directions = []
    for suffix, level in suffixes.items():
        by_role = slots(
            layer,
            kernel=f"weight_ih{suffix}",
            recurrent=f"weight_hh{suffix}",
            bias=f"bias_ih{suffix}",
            recurrent_bias=f"bias_hh{suffix}",
            projection=f"weight_hr{suffix}",
        )
        if layer.kind == "gru":
            by_role = gates(by_role, ("reset", "update", "new"))
        part = suffix.lstrip("_") if len(suffixes) > 1 else ""
        traits = {"backward": suffix.endswith("_reverse")}
        directions.append(Unit(layer, layer.kind, by_role, part, level, traits))
    return directions


def _suffixes(layer: Layer) -> dict[str, int]:
    """What ends the names of each direction's weights, with its level. A cell's have none."""
    suffixes = {}
    for level in range(layer.settings.get("num_layers", 0)):
        suffixes[f"_l{level}"] = level
        if layer.settings.get("bidirectional"):
            suffixes[f"_l{level}_reverse"] = level
    return suffixes or {"": 0}


def _attention(layer: Layer) -> list[Unit]:
    """With keys or values of another width, the three kernels are apart and only the bias fused."""
    fused = slots(layer, kernel="in_proj_weight", bias="in_proj_bias")
    projections = []
    for index, part in enumerate(("query", "key", "value")):
        by_role = slots(layer, kernel=f"{part[0]}_proj_weight")
        for role, slot in fused.items():
            by_role[role] = block(slot, index, 3, "Q, K, V fused")
        projections.append(Unit(layer, "dense", by_role, part))
    return projections
