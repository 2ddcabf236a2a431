"""The rows of a padded batch: where its padding is, and each row by itself."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ... import backends
from ...core.tensors import Array, Tensor, option_values
from ...core.trees import is_frame, leaves, map_leaves
from ...errors import UsageError, suggest
from ...sides.inputs import Inputs

PADDING_SIDES = ("right", "left")


def require_side(side: str | None) -> None:
    if side is not None and side not in PADDING_SIDES:
        raise UsageError(f"unknown padding_side={side!r}; {suggest(side, PADDING_SIDES)}")


@dataclass(frozen=True)
class Batch:
    """Inputs with their rows on axis 0, and their positions on axis 1."""

    inputs: Inputs
    size: int  # the number of rows
    lengths: tuple[int, ...] = ()  # of each row without its padding, if the user gave them
    width: int = 0  # the padded length
    pads_on_the_left: bool = False

    @classmethod
    def of(cls, inputs: Inputs, lengths: Any = None, side: str | None = None) -> Batch:
        require_side(side)
        if lengths is None:
            return cls(inputs, _count_rows(inputs))
        arrays = _arrays(inputs)
        lengths = _checked_lengths(lengths)
        width = _padded_width(arrays, lengths)
        if side is None:
            side = _likelier_padding_side(arrays, lengths, width)
        return cls(inputs, len(lengths), lengths, width, pads_on_the_left=side == "left")

    def is_padded(self, row: int) -> bool:
        return bool(self.lengths) and self.lengths[row] < self.width

    def alone(self, row: int) -> Inputs:
        """A batch of one row, without its padding."""

        def cut(data: Array) -> Array:
            if self._has_rows(data):
                data = data[row : row + 1]
            if self.lengths and data.shape[:2] == (1, self.width):
                data = data[:, self._real_span(self.lengths[row], self.width)]
            return data

        return self._remade([row], cut)

    def with_rows(self, rows: list[int]) -> Inputs:
        def cut(data: Array) -> Array:
            return data[rows] if self._has_rows(data) else data

        return self._remade(rows, cut)

    def with_positions(self, kept: Array) -> Inputs:
        """`kept` is a mask over axis 1."""

        def cut(data: Array) -> Array:
            has_positions = data.shape[:2] == (self.size, len(kept))
            return data[:, kept] if has_positions else data

        return self._remade(list(range(self.size)), cut)

    def part(self, whole: Tensor, shape_alone: tuple[int, ...], row: int) -> Tensor | None:
        """One row's part of the batch's output, given the shape of that output for the row alone.

        None if the output has no axis for the rows, as a loss has none.
        """
        row_axis = self._row_axis(whole.shape, shape_alone)
        if row_axis is None:
            return None
        # A row with no padding is not cropped, so that another shape shows as a difference.
        kept_shape = shape_alone if self.is_padded(row) else whole.shape
        index = [self._real_span(kept, size) for kept, size in zip(kept_shape, whole.shape)]
        index[row_axis] = slice(row, row + 1)
        return Tensor(whole.data[tuple(index)], whole.dtype)

    def _row_axis(self, shape: tuple[int, ...], shape_alone: tuple[int, ...]) -> int | None:
        """In a time-major output, this is not axis 0."""
        if len(shape) != len(shape_alone):
            return None
        for axis, size in enumerate(shape):
            if size == self.size and shape_alone[axis] == 1:
                return axis
        return None

    def _has_rows(self, data: Array) -> bool:
        return data.ndim > 0 and len(data) == self.size

    def _real_span(self, length: int, width: int) -> slice:
        if self.pads_on_the_left:
            return slice(max(width - length, 0), width)
        return slice(length)

    def _remade(self, rows: list[int], cut: Callable[[Array], Array]) -> Inputs:
        """The inputs with these rows of each list or table, and with `cut` done to each tensor."""

        def cut_leaf(path: str, value: Any) -> Any:
            adapter = backends.of_tensor(value)
            if adapter is None:
                return value
            tensor = adapter.export(value)
            if not tensor.shape:
                return value
            return adapter.adopt(Tensor(cut(tensor.data), tensor.dtype), value)

        def cut_argument(value: Any) -> Any:
            if not _has_an_item_per_row(value) or len(value) != self.size:
                return map_leaves(cut_leaf, value)
            if is_frame(value):
                return value.iloc[rows]
            return [value[row] for row in rows]

        args = tuple(cut_argument(value) for value in self.inputs.args)
        kwargs = {name: cut_argument(value) for name, value in self.inputs.kwargs.items()}
        return Inputs(args, kwargs)


def paddings(inputs: Inputs, *, every_row: bool = False) -> Iterator[Array]:
    """Masks of the real positions, from ids or a mask whose rows end in a run of one value.

    With `every_row`, those in which each row has padding. Without, those in which one has none.
    """
    for array in _arrays(inputs):
        may_be_ids_or_mask = array.ndim == 2 and array.dtype.kind in "biu" and array.size > 0
        if not may_be_ids_or_mask:
            continue
        yield from _right_paddings(array, every_row)
        for mirrored in _right_paddings(array[:, ::-1], every_row):
            yield mirrored[:, ::-1]


def _right_paddings(array: Array, every_row: bool) -> Iterator[Array]:
    for filler in np.unique(array[:, -1]):
        is_fill = array == filler
        is_only_at_the_end = (is_fill[:, 1:] >= is_fill[:, :-1]).all()
        is_chance = is_fill.sum() <= 1  # every row ends in some value
        is_in_every_row = is_fill[:, -1].all()
        if is_only_at_the_end and not is_chance and is_in_every_row == every_row:
            yield ~is_fill


def without_padding(inputs: Inputs) -> Inputs | None:
    """The batch with its full rows in place of the padded ones, or else cut to its shortest row."""
    batch = Batch.of(inputs)
    is_padded = np.zeros(batch.size, bool)
    for real in paddings(inputs):
        if len(real) == batch.size:
            is_padded |= ~real.all(axis=1)
    if is_padded.any() and not is_padded.all():
        full_rows = np.flatnonzero(~is_padded)
        return batch.with_rows(np.resize(full_rows, batch.size).tolist())
    kept = _positions_real_in_every_row(inputs)
    if kept is None or not kept.any():
        return None
    return batch.with_positions(kept)


def _positions_real_in_every_row(inputs: Inputs) -> Array | None:
    for real in paddings(inputs, every_row=True):
        lengths = real.sum(axis=1)
        if lengths.min() < lengths.max():  # what every row ends in alike need not be padding
            return np.asarray(real.all(axis=0))
    return None


def _arguments(inputs: Inputs) -> list[Any]:
    return [*inputs.args, *inputs.kwargs.values()]


def _arrays(inputs: Inputs) -> list[Array]:
    """The tensors among the inputs, but for scalars."""
    return [tensor.values() for tensor in inputs.tensors() if tensor.shape]


def _has_an_item_per_row(value: Any) -> bool:
    """As a table has, or a list of sentences."""
    if is_frame(value):
        return True
    if not isinstance(value, list):
        return False
    return not any(backends.is_tensor(leaf) for leaf in leaves(value).values())


def _count_rows(inputs: Inputs) -> int:
    """By the first tensor, or else by the first list or table."""
    arrays = _arrays(inputs)
    if arrays:
        return len(arrays[0])
    for value in _arguments(inputs):
        if _has_an_item_per_row(value):
            return len(value)
    return 0


def _checked_lengths(lengths: Any) -> tuple[int, ...]:
    values = option_values(lengths, backends.export)
    is_a_list = values.ndim == 1 and values.size > 0
    if not is_a_list or not _are_whole_numbers(values) or values.min() < 1:
        raise UsageError(
            "lengths= takes one whole number, 1 or more, for each row; from an attention mask, "
            "that is mask.sum(1)"
        )
    return tuple(int(length) for length in values)


def _are_whole_numbers(values: Array) -> bool:
    if values.dtype.kind == "f":  # the sum of a mask of floats
        return bool((values % 1 == 0).all())
    return values.dtype.kind in "iu"


def _padded_width(arrays: list[Array], lengths: tuple[int, ...]) -> int:
    """The longest row's length if an input has that width, or else the first that is wider."""
    longest = max(lengths)
    batched = [array for array in arrays if array.ndim > 1 and len(array) == len(lengths)]
    widths = [array.shape[1] for array in batched if array.shape[1] >= longest]
    if not widths:
        shapes = ", ".join(str(array.shape) for array in arrays) or "none"
        raise UsageError(
            f"lengths= has {len(lengths)} rows of up to {longest}, which fits no input "
            f"tensor (shapes: {shapes}); give one length for each row, counted on axis 1"
        )
    return longest if longest in widths else widths[0]


def _likelier_padding_side(arrays: list[Array], lengths: tuple[int, ...], width: int) -> str:
    """The right, unless the inputs' values speak more for the left."""
    padded = [array for array in arrays if array.shape[:2] == (len(lengths), width)]
    real_if_right = np.arange(width) < np.array(lengths)[:, None]
    real_if_left = real_if_right[:, ::-1]
    for_right = sum(_signs_of_padding(array, real_if_right) for array in padded)
    for_left = sum(_signs_of_padding(array, real_if_left) for array in padded)
    return "left" if for_left > for_right else "right"


def _signs_of_padding(array: Array, real: Array) -> int:
    """How many signs this input gives, from 0 to 3, that it is padded where `real` is false."""
    fill = array[~real]
    if not fill.size or not (fill == fill.flat[0]).all():
        return 0
    filler = fill.flat[0]
    signs = 1
    # A mask may be constant at both ends of its rows. Its padding is then the end with zeros.
    if not filler:
        signs += 1
    if (array[real] != filler).all():
        signs += 1
    return signs
