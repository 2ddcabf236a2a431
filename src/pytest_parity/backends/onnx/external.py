"""Tensors that a graph keeps in files beside it.

They are read here because onnx refuses a link, and in the hub's cache every file is one.
"""

from __future__ import annotations

import os
from typing import Any, Iterable, NamedTuple

from ...errors import UsageError


class _Span(NamedTuple):
    location: str
    file: str
    offset: int
    length: int | None  # or else to the end of the file


def _span(path: str, tensor: Any) -> _Span:
    where = {each.key: each.value for each in tensor.external_data}
    location = where.get("location", "")
    if os.path.isabs(location) or os.path.normpath(location).split(os.sep)[0] == "..":
        raise UsageError(
            f"onnx:{path} keeps its weights in {location}, outside its folder; save it again "
            "with its data beside it"
        )
    file = os.path.join(os.path.dirname(path), location)
    return _Span(location, file, int(where.get("offset", 0)), int(where.get("length", 0)) or None)


def files(path: str, tensors: Iterable[Any]) -> set[str]:
    """The files that hold these tensors, each of which must be there and whole."""
    spans = [_span(path, each) for each in tensors if each.data_location == each.EXTERNAL]
    for span in spans:
        if not os.path.isfile(span.file):
            what = "a link that leads nowhere" if os.path.islink(span.file) else "missing"
            raise UsageError(
                f"onnx:{path} keeps its weights in {span.location}, which is {what}; "
                "put that file beside it, under that name"
            )
        if span.offset + (span.length or 0) > os.path.getsize(span.file):
            raise UsageError(f"onnx:{path}: its data file {span.file} is cut short; copy it again")
    return {span.file for span in spans}


def is_linked(path: str, file: str) -> bool:
    """By a hard link, or by a symbolic one to it or to a folder on the way from the model's."""
    folder = os.path.dirname(path)
    direct = os.path.join(os.path.realpath(folder), os.path.relpath(file, folder or "."))
    return os.path.realpath(file) != direct or os.stat(file).st_nlink > 1


def inline(path: str, tensor: Any) -> None:
    """Move a tensor's values into the message."""
    if tensor.data_location != tensor.EXTERNAL:
        return
    span = _span(path, tensor)
    with open(span.file, "rb") as file:
        file.seek(span.offset)
        tensor.raw_data = file.read(span.length)
    tensor.data_location = tensor.DEFAULT
    del tensor.external_data[:]
