"""One file to a part. A file is imported only when its part runs, and has two functions:

- `cases(draw)` gives the names of the chosen cases, by model. One process scores a model's cases.
- `score(model, names)` yields the `Outcome` of each name in turn.
"""

from __future__ import annotations

import importlib
from types import ModuleType

NAMES = (
    "pairs",
    "faults",
    "zoo",
    "probe",
    "hidden",
    "mutants",
    "independent",
    "fields",
    "mlx",
    "gguf",
    "conversions",
)


def named(part: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{part}")
