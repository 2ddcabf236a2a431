"""Conversion between TensorFlow's and Keras's tensors and neutral ones."""

from __future__ import annotations

import sys
from typing import Any

import keras
import numpy as np

from ...numerics.tensors import Tensor


def tensorflow() -> Any:
    """The module, or None: Keras may be on another backend."""
    return sys.modules.get("tensorflow")


def is_tensor(value: Any) -> bool:
    tf = tensorflow()
    return isinstance(value, (keras.Variable, tf.Tensor, tf.Variable) if tf else keras.Variable)


def export(value: Any) -> Tensor:
    array = np.asarray(value.numpy())
    return Tensor.of(array.astype(bytes) if array.dtype.kind == "O" else array)


def adopt(tensor: Tensor, model: Any = None) -> Any:
    if tensor.data.dtype.kind not in "biufc":
        return keras.ops.convert_to_tensor(tensor.data.copy())
    return keras.ops.cast(keras.ops.convert_to_tensor(tensor.values().copy()), tensor.dtype)


def copy(value: Any) -> Any:
    return adopt(export(value)) if hasattr(value, "assign") else value  # tensors never change
