"""Models wherever they live: here, or behind a proxy."""

from __future__ import annotations

from typing import Any

from .. import frameworks
from ..errors import UsageError
from ..frameworks.local import LocalModel
from ..frameworks.protocol import Model
from .proxy import Proxy, remote_model


def as_model(value: Any) -> Model | None:
    """The view that checks have of a model, or None if `value` is not one."""
    if isinstance(value, Proxy):
        return remote_model(value)
    adapter = frameworks.of_model(value)
    return LocalModel(adapter, value) if adapter else None


def open_model(value: Any, label: str = "model") -> Model:
    model = as_model(value)
    if model is None:
        raise UsageError(
            f"the {label} is a {type(value).__name__}, not a model of a supported framework; "
            "pass the network itself, such as a torch module or a Keras layer"
        )
    return model
