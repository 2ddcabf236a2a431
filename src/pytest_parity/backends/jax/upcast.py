"""Runs JAX code in float64, one primitive at a time, with no copy of the model."""

from __future__ import annotations

import functools
import importlib
import sys
import threading
import warnings
from contextlib import ExitStack, contextmanager
from typing import Any, Callable, Iterator

import jax
import numpy as np
from jax import numpy as jnp

from ...core.tensors import HALF
from ..introspection import patched
from .eager import eagerly
from .tensors import enable_x64

_WIDER = {
    "float32": np.dtype("float64"),
    "float16": np.dtype("float64"),
    "bfloat16": np.dtype("float64"),
    "complex64": np.dtype("complex128"),
}
_DTYPE_PARAMETERS = ("new_dtype", "dtype", "preferred_element_type")
# Their bodies were traced, in float64 already, for arguments of the dtypes that they have.
_TRACED = ("while", "cond", "scan")
# The algorithms for a product that keep all of float32's digits.
FULL_ALGORITHMS = (
    "F32_F32_F32", "F64_F64_F64", "TF32_TF32_F32_X3", "BF16_BF16_F32_X6", "BF16_BF16_F32_X9",
)  # fmt: skip


@contextmanager
def running(upcast_from: str | None) -> Iterator[None]:
    with ExitStack() as stack:
        if upcast_from:
            from jax.extend.core import Primitive

            stack.enter_context(enable_x64(True))
            stack.enter_context(eagerly())
            stack.enter_context(jax.default_matmul_precision(None))
            stack.enter_context(warnings.catch_warnings())  # of float64 put into a stored array
            warnings.filterwarnings("ignore", "scatter inputs have incompatible", FutureWarning)
            if "flax.nnx" in sys.modules:
                stack.enter_context(importlib.import_module(f"{__package__}.nnx").keeping_dtypes())
            stack.enter_context(patched(jnp, "finfo", functools.partial(_narrow_finfo, jnp.finfo)))
            stack.callback(setattr, Primitive, "bind", Primitive.bind)
            Primitive.bind = _upcasting(Primitive.bind, upcast_from)
        yield


def _narrow_finfo(finfo: Any, dtype: Any) -> Any:
    """An epsilon that follows the dtype is part of the logic, and must not pass for noise."""
    return finfo(np.float32 if finfo(dtype).bits == 64 else dtype)


def _upcasting(bind: Callable[..., Any], precision: str) -> Callable[..., Any]:
    from jax.extend.linear_util import WrappedFun

    # In a float32 model a cast to 16 bits is part of the logic, and perhaps the fault.
    kept = () if precision in HALF else HALF
    watched = {threading.get_ident()}

    def upcast(primitive: Any, *args: Any, **params: Any) -> Any:
        thread = threading.get_ident()
        if thread not in watched or primitive.name == "bitcast_convert_type":
            return bind(primitive, *args, **params)
        with _without(watched, thread):  # JAX binds again to compile, and keeps what it compiles
            args = args if primitive.name in _TRACED else tuple(map(_upcast, args))
            # In older releases, the functions that a primitive calls are among its arguments.
            if "subfuns" not in params and not any(isinstance(a, WrappedFun) for a in args):
                result = bind(primitive, *args, **_upcast_parameters(params, kept))
                if not kept and primitive.multiple_results:
                    _require_reached(primitive, params, result)
                return result if primitive.multiple_results else _upcast(result)
        # custom_jvp, custom_vjp and shard_map call the model's own code, which must be watched.
        return bind(primitive, *args, **params)

    return upcast


@contextmanager
def _without(threads: set[int], thread: int) -> Iterator[None]:
    threads.remove(thread)
    try:
        yield
    finally:
        threads.add(thread)


def _upcast_parameters(params: dict[str, Any], kept: tuple[str, ...]) -> dict[str, Any]:
    for key in _DTYPE_PARAMETERS:
        name = getattr(params.get(key), "name", None)
        if name in _WIDER and not (key == "new_dtype" and name in kept):
            params[key] = _WIDER[name]
    # An algorithm that is named rounds a product's operands, as a cast would.
    algorithm = getattr(params.get("precision"), "name", None)
    if algorithm and (not kept or algorithm in FULL_ALGORITHMS):
        params["precision"] = None
    return params


def _require_reached(primitive: Any, params: dict[str, Any], results: Any) -> None:
    """A callback's or a kernel's 16-bit rounding would pass for logic, so there is no rerun."""
    is_opaque = "result_avals" in params or "out_avals" in params
    if is_opaque and any(_dtype(each) in HALF for each in results):
        raise TypeError(f"{primitive.name} gives 16 bits, so it cannot run in float64")


def _dtype(value: Any) -> str:
    return getattr(getattr(value, "dtype", None), "name", "")


def _upcast(value: Any) -> Any:
    wider = _WIDER.get(_dtype(value))
    return value if wider is None else jax.lax.convert_element_type(value, wider)
