"""Masks: true means compare, and a mask covers a tensor's leading axes."""

from __future__ import annotations

from typing import Any, Callable, Mapping

import numpy as np

from ..errors import UsageError, suggest
from .leaves import matches
from .tensors import Array, Tensor, option_values
from .thresholds import SENTINEL


class Masks:
    """The user's `mask=`: one mask, a dict of them by output path, or a function of the output."""

    def __init__(self, mask: Any, output: Any, paths: list[str], export: Callable[[Any], Tensor]):
        mask = mask(output) if callable(mask) else mask
        by_path = mask if isinstance(mask, Mapping) else {"*": mask}
        self._shared = not isinstance(mask, Mapping) and len(paths) > 1
        self._paths = paths
        self._masks = {
            str(glob): None if value is None else _as_boolean(value, export)
            for glob, value in by_path.items()
        }
        for glob in self._masks:
            if paths and not any(matches(path, [glob]) for path in paths):
                raise UsageError(
                    f"mask= names {glob!r}, which is no output; {suggest(glob, paths)}"
                )

    def _example(self, unfit: str) -> str:
        return next((path for path in self._paths if path != unfit), unfit)

    def _for_path(self, path: str) -> Array | None:
        """The mask under that very path, or else under the longest glob that names it."""
        if path in self._masks:
            return self._masks[path]
        globs = [glob for glob in self._masks if matches(path, [glob])]
        return self._masks[max(globs, key=len)] if globs else None

    def over(self, path: str, shape: tuple[int, ...]) -> Array | None:
        mask = self._for_path(path)
        if mask is None or mask.shape == shape[: mask.ndim]:
            return mask
        if self._shared:
            example = f"mask={{{self._example(path)!r}: mask}}"
            remedy = f"name the outputs that it is for, as in {example}"
        else:
            remedy = "reshape the mask, or transpose the outputs"
        output = repr(path) if path else "the output"
        raise UsageError(
            f"a mask of shape {mask.shape} does not fit {output} of shape {shape}. "
            f"A mask covers the leading axes and is never resampled: {remedy}"
        )


def _as_boolean(mask: Any, export: Callable[[Any], Tensor]) -> Array:
    values = option_values(mask, export)
    if values.dtype.kind not in "biuf" or not ((values == 0) | (values == 1)).all():
        raise UsageError(
            "a mask holds only True and False, or 1 and 0, with True for what to compare; "
            "turn lengths or an additive mask into that form"
        )
    return values.astype(bool)


def select(tensor: Tensor, mask: Array | None) -> Tensor:
    """The rows that a mask keeps, stacked on one axis."""
    return tensor if mask is None else tensor.rows(mask)


def locate(flat: int, kept: tuple[int, ...], mask: Array | None) -> tuple[int, ...]:
    """The index in the whole tensor of an element of what `select` returned."""
    index = np.unravel_index(flat, kept) if kept else ()
    if mask is not None:
        index = (*np.argwhere(mask)[index[0]], *index[1:])
    return tuple(int(position) for position in index)


def visible(values: Array) -> Array | None:
    """Of a mask, be it true and false, ones and zeros, or zeros and a fill: where it is set."""
    if values.dtype == bool:
        return values
    zero = values == 0
    if zero.all() or not zero.any():
        return None
    non_zero = values[~zero]
    if (non_zero == 1).all():
        return np.asarray(~zero)
    is_additive = (non_zero <= -SENTINEL).all()
    return np.asarray(zero) if is_additive else None
