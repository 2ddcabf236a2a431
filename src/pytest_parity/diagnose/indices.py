"""`shift`, `cache` and `padding`: a table that is read at other rows."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ..backends.programs import Edits, Op
from ..core.tensors import Array
from .calls import is_float
from .fault import Fault, Guess, Idea, Repair
from .paddings import real_positions
from .shift import CAUSE
from .site import Site
from .words import at

MAX_LOOKUPS = 4


class TableLookup(NamedTuple):
    op: Op
    indices: Op
    rows: Array  # the values of `indices`


def other_indices(fault: Fault) -> Iterator[Idea]:
    program, site = fault.program, fault.site
    if program is None or site is None:
        return
    for op in program.named("embedding", "Embedding", "getitem", "index_select")[-MAX_LOOKUPS:]:
        indices = next((source for source in op.inputs if source.dtype.startswith("int")), None)
        if indices is None:
            yield from _other_end(op)
            yield from _other_slice(op)
            continue
        lookup = TableLookup(op, indices, program.value(indices))
        ref_rows = [rows for rows in _rows_of_the_reference(site, op) if _fit(rows, lookup.rows)]
        yield from _moved_alike(site, lookup, ref_rows)
        for right in ref_rows:
            yield from _as_the_reference(fault, site, lookup, right)


def _rows_of_the_reference(site: Site, op: Op) -> Iterator[Array]:
    """The ids that the reference gives to the same table, in the same call of it."""
    tables: set[str] = set()
    for source in op.inputs:
        tables.update(site.modules.equals.get(source.weight or "", ()))
    number = site.match.origin.tap.call
    for module, weights in site.modules.held.items():
        if any(weight.name in tables for weight in weights):
            calls = site.trace.calls[module]
            if number < len(calls) and calls[number].integers:
                yield next(iter(calls[number].integers.values()))


def _fit(a: Array, b: Array) -> bool:
    """Whether they broadcast together."""
    return all(m == n or 1 in (m, n) for m, n in zip(a.shape[::-1], b.shape[::-1]))


def _moved_alike(site: Site, lookup: TableLookup, ref_rows: list[Array]) -> Iterator[Idea]:
    """Every index is off by one number, as where positions start at 0 and RoBERTa's at 2."""
    is_cached_step = site.is_later_call and lookup.rows.shape[-1:] == (1,)
    cause = "cache" if is_cached_step else CAUSE
    gaps = [int(np.median(right - lookup.rows)) for right in ref_rows]
    # Whoever converted a table that is no plain copy has chosen where its rows lie.
    tables = [source.weight for source in lookup.op.inputs if source.weight]
    table = next((name for name in tables if not site.modules.equals.get(name)), None)
    for step in filter(None, dict.fromkeys([*gaps, 1, -1, 2, -2])):
        edits: Edits = {lookup.indices: np.maximum(lookup.rows + step, 0)}
        message = f"the rows that it looks up{at(lookup.op)} must be {_further(step)}"
        if table and not is_cached_step:
            message += f", or else the values in {table} must lie {_further(-step)}"
            yield Repair(edits, cause, message, belongs_in=lookup.op.layer)
        else:
            yield Repair(edits, cause, message)


def _as_the_reference(
    fault: Fault, site: Site, lookup: TableLookup, right: Array
) -> Iterator[Idea]:
    """The reference's own ids repair any wrong ones, so the pattern of the gaps must say more."""
    gaps = np.atleast_2d(right - lookup.rows)
    edits: Edits = {lookup.indices: right}
    is_padded = any(len(real) == len(gaps) for real in real_positions(site, gaps.shape[-1]))
    some_row_agrees = not gaps.any(axis=-1).all()  # as the longest does, which has no padding
    if is_padded and some_row_agrees:
        message = f"it counts padding among the positions that it looks up{at(lookup.op)}"
        yield Repair(edits, "padding", message)
    elif gaps.any() and fault.repairs(fault.rerun(edits)):
        first = tuple(np.argwhere(gaps)[0])
        ref = int(np.broadcast_to(right, gaps.shape)[first])
        message = f"it looks up row {ref - gaps[first]} where the reference takes {ref}"
        yield Guess(CAUSE, message + at(lookup.op))


def _other_end(op: Op) -> Iterator[Idea]:
    """`x[:, -1]` for `x[:, 0]`, as where the last token is taken for the first."""
    for place, part in enumerate(_parts_of_index(op)):
        if type(part) is int and part in (0, -1) and is_float(op):
            right = -1 if part == 0 else 0
            message = f"the index {part}{at(op)} must be {right}"
            yield Repair(_with_part(op, place, right), CAUSE, message)


def _other_slice(op: Op) -> Iterator[Idea]:
    """Of a table of positions, which is a weight or is made of sines and cosines."""
    table = op.inputs[0]
    if not (table.weight or table.name in ("sin", "cos", "cat")):
        return
    for place, part in enumerate(_parts_of_index(op)):
        if isinstance(part, slice) and isinstance(part.stop, int):
            for step in (1, 2, -1, -2):
                moved = slice((part.start or 0) + step, part.stop + step, part.step)
                message = f"the slice{at(op)} must start {_further(step)}"
                yield Repair(_with_part(op, place, moved), CAUSE, message)


def _parts_of_index(op: Op) -> tuple[Any, ...]:
    index = op.argument("index")
    return index if isinstance(index, tuple) else (index,)


def _with_part(op: Op, place: int, part: int | slice) -> Edits:
    parts = list(_parts_of_index(op))
    parts[place] = part
    return {op: {op.key("index"): tuple(parts)}}


def _further(step: int) -> str:
    return f"{abs(step)} {'higher' if step > 0 else 'lower'}"
