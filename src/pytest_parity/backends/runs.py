"""The options and the log of the run in progress, which reach the adapters past the user's code."""

from __future__ import annotations

from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Iterator, NamedTuple

from ..core.tensors import HALF, Tensor, coarsest

# Among a log's fallbacks, since recordings fix its fields: the run took the sine of a large angle.
LARGE_ANGLES = "large angles"


@dataclass(frozen=True)
class Route:
    """What one top-k, argmax or sort chose, as a router does among experts."""

    scores: Tensor  # a standardised corner of them, by which the call is known
    chosen: Tensor  # for each row, the indices in the order of their scores
    width: int


@dataclass(frozen=True)
class RunOptions:
    upcast_from: str | None = None  # for a run in float64: the precision that it has otherwise
    # In float64: the dtype that tensors claim to have, for code that checks it.
    claimed_dtype: str | None = None
    # In float64: round large angles, and the inputs of kernels that fall back, another way.
    dither: bool = False
    # The choices to make where they tie. With None, a run in its own precision logs none.
    routes: tuple[Route, ...] | None = None
    slack: float = 0.0  # of a row's largest score: two scores this close are tied


@dataclass
class RunLog:
    """What a run showed of a side's arithmetic."""

    autocast: str | None = None
    tf32: bool = False  # known only of a worker's run
    # The operations that refused float64, and the dtype that each ran in.
    fallbacks: dict[str, str] = field(default_factory=dict)
    no_float64: bool = False  # its device has none
    samples: bool = False  # it draws random numbers, other than for dropout
    routes: list[Route] = field(default_factory=list)
    ties: int = 0  # the rows that took the choice in `RunOptions.routes` for their own

    def note_autocast(self, dtype: str) -> None:
        if dtype in HALF:
            self.autocast = coarsest(self.autocast, dtype)

    def note_large_angles(self) -> None:
        self.fallbacks[LARGE_ANGLES] = "float32"

    def add(self, other: RunLog) -> None:
        self.note_autocast(other.autocast or "")
        self.tf32 |= other.tf32
        self.no_float64 |= other.no_float64
        self.samples |= other.samples
        for name, dtype in other.fallbacks.items():
            self.fallbacks[name] = coarsest(self.fallbacks.get(name), dtype)
        self.routes += other.routes
        self.ties += other.ties


class InProgress(NamedTuple):
    options: RunOptions
    log: RunLog


_CURRENT: ContextVar[InProgress | None] = ContextVar("run", default=None)


def current() -> InProgress:
    """Outside a side's run, nothing is asked for and the log is thrown away."""
    return _CURRENT.get() or InProgress(RunOptions(), RunLog())


@contextmanager
def logged(options: RunOptions, log: RunLog) -> Iterator[None]:
    token = _CURRENT.set(InProgress(options, log))
    try:
        yield
    finally:
        _CURRENT.reset(token)
