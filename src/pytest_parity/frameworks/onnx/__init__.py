"""The ONNX adapter. Its tensors are numpy's, and it imports onnx only once a model is loaded."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any, Callable, ContextManager

from ...errors import UsageError
from ..numpy import adopt, copy, export
from ..protocol import Gradients, Seeded
from .model import OnnxModel, intercept, running
from .structure import layers, precision, read, write

NAME = "onnx"

__all__ = [
    "NAME",
    "OnnxModel",
    "adopt",
    "copy",
    "export",
    "intercept",
    "layers",
    "precision",
    "read",
    "running",
    "write",
]


def is_tensor(value: Any) -> bool:
    return False


def is_model(value: Any) -> bool:
    return isinstance(value, OnnxModel)


def uses_tf32(model: OnnxModel) -> bool:
    return model.uses_tf32


def keeping_rng() -> ContextManager[None]:
    return nullcontext()


def keeping_state(model: Any) -> ContextManager[None]:
    return nullcontext()


resetting = keeping_state


def reach(model: Any, run: Seeded) -> None:
    return None


def gradients(
    model: Any, loss: Callable[..., Any], args: Any, kwargs: Any, wide: str | None
) -> Gradients:
    raise UsageError(
        "onnxruntime cannot differentiate a graph; compare the gradients of the model that it was "
        "exported from"
    )
