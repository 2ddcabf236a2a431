"""What a benchmark case is: two models to compare, and the right answer."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Port:
    """The arguments of one call to `bisect`. Each call returns one tensor."""

    reference: Any
    candidate: Any
    inputs: tuple[np.ndarray, ...]
    ref_call: Callable[..., Any]
    cand_call: Callable[..., Any]
    mask: np.ndarray | None = None


@dataclass(frozen=True)
class Fault:
    """One mistake in one spot.

    `causes` has the right name first, then any other that describes the mistake as truly.
    `places` has the right values of `Finding.candidate`: the innermost faulty module or, for
    functional code, the enclosing module and the next one to run. The root module is "".
    """

    causes: tuple[str, ...]
    places: tuple[str, ...]


@dataclass(frozen=True)
class Case:
    """A port, correct if it has no faults. `build(omit=i)` leaves out `faults[i]`."""

    family: str
    name: str
    build: Callable[..., AbstractContextManager[Port]]
    faults: tuple[Fault, ...] = ()
    quick: bool = False

    @property
    def id(self) -> str:
        return f"{self.family}/{self.name}"
