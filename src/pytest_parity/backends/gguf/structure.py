"""The layers and weights of a GGUF model. Q and K are read and written in transformers' order."""

from __future__ import annotations

import re

import numpy as np

from ...core.modules import STORED_AS, Layer, Weight
from ...core.tensors import Array, Tensor
from ...formats.gguf_header import as_typed
from . import ggml
from .model import GgufModel
from .steps import Step

_AGAIN = "@"  # between a tied weight's name and each later step that uses it
# These follow from a formula. The others come of a search, which a release may change.
_FIXED = re.compile(r"B?F16|Q[458]_[01]")


def layers(model: GgufModel) -> list[Layer]:
    plan, listed = model.plan(), set[str]()
    found = [_layer(model, step, listed) for step in plan.steps]
    # No one node shows what these do, as with experts, so each is a layer that is never called.
    for name in (name for name in plan.weights if name not in listed):
        found.append(_layer(model, Step(f"{name}_", "table", 0, 0, weights=[name]), listed))
    settings = {"quantised": any(STORED_AS in each.settings for each in found)}
    return [Layer("", model.file.architecture, "other", settings=settings), *found]


def _layer(model: GgufModel, step: Step, listed: set[str]) -> Layer:
    file = model.file
    weights = tuple(
        Weight(
            name=f"{name}{_AGAIN}{step.path}.weight" if name in listed else name,
            role=name if name.startswith("rope_") else name.rpartition(".")[2],
            shape=file.tensors[name].shape,
            dtype="float32",
            buffer=name.startswith("rope_"),
            persistent=not name.startswith("rope_"),
            tied_to=name if name in listed else None,
        )
        for name in step.weights
    )
    listed.update(step.weights)
    settings: dict[str, object] = {"eps": as_typed(step.epsilon)} if step.epsilon else {}
    if step.weights and file.tensors[step.weights[0]].kind != "F32":
        settings[STORED_AS] = file.tensors[step.weights[0]].kind
        settings["fixed_quantiser"] = bool(_FIXED.fullmatch(str(settings[STORED_AS])))
        settings["calibrated"] = "quantize.imatrix.file" in file.metadata
    if step.operation == "table":
        settings["opaque"] = "no one node shows what it does"
    return Layer(step.path, step.operation, step.kind, weights, settings, fed_by=step.fed_by)


def _memory(model: GgufModel, name: str) -> Array:
    node = next(iter(model.plan().weights[name].values()))
    return node.array().reshape(model.file.tensors[name].shape)


def read(model: GgufModel, name: str) -> Tensor:
    name = name.partition(_AGAIN)[0]
    values, order = _memory(model, name), model.file.row_order(name)
    return Tensor.of(values if order is None else values[order])


def write(model: GgufModel, name: str, tensor: Tensor) -> None:
    """The file is mapped read-only, so its nodes are pointed at other memory."""
    name = name.partition(_AGAIN)[0]
    values, order = np.empty(model.file.tensors[name].shape, np.float32), model.file.row_order(name)
    values[slice(None) if order is None else order] = tensor.values()
    for node in model.plan().weights[name].values():
        node.data = values.ctypes.data
    model.written[name] = values


def quantise(model: GgufModel, name: str, rows: Tensor) -> Tensor:
    kind = model.file.tensors[name.partition(_AGAIN)[0]].number
    return Tensor.of(ggml.quantised(rows.values(), kind))
