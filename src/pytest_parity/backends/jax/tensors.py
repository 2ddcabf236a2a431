"""Conversion between JAX's arrays and neutral ones."""

from __future__ import annotations

import sys
from contextlib import nullcontext
from typing import Any, ContextManager

import jax
import numpy as np
from jax import numpy as jnp

from ...core.tensors import Tensor
from ...errors import UsageError


def is_array(value: Any) -> bool:
    """An array of numbers, which a random key is not."""
    return isinstance(value, jax.Array) and not jnp.issubdtype(value.dtype, jax.dtypes.extended)


def is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def is_concrete(value: Any) -> bool:
    return not is_traced(value) and is_array(value)


def _unboxed(value: Any) -> Any:
    variable = getattr(sys.modules.get("flax.nnx"), "Variable", ())
    return jax.tree.leaves(value)[0] if isinstance(value, variable) else value


def is_tensor(value: Any) -> bool:
    return is_array(_unboxed(value))


def export(value: Any) -> Tensor:
    value = _unboxed(value)
    if is_traced(value):  # while it is differentiated, an array still has values
        concrete = value.to_concrete_value()
        value = value if concrete is None else concrete  # for which JAX raises its own error
    return Tensor.of(np.asarray(value))


def adopt(tensor: Tensor, model: Any = None) -> Any:
    values = tensor.values()
    if values.dtype.kind not in "biufc":  # JAX has no strings or dates
        return values.copy()
    dtype = jax.dtypes.canonicalize_dtype(jnp.dtype(tensor.dtype))
    held = values.astype(dtype)
    if values.dtype.kind in "iu" and not np.array_equal(held, values):
        raise UsageError(f"an input does not fit JAX's {dtype}; turn on jax_enable_x64")
    return jax.device_put(held)


def copy(value: Any) -> Any:
    """Arrays never change, but a jitted function may be given their memory."""
    value = _unboxed(value)
    if is_traced(value):
        return value
    with enable_x64(value.dtype.itemsize >= 8):  # or a float64 result would be narrowed
        return jax.device_put(np.array(value), value.sharding)


def enable_x64(on: bool) -> ContextManager[None]:
    home = jax if hasattr(jax, "enable_x64") else jax.experimental  # before JAX 0.8
    return home.enable_x64(True) if on else nullcontext()


def keeping_rng() -> ContextManager[None]:
    return nullcontext()  # keys are values, and a model's counters are part of its state
