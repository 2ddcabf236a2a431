"""Conversion between TensorFlow's and Keras's tensors and neutral ones."""

from __future__ import annotations

import sys
from typing import Any

import keras
import numpy as np

from ...core.tensors import Tensor
from .releases import IS_KERAS_3

_VARIABLE: Any = getattr(keras, "Variable", ())  # Keras 2 has TensorFlow's own


def tensorflow() -> Any:
    """The module, or None: Keras may be on another backend."""
    return sys.modules.get("tensorflow")


def is_tensor(value: Any) -> bool:
    tf = tensorflow()
    return isinstance(value, (_VARIABLE, tf.Tensor, tf.Variable) if tf else _VARIABLE)


def ops() -> Any:
    """A module with `cast`, `convert_to_tensor` and `is_tensor`."""
    return keras.ops if IS_KERAS_3 else tensorflow()


def dtype_of(value: Any) -> str:
    return str(keras.backend.standardize_dtype(value.dtype) if IS_KERAS_3 else value.dtype.name)


def export(value: Any) -> Tensor:
    array = np.asarray(value.numpy())
    return Tensor.of(array.astype(bytes) if array.dtype.kind == "O" else array)


def adopt(tensor: Tensor, model: Any = None) -> Any:
    if tensor.data.dtype.kind not in "biufc":
        return ops().convert_to_tensor(tensor.data.copy())
    return ops().cast(ops().convert_to_tensor(tensor.values().copy()), tensor.dtype)


def copy(value: Any) -> Any:
    return adopt(export(value)) if hasattr(value, "assign") else value  # tensors never change
