"""How ONNX lays out its weights: as torch does, but for MatMul and the recurrent operators."""

from __future__ import annotations

from collections.abc import Sequence

from ...core.modules import ONLY_WHEN_CACHED, RECURRENT, Layer
from ...core.terms import Term, blocks, concatenate
from ..layout import (
    GATES_REORDERED,
    GRU_RESET_BEFORE,
    TRANSPOSED,
    Unit,
    block,
    convolution,
    gates,
    norm,
    slots,
    then,
)


def units(layer: Layer, before: Sequence[Layer]) -> list[Unit]:
    settings = layer.settings
    if settings.get(ONLY_WHEN_CACHED):  # a second copy of a layer would unsettle the pairing
        return []
    if layer.kind in RECURRENT:
        if settings.get("direction") == "bidirectional":
            return [_direction(layer, 0, "forward"), _direction(layer, 1, "backward")]
        return [_direction(layer, 0, "")]
    if layer.kind not in ("dense", "conv", "conv-transpose", "embedding"):
        return norm(layer)
    by_role = slots(layer, kernel="weight", bias="bias")
    if layer.kind == "conv" and "kernel" not in by_role:
        return []  # every layout is tried on a checkpoint, also on another's names
    if settings.get("transposed"):
        by_role["kernel"] = then(by_role["kernel"], Term.transpose, TRANSPOSED)
    traits = {"stride": settings.get("strides"), "dilation": settings.get("dilations")}
    if layer.kind == "conv":
        return [convolution(layer, by_role, traits=traits)]
    return [Unit(layer, layer.kind, by_role, traits=traits)]


def _direction(layer: Layer, index: int, part: str) -> Unit:
    """Each weight has the directions on its first axis, and B has the two biases end to end."""
    stacked = slots(layer, kernel="W", recurrent="R", bias="B")
    by_role = {role: then(slot, lambda term: term[index]) for role, slot in stacked.items()}
    if "bias" in by_role:
        both_biases = by_role["bias"]
        by_role["bias"] = block(both_biases, 0, 2)
        by_role["recurrent_bias"] = block(both_biases, 1, 2)
    kind = layer.kind
    if kind == "lstm":
        by_role = {
            role: then(slot, _in_torchs_order, GATES_REORDERED) for role, slot in by_role.items()
        }
    elif kind == "gru":
        by_role = gates(by_role, ("update", "reset", "new"), GATES_REORDERED)
        if not layer.settings.get("linear_before_reset"):
            kind = GRU_RESET_BEFORE
    backward = part == "backward" or layer.settings.get("direction") == "reverse"
    return Unit(layer, kind, by_role, part, traits={"backward": backward})


def _in_torchs_order(lstm_gates: Term) -> Term:
    input_gate, output_gate, forget_gate, cell = blocks(lstm_gates, [len(lstm_gates) // 4] * 4)
    return concatenate([input_gate, forget_gate, cell, output_gate])
