"""A change to the given input as plain data, and the input that it makes."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any, Literal

import numpy as np

from .. import backends
from ..core.tensors import Array, Tensor
from ..core.trees import map_leaves
from ..phrases import count, listed
from ..sides.inputs import Inputs
from .fields import COMPANIONS, FLOATS, IDS, Axis, Field, Given

# Tokenizers keep their special tokens below this id.
FIRST_PLAIN_ID = 4
# The share of a padded batch's rows that is real, in turn.
REAL_SHARES = (1, 2 / 3, 1 / 4)
# The gain of every other row of an uneven batch.
QUIET = 1e-5
# Each new row of floats has this much less gain than the one before, so that no two are alike.
FADE = 0.8


def plain_ids(size: int, reserved: Sequence[int]) -> Array:
    """The ids of a vocabulary that are no special tokens. A tiny one is taken to have none."""
    lowest = FIRST_PLAIN_ID if size > 2 * FIRST_PLAIN_ID else 0
    return np.setdiff1d(np.arange(lowest, size), reserved)


@dataclass(frozen=True)
class Vocabulary:
    size: int
    pads: tuple[int, ...] = ()
    ends: tuple[int, ...] = ()  # a row that ends in one of these still does at another length
    special: tuple[int, ...] = ()  # the others that a config names
    differing: tuple[int, ...] = ()  # the ids whose embeddings differ, the worst first


@dataclass(frozen=True)
class Padding:
    axis: Axis
    side: Literal["right", "left"]
    filler: int
    amount: int | None = None  # of the second row alone; by default, much of all but the first

    def __str__(self) -> str:
        role = self.axis.main.role
        text = f"padded on the {self.side}"
        if self.amount:
            text += f" by {self.amount}"
        if role in IDS:
            text += f" with id {self.filler}"
        return f"its target {text}" if role == "target" else text


@dataclass(frozen=True)
class Variation:
    rows: int = 1
    sizes: tuple[tuple[Axis, int], ...] = ()
    padding: Padding | None = None
    draw: int = 0  # other than 0, the values are drawn anew
    ids: tuple[tuple[Field, tuple[int, ...]], ...] = ()  # put in, after the first token
    segments: bool = False
    scale: float = 1.0
    shift: float = 0.0
    silent: bool = False  # floats are zero in the second half of each row
    uneven: bool = False  # and in every other row, far smaller
    numbers: float = 1.0  # a factor for the lone numbers, such as timesteps and labels
    why: str = field(default="", compare=False)
    given_rows: int = field(default=1, compare=False)  # so many go without saying

    def size(self, axis: Axis) -> int:
        return dict(self.sizes).get(axis, axis.size)

    def resized(self, axis: Axis, size: int) -> Variation:
        return replace(self, sizes=tuple({**dict(self.sizes), axis: size}.items()), why="")

    def only_length(self) -> tuple[int, str] | None:
        """With its unit, if one axis was resized and nothing else needs saying."""
        plain = Variation(self.rows, self.sizes)
        if self != plain or len(self.sizes) != 1 or self.rows not in (1, self.given_rows):
            return None
        axis, size = self.sizes[0]
        return size, f"{axis.unit}s {axis.label}".strip()

    def real(self) -> Array | None:
        """By row and position along the padded axis."""
        if self.padding is None:
            return None
        size, amount = self.size(self.padding.axis), self.padding.amount
        if amount is None:
            lengths = np.resize([max(1, int(size * share)) for share in REAL_SHARES], self.rows)
        else:
            lengths = np.resize([size, max(1, size - amount)], self.rows)
        real: Array = np.arange(size) < lengths[:, None]
        return real[:, ::-1] if self.padding.side == "left" else real

    def __str__(self) -> str:
        changes = [*self._changes_of_shape(), *self._changes_of_values()]
        text = ", ".join(changes) or count(self.rows, "row")
        return f"{text} ({self.why})" if self.why else text

    def _changes_of_shape(self) -> Iterator[str]:
        if self.rows not in (1, self.given_rows):
            yield count(self.rows, "row")
        for axis, size in self.sizes:
            yield f"{count(size, axis.unit)} {axis.label}".strip()
        if self.padding:
            yield str(self.padding)

    def _changes_of_values(self) -> Iterator[str]:
        if self.draw:
            yield "other values"
        if self.segments:
            yield "two segments"
        for _, ids in self.ids:
            noun = "ids" if len(ids) > 1 else "id"
            yield f"the {noun} {listed(list(map(str, ids)), 3)}"
        if self.scale == 0:
            yield "all zeros"
        elif self.scale != 1:
            yield f"its values times {Fraction(self.scale)}"
        if self.silent:
            yield "zeros in its second half"
        if self.uneven:
            yield "one far quieter"
        if self.numbers != 1:
            yield f"its lone numbers times {self.numbers:g}"
        if self.shift:
            yield f"its values moved by {self.shift:.2g}"


@dataclass(frozen=True)
class Maker:
    """A shorter row is the start of a longer one, so that an input can be shrunk."""

    given: Given
    vocabularies: Mapping[Field, Vocabulary]
    seed: int = 0

    def inputs(self, variation: Variation) -> Inputs:
        fields = {field.path: field for field in self.given.fields}
        made: dict[int, Any] = {}  # one tensor given twice stays one

        def remake(path: str, value: Any) -> Any:
            adapter = backends.of_tensor(value)
            if adapter and path in fields and id(value) not in made:
                made[id(value)] = adapter.adopt(self._tensor(fields[path], variation), value)
            return made.get(id(value), value)

        return Inputs(*map_leaves(remake, (self.given.inputs.args, self.given.inputs.kwargs)))

    def _tensor(self, field: Field, variation: Variation) -> Tensor:
        if self.given.is_batched(field):
            rows = [_RowMaker(self, field, variation, row).make() for row in range(variation.rows)]
            values = np.stack(rows)
        else:
            values = _RowMaker(self, field, variation, 0).make()
        return Tensor.of(np.array(values, field.values.dtype, order="C"), field.dtype)


class _RowMaker:
    """Makes one row of one field. A field with no batch axis is one row, and is never padded."""

    def __init__(self, maker: Maker, field: Field, variation: Variation, row: int) -> None:
        self.maker, self.given = maker, maker.given
        self.field, self.variation, self.row = field, variation, row
        self.is_batched = self.given.is_batched(field)
        # A row past the given ones would only repeat one of them, so it gets new values too.
        self.is_new = bool(variation.draw) or row >= max(self.given.rows, 1)

    def make(self) -> Array:
        field, given = self.field, self.given
        values = self._given_row(field.values)
        if field in given.lone_numbers():
            return np.asarray(values * self.variation.numbers)
        for axis in given.axes:
            if field in given.lengths_of(axis):
                return np.full_like(values, self._real_length(axis))
        axes = [axis for axis in given.axes if field in axis.places]
        for axis in axes:
            values = self._resized(values, axis, is_last=axis is axes[-1])
        return values

    def _given_row(self, values: Array) -> Array:
        return values[self.row % self.given.rows] if self.is_batched else values

    def _padding(self, axis: Axis) -> Padding | None:
        """Beside the field that leads the axis, only its masks, lengths and the like are padded."""
        padding = self.variation.padding
        if padding is None or padding.axis is not axis or not self.is_batched:
            return None
        is_padded = self.field is axis.main or self.field.role in (*COMPANIONS, "lengths")
        return padding if is_padded else None

    def _real_length(self, axis: Axis) -> int:
        real = self.variation.real()
        if real is None or self._padding(axis) is None:
            return self.variation.size(axis)
        return int(real[self.row].sum())

    def _resized(self, values: Array, axis: Axis, *, is_last: bool) -> Array:
        """Takes out the given padding, stretches or cuts the rest, and pads that anew."""
        along = axis.places[self.field]
        if self.is_batched:
            along -= 1
            if axis.real is not None:
                values = values.compress(self._given_row(axis.real), along)
        values = self._stretched(values, along, self._real_length(axis))
        if self.field.role in FLOATS and is_last:  # an image is changed once, not for each axis
            values = self._changed_floats(values, along)
        if padding := self._padding(axis):
            values = self._padded(values, along, padding)
        return values

    def _stretched(self, values: Array, along: int, size: int) -> Array:
        role = self.field.role
        if role in IDS and values.ndim == 1:
            return self._tokens(values, size)
        if role in COMPANIONS:
            shape = (*values.shape[:along], size, *values.shape[along + 1 :])
            return np.broadcast_to(self._companion(values, size), shape)
        # Going there and back again leaves no jump in a sound or an image.
        length = values.shape[along]
        there_and_back = np.r_[:length, length - 1 : -1 : -1]
        start = length // 3 * self.row if self.is_new else 0
        indices = there_and_back[(start + np.arange(size)) % (2 * length)]
        return np.asarray(values.take(indices, along))

    def _companion(self, values: Array, size: int) -> Array:
        """Its value at each real position."""
        role = self.field.role
        if role == "positions":
            return np.asarray(values.min() + np.arange(size))
        if role == "types" and self.variation.segments:
            return np.arange(size) >= size // 2
        return np.ones(size, bool) if role == "mask" else np.zeros(size, bool)

    def _tokens(self, given: Array, size: int) -> Array:
        """The given ones, then drawn ones. Even a new row keeps its first token and its end."""
        vocabulary = self.maker.vocabularies[self.field]
        has_end = len(given) > 1 and given[-1] in vocabulary.ends
        kept = given[:-1] if has_end else given
        if self.is_new:
            kept = given[:1]
        plain = plain_ids(vocabulary.size, vocabulary.pads + vocabulary.ends)
        drawn = self._random().choice(plain if plain.size else given, size)
        tokens = np.concatenate([kept, drawn[len(kept) :]])[:size]
        if has_end and size > 1:
            tokens[-1] = given[-1]

        room = tokens[1:] if size > 1 else tokens
        ids = dict(self.variation.ids).get(self.field, ())[: len(room)]
        room[: len(ids)] = ids
        return tokens

    def _changed_floats(self, values: Array, along: int) -> Array:
        variation = self.variation
        # Another part of a constant row would be no new row.
        if variation.draw or (self.is_new and not values.std()):
            values = self._random().normal(values.mean(), values.std() or 1, values.shape)
        changed = values * self._gain() * variation.scale + variation.shift
        if variation.silent:
            np.moveaxis(changed, along, 0)[changed.shape[along] // 2 :] = 0
        if self.field.dtype == "uint8":
            changed = changed.clip(0, 255)
        return np.asarray(changed)

    def _gain(self) -> float:
        if self.variation.uneven:
            return QUIET if self.row % 2 else 1.0
        return FADE**self.row if self.is_new else 1

    def _padded(self, values: Array, along: int, padding: Padding) -> Array:
        missing = self.variation.size(padding.axis) - values.shape[along]
        widths = [(0, 0)] * values.ndim
        widths[along] = (missing, 0) if padding.side == "left" else (0, missing)
        return np.pad(values, widths, constant_values=self._filler(padding))

    def _filler(self, padding: Padding) -> int:
        if self.field.role in IDS:
            return padding.filler
        return 1 if self.field.role == "padding" else 0

    def _random(self) -> np.random.Generator:
        field_number = zlib.crc32(self.field.path.encode())
        return np.random.default_rng([self.maker.seed, self.variation.draw, self.row, field_number])
