"""Runs JAX code in float64, one primitive at a time, with no copy of the model."""

from __future__ import annotations

import functools
import threading
from contextlib import ExitStack, contextmanager
from typing import Any, Callable, Iterator

import jax
import numpy as np
from jax import numpy as jnp

from ...numerics.tensors import HALF
from ..introspection import patched
from .tensors import enable_x64

_WIDER = {
    "float32": np.dtype("float64"),
    "float16": np.dtype("float64"),
    "bfloat16": np.dtype("float64"),
    "complex64": np.dtype("complex128"),
}
_DTYPE_PARAMETERS = ("new_dtype", "dtype", "preferred_element_type")


@contextmanager
def running(wide: str | None) -> Iterator[None]:
    with ExitStack() as stack:
        if wide:
            from jax.extend.core import Primitive

            stack.enter_context(enable_x64(True))
            stack.enter_context(jax.disable_jit())
            stack.enter_context(patched(jnp, "finfo", functools.partial(_narrow_finfo, jnp.finfo)))
            stack.callback(setattr, Primitive, "bind", Primitive.bind)
            Primitive.bind = _widening(Primitive.bind, wide)
        yield


def _narrow_finfo(finfo: Any, dtype: Any) -> Any:
    """An epsilon that follows the dtype is part of the logic, and must not pass for noise."""
    return finfo(np.float32 if finfo(dtype).bits == 64 else dtype)


def _widening(bind: Callable[..., Any], precision: str) -> Callable[..., Any]:
    # In a float32 model a cast to 16 bits is part of the logic, and perhaps the fault.
    kept = () if precision in HALF else HALF
    watched = {threading.get_ident()}

    def widened(primitive: Any, *args: Any, **params: Any) -> Any:
        thread = threading.get_ident()
        if thread not in watched or primitive.name == "bitcast_convert_type":
            return bind(primitive, *args, **params)
        watched.remove(thread)  # JAX binds again to compile, and keeps what it compiles
        try:
            for key in _DTYPE_PARAMETERS:
                name = getattr(params.get(key), "name", None)
                if name in _WIDER and not (key == "new_dtype" and name in kept):
                    params[key] = _WIDER[name]
            result = bind(primitive, *map(_widen, args), **params)
            return result if primitive.multiple_results else _widen(result)
        finally:
            watched.add(thread)

    return widened


def _widen(value: Any) -> Any:
    wider = _WIDER.get(getattr(getattr(value, "dtype", None), "name", ""))
    return value if wider is None else jax.lax.convert_element_type(value, wider)
