"""The rows of a padded batch: where its padding is, and each row by itself."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import backends
from ..core.tensors import Array, Tensor, option_values
from ..core.trees import is_frame, leaves, map_leaves
from ..errors import UsageError, suggest
from ..sides.inputs import Inputs

SIDES = ("right", "left")


def require_side(side: str | None) -> None:
    if side not in (None, *SIDES):
        raise UsageError(f"unknown padding_side={side!r}; {suggest(side, SIDES)}")


@dataclass(frozen=True)
class Batch:
    inputs: Inputs
    size: int
    lengths: tuple[int, ...] = ()
    width: int = 0  # the padded length
    left: bool = False

    @classmethod
    def of(cls, inputs: Inputs, lengths: Any = None, side: str | None = None) -> Batch:
        require_side(side)
        arrays = _arrays(inputs)
        if lengths is None:
            listed = [len(value) for value in _arguments(inputs) if _is_listed(value)]
            return cls(inputs, [*(len(array) for array in arrays), *listed, 0][0])
        counts = _counts(lengths)
        padded = [a for a in arrays if a.ndim > 1 and len(a) == len(counts)]
        widths = [array.shape[1] for array in padded if array.shape[1] >= max(counts)]
        if not widths:
            shapes = ", ".join(str(array.shape) for array in arrays) or "none"
            raise UsageError(
                f"lengths= has {len(counts)} rows of up to {max(counts)}, which fits no input "
                f"tensor (shapes: {shapes}); give one length for each row, counted on axis 1"
            )
        width = max(counts) if max(counts) in widths else widths[0]
        padded = [array for array in padded if array.shape[1] == width]
        real = np.arange(width) < np.array(counts)[:, None]
        left = side == "left" if side else _fit(padded, real[:, ::-1]) > _fit(padded, real)
        return cls(inputs, len(counts), counts, width, left)

    def is_padded(self, row: int) -> bool:
        return bool(self.lengths) and self.lengths[row] < self.width

    def alone(self, row: int) -> Inputs:
        """A batch of one row, without its padding."""

        def cut(data: Array) -> Array:
            data = data[row : row + 1] if data.shape[:1] == (self.size,) else data
            if self.lengths and data.shape[:2] == (1, self.width):
                data = data[:, self._span(self.lengths[row], self.width)]
            return data

        return self._remade([row], cut)

    def picked(self, rows: list[int]) -> Inputs:
        return self._remade(rows, lambda d: d[rows] if d.shape[:1] == (self.size,) else d)

    def columns(self, kept: Array) -> Inputs:
        whole = self.size, len(kept)
        return self._remade(
            [*range(self.size)], lambda d: d[:, kept] if d.shape[:2] == whole else d
        )

    def part(self, whole: Tensor, like: tuple[int, ...], row: int) -> Tensor | None:
        """What of the batch's output is one row's, given that output's shape for the row alone."""
        axes = [i for i, pair in enumerate(zip(whole.shape, like)) if pair == (self.size, 1)]
        if not axes or len(like) != len(whole.shape):
            return None
        cropped = self.is_padded(row)
        index = [self._span(n if cropped else m, m) for n, m in zip(like, whole.shape)]
        index[axes[0]] = slice(row, row + 1)
        return Tensor(whole.data[tuple(index)], whole.dtype)

    def _span(self, length: int, width: int) -> slice:
        return slice(max(width - length, 0), width) if self.left else slice(length)

    def _remade(self, rows: list[int], cut: Callable[[Array], Array]) -> Inputs:
        def of_tensor(path: str, value: Any) -> Any:
            own = backends.of_tensor(value)
            if own is None:
                return value
            tensor = own.export(value)
            return (
                own.adopt(Tensor(cut(tensor.data), tensor.dtype), value) if tensor.shape else value
            )

        def remake(value: Any) -> Any:
            if _is_listed(value) and len(value) == self.size:
                return value.iloc[rows] if is_frame(value) else [value[row] for row in rows]
            return map_leaves(of_tensor, value)

        kwargs = {name: remake(value) for name, value in self.inputs.kwargs.items()}
        return Inputs(tuple(map(remake, self.inputs.args)), kwargs)


def paddings(inputs: Inputs, *, every_row: bool = False) -> Iterator[Array]:
    """Masks of the real positions, from ids or a mask whose rows end in a run of one value."""
    for array in _arrays(inputs):
        if array.ndim != 2 or array.dtype.kind not in "biu" or not array.size:
            continue
        for step in (1, -1):
            view = array[:, ::step]
            for filler in np.unique(view[:, -1]):
                fill = view == filler
                at_the_end = (fill[:, 1:] >= fill[:, :-1]).all()
                # One odd value at a row's end is chance.
                if at_the_end and fill.sum() > 1 and fill[:, -1].all() == every_row:
                    yield ~fill[:, ::step]


def without_padding(inputs: Inputs) -> Inputs | None:
    """The batch with its full rows in place of the padded ones, or else cut to its shortest."""
    batch = Batch.of(inputs)
    padded = np.zeros(batch.size, bool)
    for real in (each for each in paddings(inputs) if len(each) == batch.size):
        padded |= ~real.all(axis=1)
    if padded.any() and not padded.all():
        return batch.picked(np.resize(np.flatnonzero(~padded), batch.size).tolist())
    ragged = (each for each in paddings(inputs, every_row=True) if np.ptp(each.sum(axis=1)))
    kept = next((each.all(axis=0) for each in ragged), None)
    return None if kept is None or not kept.any() else batch.columns(np.asarray(kept))


def _arguments(inputs: Inputs) -> list[Any]:
    return [*inputs.args, *inputs.kwargs.values()]


def _arrays(inputs: Inputs) -> list[Array]:
    tensors = filter(backends.is_tensor, leaves(_arguments(inputs)).values())
    return [each.values() for each in map(backends.export, tensors) if each.shape]


def _is_listed(value: Any) -> bool:
    """Whether this holds one item to a row, as a list of sentences does."""
    return is_frame(value) or (
        isinstance(value, list) and not any(map(backends.is_tensor, leaves(value).values()))
    )


def _counts(lengths: Any) -> tuple[int, ...]:
    values = option_values(lengths, backends.export)
    whole = values.dtype.kind in "iu" or (values.dtype.kind == "f" and (values % 1 == 0).all())
    if values.ndim != 1 or not values.size or not whole or values.min() < 1:
        raise UsageError(
            "lengths= takes one whole number, 1 or more, for each row; from an attention mask, "
            "that is mask.sum(1)"
        )
    return tuple(map(int, values))


def _fit(arrays: list[Array], real: Array) -> int:
    """How well the inputs bear out that their padding is where `real` is false."""
    score = 0
    for array in arrays:
        fill = array[~real]
        if fill.size and (fill == fill.flat[0]).all():
            score += 1 + int(not fill.flat[0]) + int((array[real] != fill.flat[0]).all())
    return score
