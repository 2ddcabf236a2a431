"""Which positions of a padded batch's outputs are real."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from ..core.tensors import Array

Shapes = Mapping[str, tuple[int, ...]]


def real_positions(shapes: Shapes, real: Array, other: Shapes | None) -> dict[str, Array]:
    """A mask for each output that has rows and positions.

    `other` has the outputs' shapes for as many rows of another length, if the model takes one.
    """
    at_another_length = other or {}
    masks = {}
    for path, shape in shapes.items():
        position_axes = _position_axes(shape, at_another_length.get(path, ()), real)
        batch_axis = _batch_axis(shape, len(real), position_axes)
        if position_axes and batch_axis is not None:
            masks[path] = _mask(shape, batch_axis, position_axes, real)
    return masks


def _position_axes(
    shape: tuple[int, ...], at_another_length: tuple[int, ...], real: Array
) -> list[int]:
    """Those that change with the input's length, or else the first one that is as long."""
    if len(at_another_length) == len(shape):
        return [axis for axis, size in enumerate(shape) if size != at_another_length[axis]]
    rows, length = real.shape
    first = 1 if shape[:1] == (rows,) else 0
    as_long = [axis for axis in range(first, len(shape)) if shape[axis] == length]
    return as_long[:1]


def _batch_axis(shape: tuple[int, ...], rows: int, position_axes: list[int]) -> int | None:
    for axis, size in enumerate(shape):
        if size == rows and axis not in position_axes:
            return axis
    return None


def _mask(shape: tuple[int, ...], batch_axis: int, position_axes: list[int], real: Array) -> Array:
    last_axis = max(batch_axis, *position_axes)
    mask = np.ones(shape[: last_axis + 1], bool)
    for axis in position_axes:
        by_row_and_position = np.moveaxis(mask, (batch_axis, axis), (-2, -1))
        by_row_and_position &= _frames(real, shape[axis])
    return mask


def _frames(real: Array, frames: int) -> Array:
    """Libraries round a row's count of frames in their own ways, so its last one is left out."""
    length = real.shape[1]
    if frames == length:
        return real
    counts = np.where(real.all(axis=1), frames, real.sum(axis=1) * frames // length - 1)
    kept = np.arange(frames) < counts[:, None]
    starts_real = real[:, :1]  # or else the row is padded on the left
    return np.where(starts_real, kept, kept[:, ::-1])
