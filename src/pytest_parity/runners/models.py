"""Models wherever they live: here, or behind a proxy."""

from __future__ import annotations

from typing import Any

from ..backends.local import local_model
from ..backends.protocol import Model
from ..errors import UsageError
from .proxy import Proxy, remote_model


def as_model(value: Any) -> Model | None:
    """The view that checks have of a model, or None if `value` is not one."""
    return remote_model(value) if isinstance(value, Proxy) else local_model(value)


def open_model(value: Any, label: str = "model") -> Model:
    model = as_model(value)
    if model is None:
        raise UsageError(
            f"the {label} is a {type(value).__name__}, not a model of a supported framework; "
            "pass the network itself, such as a torch module or a Keras layer"
        )
    return model
