"""Models wherever they live: here, or behind a proxy."""

from __future__ import annotations

from typing import Any

from ..backends.local import held_by, local_model
from ..backends.protocol import Model
from ..errors import UsageError
from .proxy import Proxy, remote_function, remote_model


def as_model(value: Any) -> Model | None:
    """The view that checks have of a model, or None if `value` is not one."""
    return remote_model(value) if isinstance(value, Proxy) else local_model(value)


def as_pipeline(value: Any) -> Model | None:
    """The same for an object that holds several models."""
    gather = remote_function(f"py:{held_by.__module__}:{held_by.__name__}", value)
    return as_model(gather(value))


def open_model(value: Any, label: str = "model") -> Model:
    model = as_model(value)
    if model is None:
        raise UsageError(
            f"the {label} is a {type(value).__name__}, not a model of a supported framework; "
            "pass the network itself, such as a torch module or a Keras layer"
        )
    return model
