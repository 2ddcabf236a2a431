"""The torch adapter."""

from contextlib import contextmanager
from typing import Any, Iterator

from . import state
from .autocast import calling
from .compiled import layers, read, write
from .gradients import gradients
from .hooks import intercept
from .reach import reach
from .snapshot import keeping_state
from .state import keeping_rng, running
from .structure import is_model, precision
from .tensors import adopt, copy, export, is_tensor

NAME = "torch"


@contextmanager
def resetting(model: Any) -> Iterator[None]:
    with keeping_state(model), calling(model):  # a module holds no random state
        yield


def uses_tf32(model: Any) -> bool:
    return state.uses_tf32(model)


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
