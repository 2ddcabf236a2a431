"""The ONNX adapter. Its tensors are numpy's, and it imports onnx only once a model is loaded."""

from __future__ import annotations

from functools import partial
from typing import Any

from ... import backends
from ...core.modules import Layer
from ...core.tensors import Tensor
from ...errors import UsageError
from . import export_structure, structure
from .calls import OneGraph, Onnx, SeveralGraphs
from .export import OnnxExport
from .export_unrounded import leeway, rounding, unrounded
from .loader import Loaded
from .model import OnnxModel, intercept, running
from .recording import OnnxOpRecorder


def is_model(value: Any) -> bool:
    return isinstance(value, (OnnxModel, OnnxExport))


def convention(model: Loaded) -> Onnx:
    kind = SeveralGraphs if isinstance(model, OnnxExport) else OneGraph
    return kind(backends.named("onnx"), model)


def layers(model: Loaded) -> list[Layer]:
    if isinstance(model, OnnxExport):
        return export_structure.layers(model)
    return structure.layers(model)


def precision(model: Loaded) -> str | None:
    return structure.precision(model.decoder.prompt if isinstance(model, OnnxExport) else model)


def read(model: Loaded, name: str) -> Tensor:
    if isinstance(model, OnnxExport):
        return export_structure.read(model, name)
    return structure.read(model, name)


def write(model: Loaded, name: str, tensor: Tensor) -> None:
    if isinstance(model, OnnxExport):
        export_structure.write(model, name, tensor)
    else:
        structure.write(model, name, tensor)


def uses_tf32(model: Loaded) -> bool:
    return model.uses_tf32


def recorder(model: Loaded, upcast_from: str | None, cuts: Any) -> OnnxOpRecorder:
    recorder = OnnxOpRecorder(partial(intercept, model), {}, upcast_from, cuts)
    recorder.model = model
    return recorder


def gradients(model: Any, *how: Any) -> None:
    raise UsageError(
        "onnxruntime cannot differentiate a graph; compare the gradients of the model that it was "
        "exported from"
    )
