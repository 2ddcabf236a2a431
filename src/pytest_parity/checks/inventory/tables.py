"""Tables that a model's code computes, such as sinusoids and masks.

A port may compute one in its own way, so its rounding is no fault. But the runs read only the first
rows, so the values must still be compared, wherever the port keeps them.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Set
from contextlib import suppress
from dataclasses import replace

import numpy as np

from ...backends import conventions
from ...backends.protocol import Offloaded
from ...core.tensors import Tensor, coarsest, is_inexact
from ...core.thresholds import FEW_ELEMENTS, SAME_WEIGHT, WIDESPREAD
from ...results import Allowed, Check, Row
from ...sides.recordings.scopes import Unavailable
from ...verdict.gaps import Gap
from ...verdict.kinds import GapKind
from ..weights import in_one_dtype, rows_with_findings
from .reach import Reach, Reaches
from .weight_prints import Leeways, Print, TablePrinter, as_printed

LABEL = "tables"
ROUNDING = "the rounding of a table that the code computes"


def printed_dtype(reaches: Reaches) -> str:
    """For a float that has no counterpart: that of the coarser model."""
    return coarsest(*(reach.precision for reach in reaches))


def as_compared(reaches: Reaches, ref_name: str, cand_name: str) -> tuple[Tensor, Tensor]:
    """Two weights in one dtype. A model in 16 bits may keep its tables and norms in float32."""
    ref, cand = reaches[0].model.read(ref_name), reaches[1].model.read(cand_name)
    return in_one_dtype(ref, cand, printed_dtype(reaches))


def without_rounding(check: Check, reaches: Reaches) -> Check:
    """A comparison by value, in which a computed table differs only beyond its rounding."""
    rows, findings = [], []
    for row, finding in rows_with_findings(check):
        if finding and finding.reference in reaches[0].computed_tables:
            row = _beyond_rounding(row, finding.reference, reaches)
        rows.append(row)
        if finding and not row.ok:
            findings.append(finding)
    return replace(check, rows=tuple(rows), findings=tuple(findings))


def _beyond_rounding(row: Row, ref_name: str, reaches: Reaches) -> Row:
    if not row.compared or row.path not in reaches[1].weights:
        return row
    ref, cand = as_compared(reaches, ref_name, row.path)
    if ref.shape != cand.shape or not is_inexact(ref.dtype):
        return row
    leeways = Leeways.of(ref)
    is_widespread = _share_of_rows_changed(ref, cand) >= WIDESPREAD
    leeway = leeways.coarse if is_widespread else leeways.fine.in_digits_of(ref.dtype)
    allowed = Allowed("derived", leeway.absolute, leeway.relative, ROUNDING)
    if over := leeway.count_beyond(ref.values(), cand.values()):
        # Rounding in most of a table must not make damage in one row look like a rewriting.
        return replace(row, over=over, allowed=allowed)
    return replace(row, ok=True, over=0, cause=None, detail="", allowed=allowed)


def _share_of_rows_changed(ref: Tensor, cand: Tensor) -> float:
    """Rounding in one frequency moves a column. In 16 bits it tips only a value here and there."""
    is_changed = np.squeeze(ref.values() != cand.values())
    if is_changed.ndim > 1:
        is_changed = is_changed.any(axis=-1)
    return float(is_changed.mean())


def keep_tables(reaches: Reaches) -> None:
    """For `unpaired_tables` on a replay."""
    archive = reaches[0].shipped.archive
    printer = TablePrinter.within(archive.budget)
    archive.keep(LABEL, lambda: _prints(reaches, _tables(reaches[0]), printer))


def unpaired_tables(reaches: Reaches, compared: Check) -> Iterator[Gap]:
    """Those of the candidate that no weight was paired with, against the reference's of its shape.

    One that is nothing like any of those has a layout of its own, and is left to the runs.
    """
    paired = {row.path for row in compared.rows if row.compared}
    unpaired = _tables(reaches[1], but=paired)
    if not unpaired:
        return
    prints = _prints_of_the_reference(reaches, {table.shape for table in unpaired.values()})
    for name, table in unpaired.items():
        if source := _damaged_copy_of(prints, table):
            yield Gap(GapKind.TABLE, name, "candidate", (source,))


def _damaged_copy_of(prints: Mapping[str, Print], table: Tensor) -> str | None:
    """The name of a table that has most of these values, unless one has them all."""
    same_shape = {name: other for name, other in prints.items() if other.shape == table.shape}
    for other in same_shape.values():
        likeness = other.likeness(table)
        if likeness == "same" or (likeness == "near" and other.grids is not None):
            return None
    for name, other in same_shape.items():
        if other.share_changed(table, beyond_rounding=True) <= SAME_WEIGHT:
            return name
    return None


def _prints_of_the_reference(reaches: Reaches, shapes: Set[tuple[int, ...]]) -> dict[str, Print]:
    try:
        kept = reaches[0].shipped.archive.kept(LABEL)
    except Unavailable:
        wanted = {
            name: table for name, table in _tables(reaches[0]).items() if table.shape in shapes
        }
        return _prints(reaches, wanted, TablePrinter(bits=math.inf))
    return {name: Print.restored(stored) for name, stored in kept.items()}


def _prints(
    reaches: Reaches, tables: Mapping[str, Tensor], printer: TablePrinter
) -> dict[str, Print]:
    dtype = printed_dtype(reaches)
    return {name: printer.print_of(as_printed(table, dtype)) for name, table in tables.items()}


def _tables(reach: Reach, but: Set[str] = frozenset()) -> dict[str, Tensor]:
    """With those that a layer holds as plain attributes. Each has lost its axes of one element."""
    shipped = reach.shipped
    tensors = dict(shipped.function(conventions.loose_tensors)(shipped.model))
    for name, weight in reach.weights.items():
        is_a_buffer = weight.buffer and name not in reach.constants
        is_a_table = is_a_buffer or name in reach.computed_tables
        if is_a_table and name not in but:
            with suppress(Offloaded):
                tensors[name] = reach.model.read(name)
    return {
        name: Tensor(np.squeeze(tensor.data), tensor.dtype)
        for name, tensor in tensors.items()
        if tensor.size >= FEW_ELEMENTS  # fewer may be mostly alike by chance
    }
