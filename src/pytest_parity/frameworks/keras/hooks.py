"""Seeing, and replacing, the tensors that enter and leave Keras layers."""

from __future__ import annotations

import functools
from contextlib import ExitStack, contextmanager
from typing import Any, Callable, Iterator

import keras

from ... import frameworks
from ...numerics.tensors import Tensor
from ..introspection import patched
from ..protocol import Visit
from ..watcher import Watcher
from .structure import sublayers
from .tensors import adopt, tensorflow


@contextmanager
def intercept(model: Any, visit: Visit) -> Iterator[None]:
    with wrapping(model, Watcher(visit, is_concrete, frameworks.export, _replace).around):
        yield


@contextmanager
def wrapping(model: Any, around: Callable[..., Any]) -> Iterator[None]:
    """Route every call of every layer through `around(path, function, args, kwargs)`."""
    with ExitStack() as stack:
        tf = tensorflow()
        if tf:  # a traced function holds no values to look at
            stack.callback(tf.config.run_functions_eagerly, tf.config.functions_run_eagerly())
            tf.config.run_functions_eagerly(True)
        for path, layer in sublayers(model):
            if isinstance(layer, keras.layers.Layer):
                stack.enter_context(patched(layer, "call", _wrap(path, layer.call, around)))
        yield


def _wrap(path: str, call: Callable[..., Any], around: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(call)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        tf = tensorflow()
        if tf and not tf.executing_eagerly():  # Keras traces a layer to build it
            return call(*args, **kwargs)
        return around(path, call, args, kwargs)

    return wrapper


def is_concrete(value: Any) -> bool:
    return (
        bool(keras.ops.is_tensor(value))
        and not hasattr(value, "assign")
        and (frameworks.is_tensor(value))
    )


def _replace(old: Any, new: Tensor) -> Any:
    replacement = adopt(new.astype(keras.backend.standardize_dtype(old.dtype)))
    mask = getattr(old, "_keras_mask", None)
    if mask is not None:
        replacement._keras_mask = mask
    return replacement
