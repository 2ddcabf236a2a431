"""The adapter for Keras 3 and TensorFlow."""

from .compiled import layers
from .gradient_masks import gradient_masks
from .gradients import gradients
from .hooks import intercept
from .recording import Recording as recorder
from .state import keeping_rng, keeping_state, resetting, running
from .structure import is_model, precision, read, write
from .tensors import adopt, copy, export, is_tensor
