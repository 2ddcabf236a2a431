"""Sparse tensors as dense ones, so that they compare with any other form of the same values."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..core.tensors import Array
from .checkpoint import Entry, held, reading
from .dtypes import encode, upcast_dtype
from .limits import EXPANSION

# A dense tensor of this many elements is cheap, however few of them are stored.
_SMALL = 2**24


def densified(
    path: Path,
    name: str,
    shape: tuple[int, ...],
    values: Entry,
    indices: Sequence[Entry],
    coordinates: Callable[[], Sequence[Array]] | None,
) -> list[Entry]:
    """One that is too large when dense, or has no `coordinates`, is given as its stored parts."""
    if coordinates is None or math.prod(shape) > max(EXPANSION * values.size, _SMALL):
        parts = [replace(values, name=f"{name}.values")]
        for number, entry in enumerate(indices):
            parts.append(replace(entry, name=f"{name}.indices.{number}"))
        return [*parts, held(f"{name}.shape", np.array(shape, np.int64), "int64")]
    dtype = upcast_dtype(values.dtype)

    def load() -> Array:
        with reading(path):
            stored = values.values()
            dense = np.zeros(shape, stored.dtype)
            np.add.at(dense, tuple(coordinates()), stored)  # an index that repeats adds up
            return encode(dense, dtype)

    return [Entry(name, shape, dtype, load)]
