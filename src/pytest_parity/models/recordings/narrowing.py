"""The dtypes that a call's tensors may have had, had the reference's framework been here.

Without it they stay in numpy, which has no bfloat16 and does not cut 64 bits to 32 as JAX does.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from ...numerics.tensors import Tensor
from ...numerics.trees import map_leaves

_BFLOAT16 = {"float32": "bfloat16"}
_JAX = {"float64": "float32", "int64": "int32", "uint64": "uint32", "complex128": "complex64"}


def narrowings(args: tuple[Any, ...], framework: str) -> Iterator[tuple[Any, ...]]:
    """The same values in narrower dtypes."""
    for table in (_JAX, _JAX | _BFLOAT16) if framework == "jax" else (_BFLOAT16,):
        yield map_leaves(partial(_narrowed, table), args)


def _narrowed(table: dict[str, str], path: str, value: Any) -> Any:
    if not isinstance(value, np.ndarray) or value.dtype.name not in table:
        return value
    tensor = Tensor.of(value, table[value.dtype.name])
    return tensor if np.array_equal(tensor.values(), value, equal_nan=True) else value
