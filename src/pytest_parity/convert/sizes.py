"""The head sizes and factors that two models' settings suggest."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

from ..inputs.clues import config_of
from ..weights.live import Live

MAX_HEADS = 128


@dataclass(frozen=True)
class Sizes:
    heads: tuple[int, ...]
    head_sizes: tuple[int, ...]
    rotated: tuple[float, ...]  # how much of a head is, as a count or a share
    factors: tuple[float, ...]
    epsilons: tuple[float, ...]

    @classmethod
    def of(cls, *models: Live) -> Sizes:
        settings = [item for model in models for item in config_of(model.model).items()]
        settings += [item for m in models for layer in m.layers for item in layer.settings.items()]

        def named(wanted: str, unwanted: str = "$^") -> tuple[float, ...]:
            found = (
                each
                for name, value in settings
                if re.search(wanted, name.lower()) and not re.search(unwanted, name.lower())
                for each in (value if isinstance(value, (list, tuple)) else [value])
            )
            return tuple(
                dict.fromkeys(v for v in found if type(v) in (int, float) and 0 < v < math.inf)
            )

        heads = named("head|query_groups", "dim|size|d_head")
        sizes = named("head.*(dim|size)|(dim|size|d)_?(per_)?head|d_kv|key_dim")
        return cls(
            tuple(int(each) for each in heads if each > 1),
            tuple(int(each) for each in sizes if each > 1),
            named("rot|rope", "theta|base|max|freq"),
            tuple(each for each in named("scal|multipl|alpha") if each != 1),
            named("eps"),
        )

    def groups(self, *lengths: int) -> Iterator[tuple[int, bool]]:
        """The counts of equal groups in all these lengths, each with whether a setting names it."""
        common = math.gcd(*lengths)
        named = [
            *self.heads,
            *(n // size for n in lengths for size in self.head_sizes if n % size == 0),
        ]
        for count in dict.fromkeys([*named, common, *range(2, MAX_HEADS + 1)]):
            if count > 1 and common % count == 0:
                yield count, count in named

    def rotations(self, *lengths: int) -> Iterator[tuple[int, int, bool]]:
        """A head's size, how much of it is rotated, and whether the settings name both."""
        common = math.gcd(*lengths)
        named = [
            *self.head_sizes,
            *(max(lengths) // h for h in self.heads if max(lengths) % h == 0),
        ]
        for size in dict.fromkeys([*named, *(common // n for n, _ in self.groups(common)), common]):
            if size < 4 or common % size:
                continue
            stated = [int(each * size) if each <= 1 else int(each) for each in self.rotated]
            for part in dict.fromkeys([*stated, size, size // 2, size // 4]):
                if 4 <= part <= size and part % 2 == 0:
                    yield size, part, size in named and (part == size or part in stated)

    def scales(self, shape: tuple[int, ...]) -> Iterator[float]:
        """Those of an embedding and of attention scores, then any that a setting holds."""
        sizes = [*self.head_sizes, *(shape[0] // h for h in self.heads if shape[0] % h == 0)]
        sizes = sizes or [shape[0] // count for count, _ in self.groups(shape[0]) if count <= 16]
        roots = [math.sqrt(each) for each in (shape[-1], *sizes) if each > 1]
        every = (value for each in (*roots, *self.factors) for value in (float(each), 1 / each))
        return iter({f"{each:.9g}": each for each in every}.values())
