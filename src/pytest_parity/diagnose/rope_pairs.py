"""The rotations in a segment. However one is written, it keeps the length of every head."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..backends.programs import Op, Program
from ..core.tensors import Array

HALVES, PAIRS = "the two halves of each head", "neighbouring pairs"
# Lengths are kept to within this, even by tables in 16 bits.
KEPT = 1e-2


@dataclass(frozen=True, eq=False)
class Rotation:
    op: Op
    before: Array
    after: Array

    def planes(self, style: str) -> tuple[Array, Array]:
        return _as_complex(self.before, style), _as_complex(self.after, style)

    def fits(self, style: str) -> bool:
        before, after = map(np.abs, self.planes(style))
        return bool(np.abs(before - after).max() <= KEPT * before.max())

    def turns(self, style: str) -> Array:
        """The unit number by which each plane was multiplied."""
        before, after = self.planes(style)
        return np.asarray(np.exp(1j * np.angle(after * before.conj())))

    def turned(self, style: str, turns: Array) -> Array:
        return turned(self.before, style, turns)


def turned(array: Array, style: str, turns: Array) -> Array:
    planes = _as_complex(array, style) * turns
    if style == HALVES:
        return np.concatenate([planes.real, planes.imag], axis=-1)
    return np.stack([planes.real, planes.imag], axis=-1).reshape(array.shape)


def turns_at(positions: Array, frequencies: Array) -> Array:
    # In float32, as references take them: at a late position, that rounding is felt.
    angles = positions.astype(np.float32) * frequencies.astype(np.float32)
    return np.asarray(np.exp(1j * angles.astype(np.float64)))


def _as_complex(array: Array, style: str) -> Array:
    real, imag = (
        np.split(array, 2, axis=-1) if style == HALVES else (array[..., ::2], array[..., 1::2])
    )
    return np.asarray(real + 1j * imag.astype(np.float64))


def rotations_in(program: Program) -> list[Rotation]:
    found: list[Rotation] = []
    for op in program.named("add", "sub", "cat", "flatten", "reshape", "view", "setitem"):
        shape = op.shape or ()
        if len(shape) < 3 or shape[-1] % 2 or "float" not in op.dtype:
            continue
        ancestry = op.ancestry()[:-1]
        # At position 0 a turn changes nothing, so each half of it passes for one as well.
        inner = [rotation for rotation in found if rotation.op in ancestry]
        if inner and any(2 * each.before.shape[-1] != shape[-1] for each in inner):
            continue
        products = [each for each in ancestry if each.name == "mul"]
        for source in (each for each in ancestry if each.shape == shape and "float" in each.dtype):
            if any(source in product.ancestry()[:-1] for product in products):
                rotation = Rotation(op, program.value(source), program.value(op))
                if rotation.fits(HALVES) or rotation.fits(PAIRS):
                    found = [each for each in found if each not in inner] + [rotation]
                    break
    return found
