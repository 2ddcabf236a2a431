"""The layers and weights of a GGUF model. Q and K are read and written in transformers' order."""

from __future__ import annotations

import re

import numpy as np

from ...core.modules import STORED_AS, Layer, Weight
from ...core.tensors import Array, Tensor
from ...formats.gguf_header import as_typed
from . import ggml
from .model import GgufModel
from .steps import GgufStep

_AGAIN = "@"  # between a tied weight's name and each later step that uses it
# These follow from a formula. The others come of a search, which a release may change.
_FIXED = re.compile(r"B?F16|Q[458]_[01]")
# Whatever scale their search finds, these then give each value of a block its nearest level. A
# block has this many values, or a multiple of them. The other IQ types round several at once.
_NEAREST_LEVEL = re.compile(r"Q[2-6]_K|Q[45]_[01]|IQ4_(NL|XS)")
_SMALLEST_BLOCK = 16


def layers(model: GgufModel) -> list[Layer]:
    plan = model.plan()
    listed: set[str] = set()  # the weights that an earlier layer has
    inner = [_layer(model, step, listed) for step in plan.steps]
    # No one node shows what the rest do, as with experts, so each is a layer that is never called.
    for name in plan.weights:
        if name not in listed:
            inner.append(_layer(model, GgufStep(f"{name}_", "table", 0, 0, weights=[name]), listed))
    settings = {"quantised": any(STORED_AS in layer.settings for layer in inner)}
    return [Layer("", model.file.architecture, "other", settings=settings), *inner]


def _layer(model: GgufModel, step: GgufStep, listed: set[str]) -> Layer:
    weights = tuple(_weight(model, step, name, is_tied=name in listed) for name in step.weights)
    listed.update(step.weights)
    settings = _settings(model, step)
    return Layer(step.path, step.operation, step.kind, weights, settings, fed_by=step.fed_by)


def _weight(model: GgufModel, step: GgufStep, name: str, is_tied: bool) -> Weight:
    is_rope_table = name.startswith("rope_")  # which the converter computes
    return Weight(
        name=f"{name}{_AGAIN}{step.path}.weight" if is_tied else name,
        role=name if is_rope_table else name.rpartition(".")[2],
        shape=model.file.tensors[name].shape,
        dtype="float32",
        buffer=is_rope_table,
        persistent=not is_rope_table,
        tied_to=name if is_tied else None,
    )


def _settings(model: GgufModel, step: GgufStep) -> dict[str, object]:
    settings: dict[str, object] = {}
    if step.epsilon:
        settings["eps"] = as_typed(step.epsilon)
    stored_as = model.file.tensors[step.weights[0]].kind if step.weights else "F32"
    if stored_as != "F32":
        settings[STORED_AS] = stored_as
        settings["fixed_quantiser"] = bool(_FIXED.fullmatch(stored_as))
        settings["calibrated"] = "quantize.imatrix.file" in model.file.metadata
        if _NEAREST_LEVEL.fullmatch(stored_as):
            settings["keeps_order_within"] = _SMALLEST_BLOCK
    if step.operation == "table":
        settings["opaque"] = "no one node shows what it does"
    return settings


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
    values = np.empty(model.file.tensors[name].shape, np.float32)
    order = model.file.row_order(name)
    values[slice(None) if order is None else order] = tensor.values()
    for node in model.plan().weights[name].values():
        node.data = values.ctypes.data
    model.written[name] = values


def quantise(model: GgufModel, name: str, rows: Tensor) -> Tensor:
    kind = model.file.tensors[name.partition(_AGAIN)[0]].number
    return Tensor.of(ggml.quantised(rows.values(), kind))
