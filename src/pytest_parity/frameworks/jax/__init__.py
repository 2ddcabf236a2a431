"""The adapter for JAX, and for Flax's nnx and linen modules."""

from .derivatives import gradients, reach
from .products import uses_tf32
from .structure import intercept, is_model, keeping_state, layers, precision, read, resetting, write
from .tensors import adopt, copy, export, is_tensor, keeping_rng
from .upcast import running

NAME = "jax"

__all__ = [
    "NAME",
    "adopt",
    "copy",
    "export",
    "gradients",
    "intercept",
    "is_model",
    "is_tensor",
    "keeping_rng",
    "keeping_state",
    "layers",
    "precision",
    "reach",
    "read",
    "resetting",
    "running",
    "uses_tf32",
    "write",
]
