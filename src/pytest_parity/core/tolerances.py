"""The limits that need no rerun: one that the user gives, and one derived from the dtype."""

from __future__ import annotations

import math
import numbers
from dataclasses import dataclass
from typing import Any, Iterator, NamedTuple

import numpy as np

from ..errors import UsageError, suggest
from ..results import Allowed
from .relative_error import sentinels
from .tensors import HALF, Array, Tensor, coarsest
from .thresholds import DERIVED_RTOL, QUIET, QUIET_ALONE, SENTINEL, STEADY

METRICS = ("max", "mean", "cosine", "kl")

# Enough elements for a steady median.
SAMPLE = 1 << 14
# Elements that are read of a slice to tell its size.
PER_SLICE = 8
# A cast rounds a smaller value to this or to zero. onnxruntime's converter raises it to this.
LEAST_FLOAT16 = 2.0**-24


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
    if value is None:
        return
    is_real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_real and 0 <= value < math.inf):
        raise UsageError(
            f"{name}={value!r} is not a tolerance; give a finite number, 0 or more, or leave it "
            "out to have one worked out"
        )


def derive(ref: Tensor, dtype: str, basis: str = "") -> Allowed:
    """A tolerance from the dtype and the reference's typical size."""
    rtol = DERIVED_RTOL[dtype]
    basis = f"from {dtype} and the reference's scale{basis}"
    return Allowed("derived", rtol * typical_size(ref), rtol, basis)


def typical_size(tensor: Tensor) -> float:
    """The median magnitude, which neither outliers, zeros nor a mask's fill value move."""
    if tensor.size > SAMPLE:
        tensor = tensor.take(np.random.default_rng(0).integers(0, tensor.size, SAMPLE))
    magnitudes = np.abs(tensor.values()).astype(np.float64).reshape(-1)
    sizes = magnitudes[np.isfinite(magnitudes) & (magnitudes > 0)]
    fills = sentinels(sizes)
    if fills is not None:
        sizes = sizes[~fills]
    if not sizes.size:
        return 0.0
    is_additive_mask = SENTINEL <= sizes.min() == sizes.max() and not magnitudes.all()
    if is_additive_mask:
        return 0.0
    middle = (sizes.size - 1) // 2
    return float(np.partition(sizes, middle)[middle])


def limit_for(metric: str, relative: float, ref: Tensor) -> float:
    """What a relative error comes to in a metric that gives one figure for the whole tensor."""
    if metric == "cosine":
        return relative**2 / 2
    error = relative * 2 * typical_size(ref)  # as for an element of that size, under `derive`
    return error if metric == "mean" else error**2 / 2


def in_the_coarser_dtype(ref: Tensor, cand: Tensor, precision: str) -> tuple[Tensor, Tensor]:
    """Two float weights, which are then equal if one is a conversion of the other.

    `precision` is the coarser model's. Flax may keep in float32 what it has rounded to that.
    """
    dtype = coarsest(ref.dtype, cand.dtype)
    if (
        dtype not in HALF
        and precision in HALF
        and (_fits(ref, precision) or _fits(cand, precision))
    ):
        dtype = precision
    if dtype == "float16" and not ref.dtype == cand.dtype == dtype:
        return _without_the_least(ref.astype(dtype)), _without_the_least(cand.astype(dtype))
    return ref.astype(dtype), cand.astype(dtype)


def _fits(weight: Tensor, dtype: str) -> bool:
    return np.array_equal(weight.astype(dtype).values(), weight.values())


def _without_the_least(halves: Tensor) -> Tensor:
    is_least = np.abs(halves.data) == LEAST_FLOAT16
    return Tensor.of(np.where(is_least, np.float16(0), halves.data), "float16")


def is_same_in_float16(first: float, second: float) -> bool:
    """Whether one positive constant, such as an epsilon, is the other converted to float16."""

    def is_converted(value: float, exact: float) -> bool:
        converted = max(float(np.float16(exact)), LEAST_FLOAT16)
        return bool(np.float32(value) == np.float32(converted))

    return is_converted(first, second) or is_converted(second, first)


class QuietSlices(NamedTuple):
    """Slices that are far smaller than the rest, as a detector's scores beside boxes."""

    axis: int
    indices: Array  # along that axis
    flat: Array  # the indices of their elements, or of a sample of them
    times: float  # how much larger the whole tensor is


def quiet_slices(tensor: Tensor) -> Iterator[QuietSlices]:
    """Along each axis, the slices far under the rest, then those far under these, and so on."""
    random = np.random.default_rng(0)
    for axis, length in enumerate(tensor.shape):
        if length > 1:
            indices = np.sort(random.permutation(length)[: SAMPLE // PER_SLICE])
            yield from _quiet_along(tensor, axis, indices)


def _quiet_along(tensor: Tensor, axis: int, indices: Array) -> Iterator[QuietSlices]:
    values = np.abs(tensor.take(_flat(tensor, axis, indices)).values())
    by_slice = np.where(np.isfinite(values), values, 0).astype(float).reshape(len(indices), -1)
    sizes, whole = by_slice.mean(1), by_slice.mean()
    times = QUIET if by_slice.shape[1] >= STEADY else QUIET_ALONE
    while True:
        quiet = (sizes > 0) & (sizes * times < sizes.mean())
        if not quiet.any():
            return
        indices, sizes = indices[quiet], sizes[quiet]
        yield QuietSlices(axis, indices, _flat(tensor, axis, indices), float(whole / sizes.mean()))


def _flat(tensor: Tensor, axis: int, indices: Array) -> Array:
    """The flat indices of each of these slices in turn, with no more than `SAMPLE` in all."""
    length = tensor.shape[axis]
    inner = int(np.prod(tensor.shape[axis + 1 :], dtype=np.int64))
    size, room = tensor.size // length, SAMPLE // len(indices)
    within = np.arange(size) if size <= room else np.random.default_rng(0).integers(0, size, room)
    flat: Array = (within // inner * length + indices[:, None]) * inner + within % inner
    return flat.reshape(-1)
