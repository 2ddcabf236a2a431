"""The adapter for JAX, and for Flax's nnx and linen modules."""

from .derivatives import gradient_masks, gradients
from .products import uses_tf32
from .structure import intercept, is_model, keeping_state, layers, precision, read, resetting, write
from .tensors import adopt, copy, export, is_tensor, keeping_rng
from .upcast import running
