"""The limits that values are held to: given, derived from the dtype, or measured."""

from __future__ import annotations

import math
import numbers
from dataclasses import dataclass
from typing import Any, Callable, Iterator, NamedTuple, Optional

import numpy as np

from ..errors import UsageError, suggest
from ..results import Allowed
from ..verdict.causes import Cause
from ..verdict.gaps import Gap
from . import tolerances
from .relative_error import SENTINEL, RelativeError, sentinels
from .tensors import Array, Tensor

METRICS = ("max", "mean", "cosine", "kl")

# Relative error allowed where nothing can be rerun. The wide types leave room for rounding to
# build up over a few layers. The 16-bit ones accumulate in float32, and have no digits to spare.
DERIVED_RTOL = {
    "float64": 2.0**-36,
    "complex128": 2.0**-36,
    "float32": 2.0**-16,
    "complex64": 2.0**-16,
    "float16": 2.0**-9,
    "bfloat16": 2.0**-6,
}
# Enough elements for a steady median.
SAMPLE = 1 << 14
# An error in a slice this many times smaller than the rest hardly shows in the whole.
QUIET = 32
# A slice of fewer elements is that small by chance too often, and must be smaller by far.
STEADY, QUIET_ALONE = 4, 1024
# Elements that are read of a slice to tell its size.
PER_SLICE = 8


@dataclass(frozen=True)
class Tolerance:
    """What the user asked for."""

    atol: float | None = None
    rtol: float | None = None
    metric: str = "max"

    def __post_init__(self) -> None:
        _check_number("atol", self.atol)
        _check_number("rtol", self.rtol)
        if not isinstance(self.metric, str) or self.metric not in METRICS:
            raise UsageError(f"unknown metric {self.metric!r}; {suggest(self.metric, METRICS)}")
        if self.rtol and self.metric != "max":
            raise UsageError(f"metric={self.metric!r} is held to atol alone; leave out rtol")

    @property
    def given(self) -> Allowed | None:
        if self.atol is None and self.rtol is None:
            return None
        return Allowed("given", float(self.atol or 0), float(self.rtol or 0))


def _check_number(name: str, value: Any) -> None:
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if value is not None and not (real and 0 <= value < math.inf):
        raise UsageError(
            f"{name}={value!r} is not a tolerance; give a finite number, 0 or more, or leave it "
            "out to have one worked out"
        )


@dataclass(frozen=True)
class Measured:
    """A limit on relative error that was found by rerunning the models."""

    limit: RelativeError
    basis: str
    cause: Cause | None = None  # what the reruns showed of a failure
    confirmed: bool = False
    detail: str = ""
    hidden: float = 0.0  # the share of its own limit that an error seen only in a rerun took
    gap: Gap | None = None  # why a pass says less than usual
    random_side: str | None = None  # the side that disagrees with itself, if one does
    of_part: bool = False  # set by a part that is too small to show in the whole


def derive(ref: Tensor, dtype: str, basis: str = "") -> Allowed:
    """A tolerance from the dtype and the reference's typical size."""
    rtol = DERIVED_RTOL[dtype]
    basis = f"from {dtype} and the reference's scale{basis}"
    return Allowed("derived", rtol * typical_size(ref), rtol, basis)


def typical_size(tensor: Tensor) -> float:
    """The median magnitude, which neither outliers, zeros nor a mask's fill value move."""
    if tensor.size > SAMPLE:
        tensor = tensor.take(np.random.default_rng(0).integers(0, tensor.size, SAMPLE))
    every = np.abs(tensor.values()).astype(np.float64).reshape(-1)
    size = every[np.isfinite(every) & (every > 0)]
    huge = sentinels(size)
    size = size if huge is None else size[~huge]
    if not size.size or (SENTINEL <= size.min() == size.max() and not every.all()):
        return 0.0  # nothing but zeros, or an additive mask
    middle = (size.size - 1) // 2
    return float(np.partition(size, middle)[middle])


def limit_for(metric: str, relative: float, ref: Tensor) -> float:
    """What a relative error comes to in a metric that gives one figure for the whole tensor."""
    if metric == "cosine":
        return relative**2 / 2
    error = relative * 2 * typical_size(ref)  # as for an element of that size, under `derive`
    return error if metric == "mean" else error**2 / 2


# Given an output's path, both tensors and the mask: the limit, if one could be measured.
Measure = Callable[[str, Tensor, Tensor, Optional[Array]], Optional[Measured]]


class Part(NamedTuple):
    axis: int
    slices: Array
    flat: Array  # the indices of its elements, or of a sample of them
    times: float  # how much larger the whole tensor is


def quiet_parts(tensor: Tensor) -> Iterator[Part]:
    """Along each axis, the slices far under the rest, then those far under these, and so on."""
    random, most = np.random.default_rng(0), tolerances.SAMPLE
    for axis, length in enumerate(tensor.shape):
        if length < 2:
            continue
        slices = np.sort(random.permutation(length)[: most // PER_SLICE])
        values = np.abs(tensor.take(_flat(tensor, axis, slices, most).reshape(-1)).values())
        values = np.where(np.isfinite(values), values, 0).astype(float).reshape(len(slices), -1)
        sizes, whole = values.mean(1), values.mean()
        gap = QUIET if values.shape[1] >= STEADY else QUIET_ALONE
        while (quiet := (sizes > 0) & (sizes * gap < sizes.mean())).any():
            slices, sizes = slices[quiet], sizes[quiet]
            flat = _flat(tensor, axis, slices, most).reshape(-1)
            yield Part(axis, slices, flat, float(whole / sizes.mean()))


def _flat(tensor: Tensor, axis: int, slices: Array, most: int) -> Array:
    """A row of flat indices for each slice, with no more than `most` in all."""
    length, inner = tensor.shape[axis], int(np.prod(tensor.shape[axis + 1 :], dtype=np.int64))
    size, room = tensor.size // length, most // len(slices)
    at = np.arange(size) if size <= room else np.random.default_rng(0).integers(0, size, room)
    flat: Array = (at // inner * length + slices[:, None]) * inner + at % inner
    return flat
