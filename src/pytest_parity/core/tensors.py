"""A tensor that belongs to no framework."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Callable

import numpy as np

from .spans import BLOCK

if TYPE_CHECKING:
    Array = np.ndarray[Any, Any]
else:
    Array = np.ndarray

# Half the gap between 1 and the next number: the largest relative error of one rounding.
ROUNDOFF = {
    "float64": 2.0**-53,
    "float32": 2.0**-24,
    "float16": 2.0**-11,
    "bfloat16": 2.0**-8,
    "complex128": 2.0**-53,
    "complex64": 2.0**-24,
}
HALF = ("float16", "bfloat16")
SINGLE_OR_LESS = ("float32", *HALF)
# No tensor has this dtype. It rounds as float16 does, but never underflows or overflows.
FLOAT16_DIGITS = "float16's digits"
_ONES = np.ones(BLOCK, np.float32)  # BLAS adds several times faster than `sum`


@lru_cache(maxsize=256)
def name_of(dtype: np.dtype[Any]) -> str:
    """numpy works it out in Python each time, which a loop of small layers feels."""
    return dtype.name


def kind_of(dtype: str) -> str:
    """The family of a dtype. Values of two families are never the same output."""
    if "float" in dtype:
        return "float"
    if dtype.startswith("complex"):
        return "complex"
    if dtype.startswith(("int", "uint")):
        return "integer"
    return "boolean" if dtype == "bool" else "other"


def is_inexact(dtype: str) -> bool:
    return kind_of(dtype) in ("float", "complex")


def roundoff(dtype: str) -> float:
    return ROUNDOFF.get(dtype, ROUNDOFF["float64"])


def digits_alone(dtype: str) -> str:
    """What to round to, to lose a 16-bit dtype's digits alone. bfloat16 has float32's range."""
    return FLOAT16_DIGITS if dtype == "float16" else dtype


def coarsest(*dtypes: str | None) -> str:
    """The float dtype with the fewest digits among these."""
    return max((name for name in dtypes if name in ROUNDOFF), key=roundoff, default="float64")


@dataclass(frozen=True, eq=False)
class Tensor:
    """Values with their dtype's name. numpy has no bfloat16, so `data` then holds uint16 bits."""

    data: Array
    dtype: str

    @classmethod
    def of(cls, values: Any, dtype: str | None = None) -> Tensor:
        """`values` as they are, or rounded to `dtype`."""
        array = np.asarray(values)
        name = name_of(array.dtype)
        if name == "bfloat16":  # ml_dtypes' type, which TensorFlow and JAX hand out
            return cls(array.view(np.uint16), "bfloat16").astype(dtype or "bfloat16")
        if name.startswith("float8"):
            array = array.astype(np.float32)
        if dtype == "bfloat16":
            return cls(_bfloat16_bits(array), dtype)
        if dtype is not None:
            with np.errstate(over="ignore"):
                array = array.astype(dtype, copy=False)
        return cls(array, name_of(array.dtype))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.data.shape)

    @property
    def size(self) -> int:
        return int(self.data.size)

    def values(self) -> Array:
        """The values as numpy holds them, with bfloat16 upcast to float32."""
        if self.dtype != "bfloat16":
            return self.data
        bits = self.data.astype(np.uint32)
        bits <<= np.uint32(16)  # numpy 1 would take a scalar and a Python int to int64
        return bits.view(np.float32)

    def astype(self, dtype: str) -> Tensor:
        return self if dtype == self.dtype else Tensor.of(self.values(), dtype)

    def rounded(self, dtype: str) -> Tensor:
        """In its own dtype, with the values that it would have in this one."""
        if dtype != FLOAT16_DIGITS:
            return self.astype(dtype).astype(self.dtype)
        fractions, exponents = np.frexp(self.values())
        fractions = fractions.astype(np.float16).astype(fractions.dtype)
        with np.errstate(over="ignore"):
            values = np.ldexp(fractions, exponents)
        return Tensor.of(values, self.dtype)

    def copy(self) -> Tensor:
        return Tensor(self.data.copy(), self.dtype)

    def part(self, index: tuple[slice, ...]) -> Tensor:
        return Tensor(self.data[index], self.dtype) if index else self

    def take(self, flat: Array) -> Tensor:
        """The elements at these flat indices."""
        return Tensor(self.data.flat[flat], self.dtype)

    def flattened(self) -> Tensor:
        """On the host, in one run of memory."""
        return Tensor(_flatten(self.data), self.dtype)

    def rows(self, mask: Array) -> Tensor:
        """What a mask over the leading axes keeps, stacked on one axis."""
        return Tensor(self.data[mask], self.dtype)

    def perturbed(self, seed: int) -> Tensor:
        """Each finite, non-zero value moved by one unit in its last place, up or down."""
        if kind_of(self.dtype) != "float" or self.dtype not in ROUNDOFF:
            return self
        flat = self.data.copy().reshape(-1)
        ups = np.random.default_rng(seed).integers(0, 2, flat.size, dtype=np.int8)
        for start in range(0, flat.size, BLOCK):
            block = flat[start : start + BLOCK]
            steps = ups[start : start + BLOCK] * 2 - 1
            moved = (block.view(f"i{block.itemsize}") + steps).view(block.dtype)
            before, after = Tensor(block, self.dtype).values(), Tensor(moved, self.dtype).values()
            may_move = np.isfinite(before) & (before != 0) & np.isfinite(after)
            np.copyto(block, moved, where=may_move)
        return Tensor(flat.reshape(self.shape), self.dtype)


@dataclass(frozen=True)
class ArrayLibrary:
    """What it takes to compare arrays in the place where they are."""

    library: Any  # with numpy's abs, divide, count_nonzero, isfinite, isnan and where
    total: Callable[[Any], float]
    squares: Callable[[Any], Any]  # their sum in each row
    fetch: Callable[[Any], Array]  # to the host
    send: Callable[[Array, Any], Any]  # from the host, to where the second array is


HOST = ArrayLibrary(
    np,
    total=lambda values: float(values @ _ONES[: values.size]),
    squares=lambda rows: np.einsum("ij,ij->i", rows, rows),
    fetch=np.asarray,
    send=lambda values, _: values,
)


class Resident(Tensor, ABC):
    """A tensor on an accelerator. Only reading `data` copies the whole of it to the host."""

    arithmetic: ArrayLibrary

    @abstractmethod
    def beside(self, other: Resident) -> bool:
        """Whether the two are on one device."""

    @abstractmethod
    def flat(self, dtype: str) -> Any:
        """The values on their device, upcast to `dtype`."""


def on_one_device(ref: Tensor, cand: Tensor) -> tuple[Any, Any, ArrayLibrary] | None:
    """Both, flat and in one dtype, with the arithmetic for them. None if they are not there."""
    if not (isinstance(ref, Resident) and isinstance(cand, Resident) and ref.beside(cand)):
        return None
    dtype = "float64" if "float64" in (ref.dtype, cand.dtype) else "float32"
    return ref.flat(dtype), cand.flat(dtype), ref.arithmetic


def option_values(value: Any, export: Callable[[Any], Tensor]) -> Array:
    """What the user gave as a mask, lengths or tokens. A ragged list comes back as no numbers."""
    try:
        return export(value).values()
    except ValueError:
        return np.array(None)


def _flatten(array: Array) -> Array:
    """A transposed array is copied in strips, since each of its rows touches every cache line."""
    if array.size <= BLOCK or array.flags.c_contiguous or array.strides[-1] == array.itemsize:
        return np.ascontiguousarray(array).reshape(-1)
    packed = np.empty(array.shape, array.dtype)
    strip = max(64, BLOCK * array.shape[-1] // array.size // 8)
    for first in range(0, array.shape[-1], strip):
        packed[..., first : first + strip] = array[..., first : first + strip].copy(order="K")
    return packed.reshape(-1)


def _bfloat16_bits(array: Array) -> Array:
    flat, rounded = array.reshape(-1), np.empty(array.size, np.uint16)
    for start in range(0, array.size, BLOCK):
        with np.errstate(over="ignore"):
            single = np.ascontiguousarray(flat[start : start + BLOCK], np.float32)
        nearest_even = single.view(np.uint32) >> 16
        nearest_even &= 1
        nearest_even += 0x7FFF
        nearest_even += single.view(np.uint32)
        nearest_even >>= 16
        if np.isnan(single.max()):
            nearest_even[np.isnan(single)] = 0x7FC0
        rounded[start : start + BLOCK] = nearest_even
    return rounded.reshape(array.shape)
