"""What DataFrames among the outputs add to a check: columns and rows by name, and dtypes."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ..core.leaves import matches
from ..core.trees import child_path, is_frame, leaves
from ..results import Check, Finding, Row


def _frames(output: Any) -> dict[str, Any]:
    return {path: value for path, value in leaves(output).items() if is_frame(value)}


def with_cells(check: Check) -> Check:
    """Each failed row that lies in a DataFrame, with its column and the label of its row."""
    frames = {} if check.ok else _frames(check.ref)
    if not frames:
        return check
    return replace(
        check, rows=tuple(row if row.ok else _located(row, frames) for row in check.rows)
    )


def _located(row: Row, frames: dict[str, Any]) -> Row:
    found = [
        (prefix, column, frame)
        for path, frame in frames.items()
        for column in frame.columns
        if f"{row.path}.".startswith(f"{(prefix := child_path(path, column))}.")
    ]
    if not found:
        return row
    prefix, column, frame = max(found, key=lambda each: len(each[0]))
    inside = row.path[len(prefix) + 1 :].partition(".")[0]
    index = (int(inside),) if inside.isdigit() else row.worst[0].index if row.worst else ()
    cell = f"column {column!r}"
    if index and index[0] < len(frame):
        cell += f", row {frame.index.tolist()[index[0]]!r}"
    return replace(row, cell=cell)


def column_dtypes(ref: Any, cand: Any, ignore: tuple[str, ...]) -> list[tuple[Row, Finding]]:
    """The columns whose dtype changed, which their values need not show: a category, say."""
    changed = []
    new = _frames(cand)
    for path, frame in _frames(ref).items():
        others = dict(new[path].dtypes.items()) if path in new else {}
        for column, dtype in frame.dtypes.items():
            place, before, after = (
                child_path(path, column),
                str(dtype),
                str(others.get(column, dtype)),
            )
            if before != after and not matches(place, ignore):
                detail = f"the reference is {before} and the candidate {after}"
                row = Row(place, False, (len(frame),), before, cause="dtype", detail=detail)
                changed.append((row, Finding(place, place, "dtype", message=detail)))
    return changed
