"""The head sizes and factors that two models' settings suggest."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from ..inputs.clues import config_of
from ..weights.live import Live

MAX_HEADS = 128
# With one pair of rows, neighbours and halves are the same order.
MIN_ROTATED = 4


@dataclass(frozen=True)
class Sizes:
    heads: tuple[int, ...]
    head_sizes: tuple[int, ...]
    rotated: tuple[float, ...]  # how much of a head is, as a count or a share
    factors: tuple[float, ...]

    @classmethod
    def of(cls, *models: Live) -> Sizes:
        settings = list(_numeric_settings(models))
        heads = _named(settings, "head|query_groups", but_not="dim|size|d_head")
        head_sizes = _named(settings, "head.*(dim|size)|(dim|size|d)_?(per_)?head|d_kv|key_dim")
        return cls(
            heads=tuple(int(count) for count in heads if count > 1),
            head_sizes=tuple(int(size) for size in head_sizes if size > 1),
            rotated=_named(settings, "rot|rope", but_not="theta|base|max|freq"),
            factors=tuple(x for x in _named(settings, "scal|multipl|alpha") if x != 1),
        )

    @property
    def widths(self) -> list[int]:
        """Of all the heads of one kind together."""
        return sorted({count * size for count in self.heads for size in self.head_sizes})

    def groups(self, *lengths: int) -> Iterator[tuple[int, bool]]:
        """The counts of equal groups in all these lengths, each with whether a setting names it."""
        common = math.gcd(*lengths)
        named = list(self.heads)
        for length in lengths:
            named += _quotients(length, self.head_sizes)
        for count in dict.fromkeys([*named, common, *range(2, MAX_HEADS + 1)]):
            if count > 1 and common % count == 0:
                yield count, count in named

    def rotations(self, *lengths: int) -> Iterator[tuple[int, int, bool]]:
        """A head's size, how much of it is rotated, and whether the settings name both."""
        common = math.gcd(*lengths)
        named = self.head_sizes_in(max(lengths))
        possible = [common // count for count, _ in self.groups(common)]
        for size in dict.fromkeys([*named, *possible, common]):
            if size >= MIN_ROTATED and common % size == 0:
                for rotated, is_stated in self._rotated_of(size):
                    yield size, rotated, is_stated and size in named

    def scales(self, shape: tuple[int, ...]) -> Iterator[float]:
        """Those of an embedding and of attention scores, then any that a setting holds."""
        head_sizes = self.head_sizes_in(shape[0])
        if not head_sizes:
            head_sizes = [shape[0] // count for count, _ in self.groups(shape[0]) if count <= 16]
        roots = [math.sqrt(size) for size in (shape[-1], *head_sizes) if size > 1]
        by_digits = {}  # so that two ways to one factor give one try
        for factor in (*roots, *self.factors):
            for value in (float(factor), 1 / factor):
                by_digits[f"{value:.9g}"] = value
        return iter(by_digits.values())

    def head_sizes_in(self, length: int) -> list[int]:
        return [*self.head_sizes, *_quotients(length, self.heads)]

    def _rotated_of(self, size: int) -> Iterator[tuple[int, bool]]:
        """Each with whether it is the whole head or what a setting says."""
        stated = [int(value * size) if value <= 1 else int(value) for value in self.rotated]
        for rotated in dict.fromkeys([*stated, size, size // 2, size // 4]):
            if MIN_ROTATED <= rotated <= size and rotated % 2 == 0:
                yield rotated, rotated == size or rotated in stated


def _quotients(length: int, divisors: Iterable[int]) -> list[int]:
    return [length // divisor for divisor in divisors if length % divisor == 0]


def _numeric_settings(models: Sequence[Live]) -> Iterator[tuple[str, float]]:
    """The positive numbers in the configs, and then in the layers, each with its name."""
    tables = [config_of(model.model) for model in models]
    tables += [layer.settings for model in models for layer in model.layers]
    for table in tables:
        for name, setting in table.items():
            for value in setting if isinstance(setting, (list, tuple)) else [setting]:
                if type(value) in (int, float) and 0 < value < math.inf:
                    yield name.lower(), value


def _named(settings: list[tuple[str, float]], regex: str, but_not: str = "") -> tuple[float, ...]:
    values = []
    for name, value in settings:
        if re.search(regex, name) and not (but_not and re.search(but_not, name)):
            values.append(value)
    return tuple(dict.fromkeys(values))
