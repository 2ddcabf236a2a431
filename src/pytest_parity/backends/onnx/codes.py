"""The integers that a quantiser stored for a tensor, in each of the ways that ONNX packs them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Callable

import numpy as np

from ...core.tensors import Array

# `reduce_range` leaves a tensor's largest value at half of the largest code. A quantiser that uses
# under half of that again has a wrong scale, so its rounding excuses no more than a sound one's.
LEAST_USED = 1 / 4
BIAS_BITS = 32  # a bias has the step of its product, whatever its own size


@dataclass(frozen=True)
class Codes:
    """Each stands for `(code - zero) * scale`. `scale` and `zero` broadcast to `codes`."""

    codes: Array
    scale: Array
    zero: Array
    bits: int
    is_signed: bool

    @classmethod
    def on_grid(cls, stored: Array, scale: Array, zero: Array, axis: int, block: int = 0) -> Codes:
        """As DequantizeLinear reads them: with one scale, one along `axis`, or one to a block."""
        bits, is_signed = width_of(stored.dtype.name)
        codes = stored.astype(np.int8) if bits < 8 else stored
        zero = zero.astype(np.int32)
        scale, zero = (_spread(part, codes.shape, axis, block) for part in (scale, zero))
        return cls(codes, scale, zero, bits, is_signed)

    @classmethod
    def in_blocks(
        cls, packed: Array, scale: Array, zero: Array | None, bits: int, block: int, width: int
    ) -> Codes:
        """Rows of `width` values, packed into bytes, with a scale to each `block` of a row."""
        rows = len(packed)
        codes = _unpacked(packed.reshape(rows, -1), bits)[:, :width]
        if zero is None:
            zero = np.array(1 << (bits - 1), np.int32)
        elif zero.dtype == np.uint8:  # a float zero point is not packed
            zero = _unpacked(zero.reshape(rows, -1), bits).astype(np.int32)
        else:
            zero = zero.reshape(rows, -1)
        parts = scale.reshape(rows, -1), zero
        scale, zero = (_spread(part, codes.shape, 1, block) for part in parts)
        return cls(codes, scale, zero, bits, is_signed=False)

    @property
    def kind(self) -> str:
        return f"int{self.bits}" if self.is_signed else f"uint{self.bits}"

    def rearranged(self, rearrange: Callable[[Array], Array]) -> Codes:
        codes, scale, zero = map(rearrange, np.broadcast_arrays(self.codes, self.scale, self.zero))
        return replace(self, codes=codes, scale=scale, zero=zero)

    def floats(self) -> Array:
        wide = np.float64 if self.bits == BIAS_BITS else np.float32
        largest = np.finfo(self.scale.dtype).max
        with np.errstate(over="ignore"):  # a mask's fill is the largest float, give or take an ulp
            values = np.subtract(self.codes, self.zero, dtype=wide) * self.scale
        return np.array(np.clip(values, -largest, largest), self.scale.dtype, order="C")

    def leeway(self) -> Array:
        """How far from each of `floats` a value may have been, and still be rounded to it."""
        step = np.abs(self.scale).astype(np.float32)
        if self.bits != BIAS_BITS:
            peak = float(np.abs(self.floats()).max(initial=0))
            step = np.minimum(step, peak / (LEAST_USED * 2 ** (self.bits - 1)))
        # A symmetric grid has one code fewer above zero than below, so the last takes a step more.
        is_last = self.codes == limits_of(self.bits, self.is_signed)[1]
        return np.asarray(np.where(is_last, step, step / 2), np.float32)


def width_of(dtype: str) -> tuple[int, bool]:
    """The bits of an integer dtype, and whether it has a sign. Raises `ValueError` for another."""
    sign, is_integer, bits = dtype.partition("int")
    if not is_integer:
        raise ValueError(f"it rounds to {dtype}")
    return int(bits), not sign


def limits_of(bits: int, is_signed: bool) -> tuple[int, int]:
    lowest = -(1 << (bits - 1)) if is_signed else 0
    return lowest, lowest + (1 << bits) - 1


def _spread(part: Array, shape: tuple[int, ...], axis: int, block: int) -> Array:
    """A scale or a zero point, in a shape that broadcasts to that of its codes."""
    if part.size == 1:
        return part.reshape(())
    axis %= len(shape)
    if block:
        return np.asarray(part.take(np.arange(shape[axis]) // block, axis))
    return part.reshape([-1 if other == axis else 1 for other in range(len(shape))])


def _unpacked(rows: Array, bits: int) -> Array:
    """The first value of a byte is in its lowest bits."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    return np.asarray((rows[..., None] >> shifts) & ((1 << bits) - 1)).reshape(len(rows), -1)
