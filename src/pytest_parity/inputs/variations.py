"""A change to the given input as plain data, and the input that it makes."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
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
QUIET = 1e-5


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
        parts = [count(self.rows, "row")] * (self.rows not in (1, self.given_rows))
        parts += [f"{count(size, axis.unit)} {axis.label}".strip() for axis, size in self.sizes]
        if self.padding:
            by = f" by {self.padding.amount}" * bool(self.padding.amount)
            filler = f" with id {self.padding.filler}" * (self.padding.axis.main.role in IDS)
            which = "its target " * (self.padding.axis.main.role == "target")
            parts.append(f"{which}padded on the {self.padding.side}{by}{filler}")
        parts += ["other values"] * bool(self.draw) + ["two segments"] * self.segments
        for _, ids in self.ids:
            parts.append(f"the id{'s' * (len(ids) > 1)} {listed(list(map(str, ids)), 3)}")
        parts += [f"its values times {Fraction(self.scale)}" if self.scale else "all zeros"] * (
            self.scale != 1
        )
        parts += ["zeros in its second half"] * self.silent + ["one far quieter"] * self.uneven
        parts += [f"its lone numbers times {self.numbers:g}"] * (self.numbers != 1)
        parts += [f"its values moved by {self.shift:.2g}"] * bool(self.shift)
        return (", ".join(parts) or count(self.rows, "row")) + f" ({self.why})" * bool(self.why)


@dataclass(frozen=True)
class Maker:
    """A shorter row is the start of a longer one, so that an input can be shrunk."""

    given: Given
    vocabularies: Mapping[Field, Vocabulary]
    seed: int = 0

    def inputs(self, variation: Variation) -> Inputs:
        fields = {each.path: each for each in self.given.fields}
        made: dict[int, Any] = {}  # one tensor given twice stays one

        def remake(path: str, value: Any) -> Any:
            adapter = backends.of_tensor(value)
            if adapter and path in fields and id(value) not in made:
                values = np.array(self._values(fields[path], variation), order="C")
                tensor = Tensor.of(values.astype(fields[path].values.dtype), fields[path].dtype)
                made[id(value)] = adapter.adopt(tensor, value)
            return made.get(id(value), value)

        return Inputs(*map_leaves(remake, (self.given.inputs.args, self.given.inputs.kwargs)))

    def _values(self, field: Field, variation: Variation) -> Array:
        if not self.given.is_batched(field):
            return self._row(field, variation, None)
        return np.stack([self._row(field, variation, row) for row in range(variation.rows)])

    def _row(self, field: Field, variation: Variation, row: int | None) -> Array:
        """With no batch axis, `row` is None."""
        values = field.values if row is None else field.values[row % self.given.rows]
        if field in self.given.lone_numbers():
            return np.asarray(values * variation.numbers)
        padding, real = variation.padding, variation.real()
        length = None if real is None else int(real[row or 0].sum())
        for axis in self.given.axes:
            padded = padding if padding and padding.axis is axis and row is not None else None
            size = variation.size(axis)
            if field in self.given.lengths_of(axis):
                return np.full_like(values, length if padded else size)
            if field not in axis.places:
                continue
            along = axis.places[field] - (row is not None)
            if axis.real is not None and row is not None:
                values = values.compress(axis.real[row % self.given.rows], along)
            padded = padded if field is axis.main or field.role in COMPANIONS else None
            kept = length if padded and length else size
            values = self._stretched(field, values, along, kept, variation, row or 0)
            if padded:
                filler = padded.filler if field.role in IDS else field.role == "padding"
                widths = [(0, 0)] * values.ndim
                widths[along] = (size - kept, 0) if padded.side == "left" else (0, size - kept)
                values = np.pad(values, widths, constant_values=filler)
        return values

    def _stretched(
        self, field: Field, values: Array, along: int, size: int, variation: Variation, row: int
    ) -> Array:
        random = np.random.default_rng([self.seed, variation.draw, row, _number(field)])
        fresh = bool(variation.draw) or row >= max(self.given.rows, 1)
        if field.role in IDS and values.ndim == 1:
            return self._tokens(field, values, size, fresh, random, variation)
        shape = (*values.shape[:along], size, *values.shape[along + 1 :])
        if field.role == "positions":
            return np.broadcast_to(values.min() + np.arange(size), shape)
        if field.role in COMPANIONS:
            second = field.role == "types" and variation.segments
            return np.broadcast_to(
                np.arange(size) >= size // 2 if second else field.role == "mask", shape
            )
        last = [axis for axis in self.given.axes if field in axis.places][-1]
        length = values.shape[along]
        offset = length // 3 * row if fresh else 0
        there_and_back = np.r_[:length, length - 1 : -1 : -1]
        values = values.take(there_and_back[(offset + np.arange(size)) % (2 * length)], along)
        if field.role not in FLOATS or last.places[field] != along + self.given.is_batched(field):
            return np.asarray(values)
        if variation.draw or (fresh and not values.std()):
            values = random.normal(values.mean(), values.std() or 1, values.shape)
        gain = QUIET ** (row % 2) if variation.uneven else 0.8**row if fresh else 1
        changed = values * gain * variation.scale + variation.shift
        if variation.silent:
            np.moveaxis(changed, along, 0)[size // 2 :] = 0
        return np.asarray(changed.clip(0, 255) if field.dtype == "uint8" else changed)

    def _tokens(
        self,
        field: Field,
        own: Array,
        size: int,
        fresh: bool,
        random: np.random.Generator,
        variation: Variation,
    ) -> Array:
        vocabulary = self.vocabularies[field]
        ends = len(own) > 1 and own[-1] in vocabulary.ends
        start = own[: 1 if fresh else len(own) - ends]
        lowest = FIRST_PLAIN_ID if vocabulary.size > 2 * FIRST_PLAIN_ID else 0
        plain = np.setdiff1d(np.arange(lowest, vocabulary.size), vocabulary.pads + vocabulary.ends)
        drawn = random.choice(plain if plain.size else own, size)
        tokens = np.concatenate([start, drawn[len(start) :]])[:size]
        if ends and size > 1:
            tokens[-1] = own[-1]
        ids = dict(variation.ids).get(field, ())[: size - (size > 1)]
        tokens[int(size > 1) :][: len(ids)] = ids
        return tokens


def _number(field: Field) -> int:
    return zlib.crc32(field.path.encode())
