"""One file to a family, each with a list `CASES`. A file is imported only when it is asked for."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Sequence
from fnmatch import fnmatchcase

from benchmarks.faults.case import Case


def family_names() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules(__path__))


def cases(families: Sequence[str] = (), pattern: str = "*", quick: bool = False) -> list[Case]:
    """The cases of the given families, or of all, whose name or `family/name` matches."""
    return [
        case
        for family in families or family_names()
        for case in importlib.import_module(f"{__name__}.{family}").CASES
        if (case.quick or not quick)
        and (fnmatchcase(case.name, pattern) or fnmatchcase(case.id, pattern))
    ]
