"""Which of a check's requests a recording must hold.

What the test asks of the reference is the same in every run and every release, and a recording that
lacks any of it is stale. What a check asks on its own account is not, so a recording that lacks it
raises `Unavailable`, and the check does without:

- An *extra* is a further run, such as the one in float64. A check puts each new one in `extra`.
- A *question* changes nothing in the reference: its precision, an attribute that a check reads, or
  what one of our `py:` functions says of it. It is answered from wherever the recording has it.
- Whatever depends on the candidate is asked `off_the_record`. Of that, a check may keep what it
  chooses in the recording's `Archive`.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from ...errors import UsageError

RENEW = "Renew it with --parity-record, or run the reference itself with --parity-live"


class RecordingError(UsageError):
    """A recording cannot stand in for the reference."""


class Unavailable(Exception):
    """A recording lacks a run or an answer, so the check does without it."""


class Unanswered(Unavailable, RecordingError):
    """The recording cannot answer a question. Unless the check catches this, the test fails."""


@dataclass
class Extra:
    label: Any  # plain data that says which rerun this is; None for what is never recorded
    largest: int | None = None  # gradients with more elements are not kept
    chain: str | None = None
    is_ordered: bool = True  # each of its calls may change the reference, and so the next one


EXTRA: ContextVar[Extra | None] = ContextVar("extra", default=None)
# Set while a test is recorded, so that checks ask for every extra that a faulty port would need.
REHEARSING: ContextVar[bool] = ContextVar("rehearsing", default=False)
IN_A_RUN: ContextVar[bool] = ContextVar("in a run", default=False)
OPTIONAL: ContextVar[bool] = ContextVar("optional", default=False)


def is_own_module(name: str) -> bool:
    return name.startswith("pytest_parity.")


@contextmanager
def extra(label: Any, largest: int | None = None) -> Iterator[None]:
    """Within one that is never recorded, no other is."""
    outer = EXTRA.get()
    inner = outer if outer and outer.label in (None, label) else Extra(label, largest)
    with _setting(EXTRA, inner):
        yield


@contextmanager
def off_the_record() -> Iterator[None]:
    with extra(None):
        yield


def is_off_the_record() -> bool:
    scope = EXTRA.get()
    return scope is not None and scope.label is None


def in_any_order(chain: str) -> AbstractContextManager[None]:
    """Each request is recorded by what it asks, under this key, even from off the record."""
    return _setting(EXTRA, Extra("in any order", chain=chain, is_ordered=False))


def on_the_record() -> AbstractContextManager[None]:
    return _setting(EXTRA, None)


def in_a_run() -> AbstractContextManager[None]:
    """A side's function is running."""
    return _setting(IN_A_RUN, True)


def if_recorded() -> AbstractContextManager[None]:
    """The calls made here are questions: they are recorded, but a recording may lack them."""
    return _setting(OPTIONAL, True)


def following_up() -> AbstractContextManager[None]:
    """For questions that depend on the candidate. They are not recorded, but once they were."""
    scope = EXTRA.get()
    if scope is not None and not scope.is_ordered:  # where no later key depends on them
        return nullcontext()
    return off_the_record() if REHEARSING.get() else if_recorded()


@contextmanager
def _setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
