"""The adapter for JAX, and for Flax's nnx and linen modules."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax

from ...core.modules import join
from .derivatives import gradient_masks, gradients
from .recording import JaxOpRecorder
from .structure import (
    flavour,
    intercept,
    is_model,
    keeping_state,
    layers,
    precision,
    read,
    resetting,
    write,
)
from .tensors import adopt, copy, export, is_tensor, keeping_rng
from .upcast import FULL_ALGORITHMS, running

AMPERE = 8.0  # the first NVIDIA GPUs with TF32
_FULL = ("highest", "float32", *FULL_ALGORITHMS)
# These leave it to the device. Any other setting names an algorithm, which a CPU may follow too.
_BY_DEVICE = (None, "default", "bfloat16", "high", "tensorfloat32")


def recorder(model: Any, upcast_from: str | None, cuts: Any) -> JaxOpRecorder:
    return JaxOpRecorder(partial(intercept, model), _weights(model), upcast_from, cuts)


def _weights(model: Any) -> dict[str, Any]:
    weights = {}
    for path, part in flavour(model).parts(model).items():
        for held in part.held:
            weights[join(path, held.role)] = held.value
    return weights


def uses_tf32(model: Any) -> bool:
    """Whether the model's float32 products may be taken in TF32 or coarser, as by default."""
    setting = jax.config.jax_default_matmul_precision
    return any(
        is_coarse(setting, device.platform, getattr(device, "compute_capability", None))
        for device in _devices(model)
    )


def is_coarse(setting: str | None, platform: str, capability: str | None) -> bool:
    if setting not in _BY_DEVICE:
        return setting not in _FULL
    try:
        return platform != "cpu" and float(capability or "") >= AMPERE
    except ValueError:  # a TPU takes bfloat16, and another maker's GPU may do as NVIDIA's do
        return True


def _devices(model: Any) -> set[Any]:
    """Where its weights are, and where JAX would move those that are not tied to a device."""
    is_bound = getattr(model, "scope", True) is not None  # or a linen module has no weights
    arrays = _weights(model).values() if is_bound else ()
    fixed = [array for array in arrays if getattr(array, "committed", False)]
    if fixed:
        return {device for array in fixed for device in array.devices()}
    default = jax.config.jax_default_device
    return {default if isinstance(default, jax.Device) else jax.devices(default)[0]}
