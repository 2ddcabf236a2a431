"""Which of a check's requests a recording must hold.

The test's own calls to the reference are the same in every run, and a recording that lacks one is
stale. A check's reruns depend on the candidate, so they are set apart as extras.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from ...errors import UsageError

RENEW = "Renew it with --parity-record, or run the reference itself with --parity-live"


class RecordingError(UsageError):
    """A recording cannot stand in for the reference."""


class Unrecorded(Exception):
    """The recording lacks an extra, so the check does without it."""


@dataclass
class Extra:
    label: Any  # plain data that says which rerun this is; None for what is never recorded
    largest: int | None = None  # gradients with more elements are not kept
    chain: str | None = None


EXTRA: ContextVar[Extra | None] = ContextVar("extra", default=None)
# Set while a test is recorded, so that checks ask for every extra that a faulty port would need.
REHEARSING: ContextVar[bool] = ContextVar("rehearsing", default=False)


@contextmanager
def extra(label: Any, largest: int | None = None) -> Iterator[None]:
    """Within one that is never recorded, no other is."""
    outer = EXTRA.get()
    token = EXTRA.set(outer if outer and outer.label in (None, label) else Extra(label, largest))
    try:
        yield
    finally:
        EXTRA.reset(token)


@contextmanager
def off_the_record() -> Iterator[None]:
    with extra(None):
        yield
