"""The adapter for Keras 3 and TensorFlow."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Any, ContextManager, Iterator

from .derivatives import gradient_masks, gradients
from .hooks import intercept
from .recording import Recording as recorder
from .structure import is_model, layers, precision, read, write
from .tensors import adopt, copy, export, is_tensor


def keeping_state(model: Any) -> ContextManager[None]:
    return _keeping(model.variables)


def resetting(model: Any) -> ContextManager[None]:
    return _keeping([v for v in model.variables if not v.name.startswith("seed_generator_state")])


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
