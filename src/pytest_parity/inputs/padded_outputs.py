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
    rows, length = real.shape
    masks = {}
    for path, shape in shapes.items():
        unlike = (other or {}).get(path, ())
        if len(unlike) == len(shape):
            along = [axis for axis, size in enumerate(shape) if size != unlike[axis]]
        else:
            first = int(shape[:1] == (rows,))
            along = [axis for axis, size in enumerate(shape) if size == length and axis >= first][
                :1
            ]
        batch = next((a for a, size in enumerate(shape) if size == rows and a not in along), None)
        if batch is None or not along:
            continue
        mask = np.ones(shape[: max(batch, *along) + 1], bool)
        for axis in along:
            np.moveaxis(mask, (batch, axis), (-2, -1))[...] &= _frames(real, shape[axis])
        masks[path] = mask
    return masks


def _frames(real: Array, frames: int) -> Array:
    """Libraries round a row's count of frames in their own ways, so its last one is left out."""
    length = real.shape[1]
    if frames == length:
        return real
    counts = np.where(real.all(axis=1), frames, real.sum(axis=1) * frames // length - 1)
    kept = np.arange(frames) < counts[:, None]
    return np.where(real[:, :1], kept, kept[:, ::-1])
