"""Runs JAX code in float64, one primitive at a time, with no copy of the model."""

from __future__ import annotations

import functools
import importlib
import sys
import threading
import warnings
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, Callable, Iterator

import jax
import numpy as np
from jax import numpy as jnp

from ...core.tensors import HALF
from ...core.thresholds import LARGE_ANGLE, SINGLE
from .. import runs
from ..introspection import patched
from .eager import eagerly
from .tensors import enable_x64, is_concrete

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
    with _in_float64(upcast_from) if upcast_from else nullcontext():
        yield


@contextmanager
def _in_float64(precision: str) -> Iterator[None]:
    from jax.extend.core import Primitive

    with ExitStack() as stack:
        stack.enter_context(enable_x64(True))
        stack.enter_context(eagerly())
        stack.enter_context(jax.default_matmul_precision(None))
        stack.enter_context(warnings.catch_warnings())  # of float64 put into a stored array
        warnings.filterwarnings("ignore", "scatter inputs have incompatible", FutureWarning)
        if "flax.nnx" in sys.modules:
            stack.enter_context(importlib.import_module(f"{__package__}.nnx").keeping_dtypes())
        stack.enter_context(patched(jnp, "finfo", functools.partial(_narrow_finfo, jnp.finfo)))
        stack.callback(setattr, Primitive, "bind", Primitive.bind)
        Primitive.bind = _upcasting(Primitive.bind, precision)
        yield


def _narrow_finfo(finfo: Any, dtype: Any) -> Any:
    """An epsilon that follows the dtype is part of the logic, and must not pass for noise."""
    return finfo(np.float32 if finfo(dtype).bits == 64 else dtype)


def _upcasting(bind: Callable[..., Any], precision: str) -> Callable[..., Any]:
    from jax.extend.linear_util import WrappedFun

    watched = {threading.get_ident()}
    random = np.random.default_rng(0)

    def calls_the_model(args: Any, params: dict[str, Any]) -> bool:
        """As custom_jvp, custom_vjp and shard_map do. Older releases pass it as an argument."""
        return "subfuns" in params or any(isinstance(arg, WrappedFun) for arg in args)

    def upcast(primitive: Any, *args: Any, **params: Any) -> Any:
        thread = threading.get_ident()
        if thread not in watched or primitive.name == "bitcast_convert_type":
            return bind(primitive, *args, **params)
        with _without(watched, thread):  # JAX binds again to compile, and keeps what it compiles
            if primitive.name not in _TRACED:
                args = tuple(map(_upcast, args))
            if not calls_the_model(args, params):
                return bind_in_float64(primitive, args, params)
        return bind(primitive, *args, **params)  # the model's own code must be watched

    def bind_in_float64(primitive: Any, args: Any, params: dict[str, Any]) -> Any:
        if primitive.name in ("sin", "cos") and _has_large_angle(args[0]):
            args = (_as_angles(args[0], precision, random),)
        result = bind(primitive, *args, **_upcast_parameters(params, precision))
        if not primitive.multiple_results:
            return _upcast(result)
        if precision in HALF:
            _require_reached(primitive, params, result)
        return result

    return upcast


@contextmanager
def _without(threads: set[int], thread: int) -> Iterator[None]:
    threads.remove(thread)
    try:
        yield
    finally:
        threads.add(thread)


def _upcast_parameters(params: dict[str, Any], precision: str) -> dict[str, Any]:
    # In a float32 model a cast to 16 bits is part of the logic, and perhaps the fault.
    keeps_16_bits = precision not in HALF
    for key in _DTYPE_PARAMETERS:
        name = getattr(params.get(key), "name", None)
        is_kept = keeps_16_bits and key == "new_dtype" and name in HALF
        if name in _WIDER and not is_kept:
            params[key] = _WIDER[name]
    # An algorithm that is named rounds a product's operands, as a cast would.
    algorithm = getattr(params.get("precision"), "name", None)
    if algorithm and (algorithm in FULL_ALGORITHMS or not keeps_16_bits):
        params["precision"] = None
    return params


def _has_large_angle(angles: Any) -> bool:
    return is_concrete(angles) and bool(np.abs(np.asarray(angles)).max(initial=0) > LARGE_ANGLE)


def _as_angles(angles: Any, precision: str, random: np.random.Generator) -> Any:
    """A 16-bit model takes large angles in float32, and no other run shows what that costs."""
    options, log = runs.current()
    log.note_large_angles()
    if not options.dither or precision not in HALF:
        return angles
    return angles * (1 + random.uniform(-SINGLE, SINGLE, angles.shape))


def _require_reached(primitive: Any, params: dict[str, Any], results: Any) -> None:
    """A callback's or a kernel's 16-bit rounding would pass for logic, so there is no rerun."""
    is_opaque = "result_avals" in params or "out_avals" in params
    if is_opaque and any(_dtype(result) in HALF for result in results):
        raise TypeError(f"{primitive.name} gives 16 bits, so it cannot run in float64")


def _dtype(value: Any) -> str:
    return getattr(getattr(value, "dtype", None), "name", "")


def _upcast(value: Any) -> Any:
    wider = _WIDER.get(_dtype(value))
    return value if wider is None else jax.lax.convert_element_type(value, wider)
