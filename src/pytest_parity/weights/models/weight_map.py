"""The result of pairing two live models, which transfer, weights and gradients share."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from ...core.modules import Weight
from ..live import Live
from .links import WeightLink
from .pair_units import Group
from .ruling import Ruling

LONG_TABLE = 30  # rows, beyond which blocks that are alike are printed once
_HEADER = ("target", "shape", "source", "layout", "paired by")

_Cells = tuple[str, ...]


@dataclass(repr=False)
class WeightMap(Mapping[str, tuple[str, ...]]):
    """From each weight of the target to those of the source that make it. Prints as a table."""

    source: Live
    target: Live
    links: dict[str, WeightLink]
    groups: list[Group]
    ruling: Ruling
    notes: list[str] = field(default_factory=list)
    checked: str = ""
    """What running the result showed. Empty if it was not run."""

    def __getitem__(self, name: str) -> tuple[str, ...]:
        return tuple(weight.name for weight in self.links[name].sources)

    def __iter__(self) -> Iterator[str]:
        return (name for name in self.target.weights if name in self.links)

    def __len__(self) -> int:
        return len(self.links)

    def __repr__(self) -> str:
        rows = [_HEADER, *map(self._row, self)]
        if len(rows) > LONG_TABLE:
            rows = _alike_in_one(rows)
        widths = [max(map(len, column)) for column in zip(*rows)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join(lines + [f"note: {note}" for note in self.notes])

    def _row(self, name: str) -> _Cells:
        link = self.links[name]
        return name, str(link.target.shape), " + ".join(self[name]), link.layout, link.evidence

    @property
    def paired_units(self) -> list[Group]:
        return [group for group in self.groups if group.is_pair]

    @property
    def paired_sources(self) -> set[Weight]:
        return {weight for link in self.links.values() for weight in link.sources}

    @property
    def unpaired_sources(self) -> list[Weight]:
        return _unpaired(self.source, self.paired_sources, self.ruling.dropped)

    @property
    def unpaired_targets(self) -> list[Weight]:
        paired = {link.target for link in self.links.values()}
        return _unpaired(self.target, paired, self.ruling.kept)


def _unpaired(model: Live, paired: set[Weight], ruled_out: set[str]) -> list[Weight]:
    """A weight that is tied to a paired one is paired too."""
    storages = {weight.first_name for weight in paired}
    return [
        weight
        for weight in model.weights.values()
        if weight.first_name not in storages and weight.name not in ruled_out
    ]


def _alike_in_one(rows: list[_Cells]) -> list[_Cells]:
    alike = defaultdict(list)
    for row in rows:
        alike[_starred(row)].append(row)
    shown = []
    for (target, *cells), members in alike.items():
        if len(members) == 1:
            shown.append(members[0])
        else:
            shown.append((f"{target} ({len(members)})", *cells))
    return shown


def _starred(row: _Cells) -> _Cells:
    """With a `*` for the number of the target's block, also in each source that has that one."""
    target, shape, sources, *rest = row
    block = re.search(r"(?<=[._])\d+(?=\.)", target)
    if block is None:
        return row
    number = re.compile(rf"(?<=[._]){block[0]}(?=\.)")
    sources = " + ".join(number.sub("*", name, 1) for name in sources.split(" + "))
    return (number.sub("*", target, 1), shape, sources, *rest)
