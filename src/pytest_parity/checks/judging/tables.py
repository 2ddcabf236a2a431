"""What DataFrames among the outputs add to a check: columns and rows by name, and dtypes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from ...core.leaves import matches
from ...core.trees import child_path, is_frame, leaves
from ...results import Check, Row


class _FrameColumn(NamedTuple):
    path: str  # in the output
    label: Any
    frame: Any

    def holds(self, path: str) -> bool:
        return path == self.path or path.startswith(f"{self.path}.")


def with_cells(check: Check) -> Check:
    """Each failed row that lies in a DataFrame, with its column and the label of its row."""
    if check.ok:
        return check
    columns = list(_columns(check.ref))
    if not columns:
        return check
    return replace(check, rows=tuple(_with_cell(row, columns) for row in check.rows))


def _frames(output: Any) -> dict[str, Any]:
    return {path: value for path, value in leaves(output).items() if is_frame(value)}


def _columns(output: Any) -> Iterator[_FrameColumn]:
    for path, frame in _frames(output).items():
        for label in frame.columns:
            yield _FrameColumn(child_path(path, label), label, frame)


def _with_cell(row: Row, columns: list[_FrameColumn]) -> Row:
    if row.ok:
        return row
    holders = [column for column in columns if column.holds(row.path)]
    if not holders:
        return row
    # A label may have a dot in it, so the path "a.b" may fit both the column "a" and "a.b".
    column = max(holders, key=lambda holder: len(holder.path))
    cell = f"column {column.label!r}"
    position = _position_in(column, row)
    if position is not None and position < len(column.frame):
        cell += f", row {column.frame.index.tolist()[position]!r}"
    return replace(row, cell=cell)


def _position_in(column: _FrameColumn, row: Row) -> int | None:
    """A column of lists is compared cell by cell, as "tokens.1". One of numbers is one tensor."""
    below_the_column = row.path[len(column.path) + 1 :]
    first_key = below_the_column.partition(".")[0]
    if first_key.isdigit():
        return int(first_key)
    if row.worst and row.worst[0].index:
        return row.worst[0].index[0]
    return None


def retyped_columns(ref: Any, cand: Any, ignore: tuple[str, ...]) -> list[Row]:
    """The columns whose dtype changed, which their values need not show: a category, say."""
    rows = []
    cand_frames = _frames(cand)
    for path, frame in _frames(ref).items():
        if path not in cand_frames:
            continue
        cand_dtypes = dict(cand_frames[path].dtypes.items())
        for label, dtype in frame.dtypes.items():
            column = child_path(path, label)
            ref_dtype = str(dtype)
            cand_dtype = str(cand_dtypes.get(label, dtype))
            if ref_dtype == cand_dtype or matches(column, ignore):
                continue
            detail = f"the reference is {ref_dtype} and the candidate {cand_dtype}"
            rows.append(Row(column, False, (len(frame),), ref_dtype, cause="dtype", detail=detail))
    return rows
