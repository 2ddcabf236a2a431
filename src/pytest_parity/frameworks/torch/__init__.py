"""The torch adapter."""

from .compiled import layers, read, write
from .gradients import gradients
from .hooks import intercept
from .reach import reach
from .state import keeping_rng, keeping_state, running
from .structure import is_model, precision
from .tensors import adopt, copy, export, is_tensor

NAME = "torch"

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
    "running",
    "write",
]
