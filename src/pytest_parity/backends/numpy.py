"""numpy: arrays, and no models."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Any, Iterator

import numpy as np

from ..core.tensors import Tensor
from .protocol import Backend

BACKEND = Backend("numpy", ("numpy",), __name__, aliases=("np",))


def is_tensor(value: Any) -> bool:
    return isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind != "O"


def borrow(tensor: Tensor) -> Any:
    return tensor.values()


def copy(value: Any) -> Any:
    return value.copy()


@contextmanager
def keeping_rng() -> Iterator[None]:
    state = np.random.get_state()
    try:
        yield
    finally:
        np.random.set_state(state)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    np.random.seed(seed)
    yield
