"""The tables of tokens of a pair in which one side has spare rows, compared without those.

They have two shapes, so the comparison of all the weights finds no counterpart for them.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from ...backends.protocol import Capability
from ...core.tensors import Tensor, coarsest
from ...core.thresholds import SAME_WEIGHT
from ...phrases import count, listed
from ...results import Finding, Row
from ...sides.recordings.scopes import Unavailable
from ..examining.pair import Pair
from ..examining.spare_rows import table_size
from .weight_prints import as_printed, checksum_of


@dataclass
class JudgedTables:
    of_ref: set[str] = field(default_factory=set)
    of_cand: set[str] = field(default_factory=set)
    faults: list[tuple[Row, Finding]] = field(default_factory=list)  # among those


def tables_in_use(pair: Pair) -> JudgedTables:
    """Those whose rows in use are all, or nearly all, the rows of a table of the other side's."""
    reference, candidate = pair.sides
    judged = JudgedTables()
    if not reference.ids_in_use or Capability.WEIGHTS not in reference.can & candidate.can:
        return judged
    label = "rows in use", _precision(pair)
    ref = pair.models[0].archive.recall(label, lambda: _checksums(pair, 0))
    cand = _checksums(pair, 1)
    judged.of_ref.update(name for name in ref if ref[name] in cand.values())
    judged.of_cand.update(name for name in cand if cand[name] in ref.values())
    with suppress(Unavailable):  # a recording has no values, so the table stays a gap
        for name in sorted(cand.keys() - judged.of_cand):
            for ref_name, fault in _near_misses(pair, name, sorted(ref.keys() - judged.of_ref)):
                judged.of_ref.add(ref_name)
                judged.of_cand.add(name)
                judged.faults.append(fault)
    return judged


def _precision(pair: Pair) -> str:
    return coarsest("float32", *(side.precision for side in pair.sides))


def _rows_in_use(pair: Pair, index: int, name: str) -> Tensor:
    side = pair.sides[index]
    table = side.models[0].read(name)
    return as_printed(Tensor(table.data[: side.ids_in_use], table.dtype), _precision(pair))


def _checksums(pair: Pair, index: int) -> dict[str, int]:
    size, layers = table_size(pair.models[index]), pair.sides[index].models[0].layers()
    names = [w.name for layer in layers for w in layer.weights if w.shape[:1] == (size,)]
    return {name: checksum_of(_rows_in_use(pair, index, name)) for name in names}


def _near_misses(
    pair: Pair, name: str, ref_names: list[str]
) -> Iterator[tuple[str, tuple[Row, Finding]]]:
    """A table with mostly other rows may hold a folded scale, so it is not called wrong."""
    table = _rows_in_use(pair, 1, name)
    for ref_name in ref_names:
        expected = _rows_in_use(pair, 0, ref_name)
        if expected.shape != table.shape:
            continue
        is_other = (expected.data != table.data).reshape(table.shape[0], -1).any(axis=1)
        ids = list(map(str, np.flatnonzero(is_other)))
        if len(ids) <= SAME_WEIGHT * len(is_other):
            message = f"it differs from the reference's in {count(len(ids), 'row')}: {listed(ids)}"
            row = Row(name, False, cause="weight-differs", detail=message)
            yield ref_name, (row, Finding(ref_name, name, "weight-differs", True, message))
