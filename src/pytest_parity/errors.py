"""The exceptions that users meet."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Iterable, Iterator


class ParityError(AssertionError):
    """A check failed. The message is the report."""


class UsageError(ValueError):
    """Bad input. The message names the cause and the remedy."""


class WorkerError(RuntimeError):
    """A model in another interpreter raised, or that interpreter died."""


@contextmanager
def panics_as_errors() -> Iterator[None]:
    """A library in Rust, as `tokenizers` is, refuses some files with what is no `Exception`."""
    try:
        yield
    except BaseException as error:
        if type(error).__name__ != "PanicException":  # no module exports that class
            raise
        raise RuntimeError(f"its library panicked: {error}") from error


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__


def suggest(word: object, known: Iterable[str]) -> str:
    """The remedy for a misspelt word: the nearest known one, or else all of them."""
    import difflib  # here, since every pytest run imports this module

    choices = list(known)
    near = difflib.get_close_matches(str(word), choices, n=1)
    if near:
        return f"did you mean {near[0]!r}?"
    more = ", ..." if len(choices) > 12 else ""
    return f"use one of {', '.join(map(repr, choices[:12]))}{more}"
