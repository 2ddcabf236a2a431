"""Finds the pairs. Each is a file with a list of `BUILDERS`, in the folder of its set.

A builder makes a fresh `Case`, and imports its libraries only then. One mistake is one `Fault`. If
it is in every layer, as a config's value is, `places` has them all. The builder's name says more:

- `clean_...` is a correct port, and `clean_port` the plainest one.
- `natural_...` plants nothing: the two libraries really differ there.

A docstring that starts with "Unlisted" marks a kind of fault that docs/causes.md does not list. Its
causes are "unknown", and any other that would still be a true account.
"""

from __future__ import annotations

import pkgutil
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path

from benchmarks.independent.case import Case

SETS = ("wild", "further", "aside")
HERE = Path(__file__).parent
LIBRARIES = str(HERE.parents[1] / ".envs" / "independent")


def pairs(sets: tuple[str, ...] = SETS) -> list[str]:
    """As SET/PAIR."""
    return [
        f"{name}/{module.name}"
        for name in sets
        for module in pkgutil.iter_modules([str(HERE / name)])
        if not module.name.startswith("_")
    ]


def builders(pair: str) -> dict[str, Callable[[], Case]]:
    module = import_module(f"{__package__}.{pair.replace('/', '.')}")
    return {build.__name__.replace("_", "-"): build for build in module.BUILDERS}


def use_libraries() -> None:
    """Only in a process that builds cases: transformers acts otherwise when it finds these."""
    if LIBRARIES not in sys.path:
        sys.path.insert(0, LIBRARIES)
