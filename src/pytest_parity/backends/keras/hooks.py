"""Seeing, and replacing, the tensors that enter and leave Keras layers."""

from __future__ import annotations

import functools
from contextlib import ExitStack, contextmanager
from typing import Any, Callable, Iterator

from ... import backends
from ...core.taps import Hook
from ...core.tensors import Tensor
from ..introspection import patched
from ..watcher import Watcher
from .releases import is_layer
from .structure import sublayers
from .tensors import adopt, dtype_of, ops, tensorflow


@contextmanager
def intercept(model: Any, hook: Hook) -> Iterator[None]:
    with wrapping(model, Watcher(hook, is_concrete, backends.export, _replace).around):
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
            if is_layer(layer):
                stack.enter_context(patched(layer, "call", _wrap(path, layer.call, around)))
            elif callable(layer):
                stack.enter_context(_wrapping_module(path, layer, around))
        yield


@contextmanager
def _wrapping_module(path: str, module: Any, around: Callable[..., Any]) -> Iterator[None]:
    """A bare tf.Module has only `__call__`, which Python looks up on the class."""
    cls = next(base for base in type(module).__mro__ if "__call__" in vars(base))
    original = vars(cls)["__call__"]

    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        bound = original.__get__(self, type(self))
        if self is module:
            bound = _wrap(path, bound, around)
        return bound(*args, **kwargs)

    cls.__call__ = call  # type: ignore[method-assign]
    try:
        yield
    finally:
        cls.__call__ = original  # type: ignore[method-assign]


def _wrap(path: str, call: Callable[..., Any], around: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(call)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        tf = tensorflow()
        if tf and not tf.executing_eagerly():  # Keras traces a layer to build it
            return call(*args, **kwargs)
        return around(path, call, args, kwargs)

    return wrapper


def is_concrete(value: Any) -> bool:
    """A tensor of the backend's that is no variable."""
    if not ops().is_tensor(value) or hasattr(value, "assign"):
        return False
    return backends.is_tensor(value)


def _replace(old: Any, new: Tensor) -> Any:
    replacement = adopt(new.astype(dtype_of(old)))
    mask = getattr(old, "_keras_mask", None)
    if mask is not None:
        replacement._keras_mask = mask
    return replacement
