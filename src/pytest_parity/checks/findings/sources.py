"""The line of the port's code at which to look for a module."""

from __future__ import annotations

import linecache
import re

from ...backends.recording import is_stock
from ...core.modules import RECURRENT, Inventory, ancestors


def place_for(path: str, model: Inventory) -> str:
    """A recurrent layer's cell is no place of its own to the person who wrote the port."""
    holders = (model.by_path[holder] for holder in ancestors(path) if holder in model.by_path)
    recurrent = [layer.path for layer in holders if layer.kind in RECURRENT]
    return recurrent[-1] if recurrent else path


def source_of(path: str, model: Inventory) -> str | None:
    """The module's own code or, for one of a framework's, the line of the port that uses it."""
    source = model.by_path[path].source
    if not source or not is_stock(source):
        return source
    for holder in ancestors(path):
        layer = model.by_path.get(holder)
        if layer and layer.source and not is_stock(layer.source):
            attribute = path.removeprefix(holder).lstrip(".").partition(".")[0]
            return _line_using(layer.source, attribute)
    return source


def _line_using(function: str, attribute: str) -> str:
    """In the function at a "file:line", the first line with `self.ATTRIBUTE`, or else its start."""
    file, _, start = function.rpartition(":")
    if not start.isdigit():
        return function
    first = int(start)
    has_begun = False  # decorators may come before its `def`
    for number, line in enumerate(linecache.getlines(file)[first - 1 :], first):
        if line.lstrip().startswith(("def ", "class ")):
            if has_begun:
                break
            has_begun = True
        if re.search(rf"self\.{re.escape(attribute)}\b", line):
            return f"{file}:{number}"
    return function
