"""The adapter for Keras and TensorFlow."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Any, ContextManager, Iterator

import numpy as np

from ... import backends
from .calls import Keras
from .derivatives import gradient_masks, gradients
from .hooks import intercept
from .recording import KerasOpRecorder as recorder
from .releases import library_of
from .structure import is_model, layers, precision, read, write
from .tensors import adopt, copy, export, is_tensor, ops


def _is_seed(variable: Any) -> bool:
    return bool(variable.name.startswith("seed_generator_state"))


def keeping_state(model: Any) -> ContextManager[None]:
    return _keeping(model.variables)


def resetting(model: Any) -> ContextManager[None]:
    return _keeping([variable for variable in model.variables if not _is_seed(variable)])


def reseed(model: Any, seed: int) -> None:
    for number, state in enumerate(filter(_is_seed, model.variables)):
        state.assign(np.array([seed + number, 0]).astype(state.dtype))


def transposed(value: Any, axes: tuple[int, ...]) -> Any:
    return ops().transpose(value, axes)


def convention(model: Any) -> Keras:
    return Keras(backends.named("keras"), model)


def holding(models: dict[str, Any]) -> Any:
    pipeline = library_of(next(iter(models.values()))).layers.Layer(name="pipeline")
    pipeline.parts = list(models.values())
    return pipeline


@contextmanager
def _keeping(variables: Any) -> Iterator[None]:
    """Moving statistics, recurrent states and seeds change when a layer is called to train."""
    mutable = [v for v in variables if not v.trainable and len(v.shape) <= 2]
    saved = [(variable, copy(variable)) for variable in mutable]
    try:
        yield
    finally:
        for variable, values in saved:
            variable.assign(values)
