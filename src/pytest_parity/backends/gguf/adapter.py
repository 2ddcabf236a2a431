"""The GGUF adapter. Its tensors are numpy's."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any, ContextManager

from ... import backends
from ...core.taps import Hook
from ...errors import UsageError
from ..introspection import patched
from .calls import LlamaCpp
from .model import GgufModel
from .structure import layers, quantise, read, write


def is_model(value: Any) -> bool:
    return isinstance(value, GgufModel)


def convention(model: GgufModel) -> LlamaCpp:
    return LlamaCpp(backends.named("gguf"), model)


def precision(model: GgufModel) -> str:
    return "float32"


def intercept(model: GgufModel, hook: Hook) -> ContextManager[None]:
    return patched(model, "hook", hook)


def deployed(model: GgufModel) -> ContextManager[None]:
    return patched(model, "deployed", True)


def noting_weights(model: GgufModel) -> ContextManager[set[str]]:
    """The graph has no branches, so every run computes with each weight in it."""
    return nullcontext(set(model.plan().weights))


def config(model: GgufModel) -> dict[str, Any]:
    return {**model.file.settings, **model.overrides}


def reconfigured(model: GgufModel, name: str, value: Any) -> GgufModel | None:
    try:
        return GgufModel(
            model.file, {**model.overrides, name: value}, model.context, model.exact_gelu
        )
    except UsageError:  # the weights do not fit it
        return None
