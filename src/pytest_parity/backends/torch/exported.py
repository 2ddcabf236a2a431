"""A `torch.export` program, as a module with the original's submodules."""

from __future__ import annotations

import sys
import weakref
from typing import Any

_MODULES: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def runnable(value: Any) -> Any:
    """`program.module()` is one flat graph, which calls no submodule."""
    export = sys.modules.get("torch.export")
    if export is None or not isinstance(value, export.ExportedProgram):
        return None
    if value not in _MODULES:
        _MODULES[value] = export.unflatten(value)
        for module in _MODULES[value].modules():  # the mode was fixed by exporting
            module.training = False
    return _MODULES[value]
