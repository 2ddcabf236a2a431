"""The adapter for Keras 3 and TensorFlow."""

from .compiled import layers
from .gradients import gradients
from .hooks import intercept
from .reach import reach
from .state import keeping_rng, keeping_state, resetting, running
from .structure import is_model, precision, read, write
from .tensors import adopt, copy, export, is_tensor

NAME = "keras"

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
    "write",
]
