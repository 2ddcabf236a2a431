"""The rotations in a segment. However one is written, it keeps the length of every head."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..backends.programs import Op, Program
from ..core.tensors import Array
from .calls import is_float, shape_of

# The two styles: which channels make a plane. The names are those of the messages.
HALVES, PAIRS = "the two halves of each head", "neighbouring pairs"
# Lengths are kept to within this, even by tables in 16 bits.
KEPT = 1e-2
# The calls in which a rotation may end.
_LAST_CALLS = ("add", "sub", "cat", "flatten", "reshape", "view", "setitem")
# From a tensor to its rotation, with the calls that make the angles. A recurrence has far more.
MAX_CALLS = 200


@dataclass(frozen=True, eq=False)
class Rotation:
    op: Op
    before: Array
    after: Array

    def planes(self, style: str) -> tuple[Array, Array]:
        return _as_complex(self.before, style), _as_complex(self.after, style)

    def fits(self, style: str) -> bool:
        """Whether every plane of this style has kept its length."""
        before, after = map(np.abs, self.planes(style))
        return bool(np.abs(before - after).max() <= KEPT * before.max())

    def turns(self, style: str) -> Array:
        """The unit number by which each plane was multiplied."""
        before, after = self.planes(style)
        return np.asarray(np.exp(1j * np.angle(after * before.conj())))

    def turned(self, style: str, turns: Array) -> Array:
        """What it would have given in this style, and with these turns."""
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
    """One number for each plane of two channels."""
    if style == HALVES:
        real, imag = np.split(array, 2, axis=-1)
    else:
        real, imag = array[..., ::2], array[..., 1::2]
    return np.asarray(real + 1j * imag.astype(np.float64))


def rotations_in(program: Program) -> list[Rotation]:
    rotations: list[Rotation] = []
    for op in filter(_may_hold_heads, program.named(*_LAST_CALLS)):
        earlier = op.ancestry()[:-1]
        inner = [rotation for rotation in rotations if rotation.op in earlier]
        # At position 0 a turn changes nothing, so each half of it passes for one as well. The whole
        # then takes their place. What follows any other rotation only moves its result about.
        if any(2 * half.before.shape[-1] != shape_of(op)[-1] for half in inner):
            continue
        if whole := _rotation_ending_in(program, op, earlier):
            rotations = [rotation for rotation in rotations if rotation not in inner]
            rotations.append(whole)
    return rotations


def _may_hold_heads(op: Op) -> bool:
    shape = shape_of(op)
    return len(shape) >= 3 and shape[-1] % 2 == 0 and is_float(op)


def _rotation_ending_in(program: Program, op: Op, earlier: list[Op]) -> Rotation | None:
    """From the first tensor of its shape that is multiplied on the way, and keeps its lengths."""
    multiplied: set[Op] = set()
    for later in reversed(earlier):
        if later.name == "mul" or later in multiplied:
            multiplied.update(later.inputs)
    for source in earlier[-MAX_CALLS:]:
        if source in multiplied and source.shape == op.shape and is_float(source):
            rotation = Rotation(op, program.value(source), program.value(op))
            if rotation.fits(HALVES) or rotation.fits(PAIRS):
                return rotation
    return None
