"""The ONNX adapter. Its tensors are numpy's, and it imports onnx only once a model is loaded."""

from __future__ import annotations

from functools import partial
from typing import Any

from ... import backends
from ...errors import UsageError
from ..loaders import check_options, require_file
from . import providers
from .calls import Onnx
from .model import OnnxModel, intercept, running
from .recording import OnnxOpRecorder
from .structure import layers, precision, read, write
from .unrounded import leeway, rounding, unrounded


def is_model(value: Any) -> bool:
    return isinstance(value, OnnxModel)


def convention(model: OnnxModel) -> Onnx:
    return Onnx(backends.named("onnx"), model)


def uses_tf32(model: OnnxModel) -> bool:
    return model.uses_tf32


def recorder(model: OnnxModel, upcast_from: str | None, cuts: Any) -> OnnxOpRecorder:
    recorder = OnnxOpRecorder(partial(intercept, model), {}, upcast_from, cuts)
    recorder.model = model
    return recorder


def gradients(model: Any, *how: Any) -> None:
    raise UsageError(
        "onnxruntime cannot differentiate a graph; compare the gradients of the model that it was "
        "exported from"
    )


def load(target: str, options: dict[str, Any], warnings: list[str]) -> Any:
    spec = f"onnx:{target}"
    check_options(spec, options, ["providers"])
    require_file(spec, target)
    backends.require("onnx", "onnx")
    backends.require("onnxruntime", "onnx")

    asked = providers.parse(spec, options.get("providers", providers.CPU))
    model = OnnxModel(target, asked)
    warnings += model.warnings
    return model
