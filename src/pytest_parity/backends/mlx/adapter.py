"""The MLX adapter."""

from __future__ import annotations

from .calls import convention
from .configs import config, reconfigured
from .derivatives import gradient_masks, gradients
from .hooks import intercept
from .state import evaluate, keeping_rng, keeping_state, running, seeded
from .state import in_float32 as widened
from .structure import is_model, layers, quantise, read, write
from .tensors import adopt, copy, export, is_tensor
