"""The options and the log of the run in progress, which reach the adapters past the user's code."""

from __future__ import annotations

from contextlib import contextmanager
from contextvars import ContextVar
from typing import Iterator, NamedTuple

from .protocol import RunLog, RunOptions


class Run(NamedTuple):
    options: RunOptions
    log: RunLog


_CURRENT: ContextVar[Run | None] = ContextVar("run", default=None)


def current() -> Run:
    """Outside a side's run, nothing is asked for and the log is thrown away."""
    return _CURRENT.get() or Run(RunOptions(), RunLog())


@contextmanager
def logged(options: RunOptions, log: RunLog) -> Iterator[None]:
    token = _CURRENT.set(Run(options, log))
    try:
        yield
    finally:
        _CURRENT.reset(token)
