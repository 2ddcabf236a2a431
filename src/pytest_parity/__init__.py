"""Tells whether a ported model is the same, where it first differs, and why."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .convert.transfer import transfer
    from .errors import ParityError, UsageError
    from .results import Check, Finding, Row
    from .session import Parity
    from .sides.specs import load

__all__ = ["Check", "Finding", "Parity", "ParityError", "Row", "UsageError", "load", "transfer"]

# Imported on first use: pytest loads this package in every run, and numpy is slow to import.
_HOMES = {
    "Check": "results",
    "Finding": "results",
    "Parity": "session",
    "ParityError": "errors",
    "Row": "results",
    "UsageError": "errors",
    "load": "sides.specs",
    "transfer": "convert.transfer",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return __all__
