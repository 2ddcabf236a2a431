"""Finds the shortest text on which two functions differ, and shows where their results part."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ...errors import panics_as_errors
from ...phrases import count
from ...sides.recordings.scopes import Unavailable, following_up

MAX_SHOWN = 12
# Each try at a shorter text runs both functions, which may be in other interpreters.
MAX_TRIES = 2000
# Of two texts that differ, so many characters are shown before that, and in all.
SHOWN_BEFORE, SHOWN_IN_ALL = 30, 70


class Raised:
    """Two sides that refuse a text agree on it, whatever they raise."""

    def __init__(self, error: Exception) -> None:
        last_line = str(error).strip().rpartition("\n")[2]
        self._text = f"raises {type(error).__name__} ({last_line:.80})"
        self.is_unrecorded = isinstance(error, Unavailable)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Raised)

    def __repr__(self) -> str:
        return self._text


def safely(function: Callable[..., Any], *args: Any) -> Any:
    try:
        with panics_as_errors():
            return function(*args)
    except Exception as error:  # each library has types of its own
        return Raised(error)


def on_texts(
    functions: Sequence[Callable[[str], Any]],
    texts: list[str],
    show: Callable[[int, Any], str] = lambda side, value: repr(value),
    among: Callable[[str], bool] = lambda text: True,
) -> list[str]:
    """A sentence and its details, if the reference's function and the candidate's differ."""

    def results(text: str) -> list[Any]:
        return [safely(function, text) for function in functions]

    def differs(text: str) -> bool:
        ref, cand = results(text)
        return bool(ref != cand) and not isinstance(ref, Raised) and among(text)

    failing = sorted(filter(differs, texts), key=len)
    if not failing:
        return []
    with following_up():
        shortest = min((_shrunk(text, differs) for text in failing[:MAX_SHOWN]), key=len)
        ref, cand = results(shortest)
    text = f"{shortest!r:.200}" if shortest.isascii() else f"{shortest!r:.200} ({shortest!a})"
    lead = f"{len(failing)} of {count(len(texts), 'text')} differ, and the shortest found is {text}"
    both_are_ids = isinstance(ref, list) and isinstance(cand, list)
    if both_are_ids and (apart := _first_difference(ref, cand)) >= MAX_SHOWN:
        shown = f"... {show(0, ref[apart - 2 :])}", f"... {show(1, cand[apart - 2 :])}"
    else:
        shown = show(0, ref), show(1, cand)
    return [lead, f"reference  {shown[0]}", f"candidate  {shown[1]}"]


def _shrunk(text: str, differs: Callable[[str], bool]) -> str:
    """Pieces are cut out for as long as it still differs, down to single characters."""
    size, tries = len(text) // 2, 0
    while size and tries < MAX_TRIES:
        cuts = (text[:at] + text[at + size :] for at in range(0, len(text), size))
        tries += len(text) // size
        shorter = next((cut for cut in cuts if cut and differs(cut)), None)
        if shorter is None:
            size //= 2
        else:
            text, size = shorter, min(size, len(shorter) // 2)
    return text


def from_where_they_part(ref: Any, cand: Any) -> tuple[str, str]:
    if type(ref) is not str or type(cand) is not str:
        return repr(ref), repr(cand)
    start = max(0, _first_difference(ref, cand) - SHOWN_BEFORE)

    def excerpt(text: str) -> str:
        if not text:
            return "none"
        shown = repr(text[start : start + SHOWN_IN_ALL])
        return f"...{shown}" if start else shown

    return excerpt(ref), excerpt(cand)


def _first_difference(first: Sequence[Any], second: Sequence[Any]) -> int:
    unequal = (index for index, (a, b) in enumerate(zip(first, second)) if a != b)
    return next(unequal, min(len(first), len(second)))
