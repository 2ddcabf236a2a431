"""The numpy adapter: arrays, and no models."""

from __future__ import annotations

from contextlib import contextmanager, nullcontext
from typing import Any, ContextManager, Iterator

import numpy as np

from ..numerics.tensors import Tensor

NAME = "numpy"


def is_tensor(value: Any) -> bool:
    return isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind != "O"


def is_model(value: Any) -> bool:
    return False


def export(value: Any) -> Tensor:
    return Tensor.of(value)


def adopt(tensor: Tensor, model: Any = None) -> Any:
    return tensor.values().copy()


def copy(value: Any) -> Any:
    return value.copy()


def running(wide: str | None) -> ContextManager[None]:
    return nullcontext()


@contextmanager
def keeping_rng() -> Iterator[None]:
    state = np.random.get_state()
    try:
        yield
    finally:
        np.random.set_state(state)
