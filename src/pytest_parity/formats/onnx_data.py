"""Where an ONNX tensor's external data lies, for the reader of files and for the runtime."""

from __future__ import annotations

import re
from pathlib import Path

from .limits import AGAIN, Damaged
from .links import file_beside


def byte_position(tensor: str, stated: str) -> int:
    """An offset or a length, which ONNX stores as text."""
    if not re.fullmatch(r"[0-9]{1,20}", stated):
        raise Damaged(f"{tensor!r} has no valid place in its data file; export the model again")
    return int(stated)


def data_file(graph: Path, location: str, size: int) -> Path:
    """The file at `location`, which must be the graph's own and hold at least `size` bytes."""
    data = file_beside(graph, location, "data file")
    if not data.is_file():
        what = "a link that leads nowhere" if data.is_symlink() else "missing"
        raise Damaged(f"it keeps its weights in {location}, which is {what}; put that beside it")
    if data.stat().st_size < size:
        raise Damaged(f"its data file {location} is cut short; {AGAIN}")
    return data
