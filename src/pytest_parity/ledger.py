"""Counts the checks made in this process.

The plugin reads it to tell what a test did with a `Parity` of its own, which it cannot see. It is
apart from `session.py` because the plugin may not import numpy for a test that makes no check.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace


@dataclass
class Count:
    made: int = 0
    diverged: int = 0


_total = Count()
_listeners: list[Callable[[], None]] = []


def note(ok: bool) -> None:
    _total.made += 1
    if not ok:
        _total.diverged += 1
    for listener in _listeners:
        listener()


@contextmanager
def listening(listener: Callable[[], None]) -> Iterator[None]:
    """Call `listener` after each check."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


def now() -> Count:
    return replace(_total)


def since(then: Count) -> Count:
    return Count(_total.made - then.made, _total.diverged - then.diverged)
