"""Compares two tokenizers on awkward text, and shrinks a text on which they differ."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ..backends.loaders import schemes
from ..backends.tokenizers import SPECIAL, Tokenizer, load
from ..errors import UsageError
from ..inputs.awkward import CHATS, TEXTS
from ..inputs.first import Side
from ..phrases import count, listed
from ..results import Check, Finding, Row
from ..runners.models import as_model
from ..runners.paths import spec_for
from ..runners.recordings.scopes import following_up, if_recorded
from .rows import EXACT

NAME = "tokenizers"
MAX_SHOWN = 12
# Each try at a shorter text runs both tokenizers, which may be in other interpreters.
MAX_TRIES = 2000

Part = tuple[str, int, list[str]]  # its name, how many things were compared, and what differs


class _Raised(str):
    """Two sides that refuse a text agree on it, whatever they raise."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Raised)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __repr__(self) -> str:
        return f"raises {self}"


def tokenizers(reference: Any, candidate: Any, texts: str | Iterable[str] | None) -> Check:
    sides = _opened("reference", reference), _opened("candidate", candidate)
    own = [texts] if isinstance(texts, str) else list(texts or ())
    if not all(isinstance(text, str) for text in own):
        raise UsageError("texts= takes strings, as in texts=['a line of your own data']")
    added = [f"a{token} b {token}" for token in sides[0].added()[:MAX_SHOWN] if sides[1].added()]
    every = [*own, *TEXTS, *added]
    if all(isinstance(_safely(sides[0].encode, text), _Raised) for text in every):
        raise UsageError(
            f"the reference {_safely(sides[0].encode, 'a')!r} on every text; give a tokenizer, "
            "or a function from text to ids"
        )
    parts = list(_parts(*sides, every))
    rows = tuple(
        Row(name, not said, (), "str", (), "str", n, allowed=EXACT)
        if not said
        else Row(name, False, cause="tokenizer", detail=said[0])
        for name, n, said in parts
        if n
    )
    findings = tuple(
        Finding(name, name, "tokenizer", True, said[0], details=tuple(said[1:]))
        for name, _, said in parts
        if said
    )
    notes = [f"compared on {count(len(every), 'text')}: {', '.join(row.path for row in rows)}"]
    if lacking := [name for name, n, _ in parts if not n]:
        notes.append(f"a side does not show its {listed(lacking, len(lacking))}")
    notes += ["both sides are the very same object"] * (reference is candidate)
    return Check(NAME, NAME, rows, findings, tuple(notes), ref=reference, cand=candidate)


def _opened(label: str, value: Any) -> Tokenizer:
    """Where only a model has the tokenizer, as a GGUF file does, that is loaded."""
    if isinstance(value, (str, os.PathLike)):
        text = os.fspath(value)
        scheme, _, target = text.partition(":")
        known = schemes().get(scheme)
        if known.on_hub if known else not os.path.isfile(text):
            return Tokenizer(label, load(target if known else text))
        value = spec_for(text, None, {}).under(Path.cwd()).load()[0]
    if as_model(value) and not hasattr(value, "encode"):
        value = Side(label, value).tokenizers.get("tokenizer")
        if value is None:
            raise UsageError(f"the {label} is a model with no tokenizer; give the tokenizer itself")
    return Tokenizer(label, value)


def _parts(ref: Tokenizer, cand: Tokenizer, texts: list[str]) -> Iterator[Part]:
    sides = ref, cand
    ids = _on_texts([side.encode for side in sides], texts, partial(_tokens, sides))
    yield "ids", len(texts), ids
    # What follows from other ids is no second fault.
    trips = ref.decodes and cand.decodes
    decoded = [side.round_trip for side in sides]
    if trips and ids:
        with if_recorded():  # a recording has these calls whether or not the ids agree
            for text in texts:
                _safely(ref.round_trip, text)
    yield "round trips", len(texts) * trips, _on_texts(decoded, texts) if trips and not ids else []
    yield _equal("special tokens", *_special_ids(sides))
    yield _equal("padding side", *(side.padding_side() for side in sides))
    yield _equal("truncation", *(side.truncation() for side in sides))
    yield _equal("vocabulary", *(side.vocabulary() for side in sides))
    name, compared, said = _equal("pairs", *(_safely(side.pair, "Is it?", "No.") for side in sides))
    yield name, compared, [] if ids else said
    chats = [_equal("chat template", *(_safely(s.chat, chat) for s in sides)) for chat in CHATS]
    yield next((part for part in chats if part[2]), chats[0])


def _special_ids(sides: tuple[Tokenizer, Tokenizer]) -> list[dict[str, int | None] | None]:
    """A file may have to name a token that no text is given, so only its like can lack one."""
    found = [side.special_ids() for side in sides]
    if all(each and len(each) == len(SPECIAL) for each in found):
        return found
    return [each and {name: n for name, n in each.items() if n is not None} for each in found]


def _safely(function: Callable[..., Any], *args: Any) -> Any:
    try:
        return function(*args)
    except Exception as error:  # each library has types of its own
        return _Raised(f"{type(error).__name__} ({str(error).strip().rpartition(chr(10))[2]:.80})")


def _on_texts(
    functions: Sequence[Callable[[str], Any]],
    texts: list[str],
    show: Callable[[int, Any], str] = lambda side, value: repr(value),
) -> list[str]:
    def results(text: str) -> list[Any]:
        return [_safely(function, text) for function in functions]

    def differs(text: str) -> bool:
        ref, cand = results(text)
        return bool(ref != cand) and not isinstance(ref, _Raised)

    failing = sorted(filter(differs, texts), key=len)
    if not failing:
        return []
    with following_up():
        shortest = min((_shrunk(text, differs) for text in failing[:MAX_SHOWN]), key=len)
        values = results(shortest)
    start = 0
    if all(isinstance(value, list) for value in values):
        apart = next((n for n, (a, b) in enumerate(zip(*values)) if a != b), min(map(len, values)))
        start = apart - 2 if apart >= MAX_SHOWN else 0
    ref, cand = (
        "... " * bool(start) + show(n, v[start:] if start else v) for n, v in enumerate(values)
    )
    spelt = f" ({shortest!a})" * (not shortest.isascii())
    lead = f"{len(failing)} of {count(len(texts), 'text')} differ, and the shortest found is"
    return [f"{lead} {shortest!r:.200}{spelt}", f"reference  {ref}", f"candidate  {cand}"]


def _shrunk(text: str, differs: Callable[[str], bool]) -> str:
    """Pieces are cut out for as long as it still differs, down to single characters."""
    size, tries = len(text) // 2, 0
    while size and tries < MAX_TRIES:
        cuts = (text[:at] + text[at + size :] for at in range(0, len(text), size))
        tries += len(text) // size
        shorter = next((cut for cut in cuts if cut and differs(cut)), None)
        text, size = (
            (text, size // 2) if shorter is None else (shorter, min(size, len(shorter) // 2))
        )
    return text


def _tokens(sides: tuple[Tokenizer, Tokenizer], side: int, ids: Any) -> str:
    if isinstance(ids, _Raised):
        return repr(ids)
    with following_up():
        pieces = _safely(sides[side].pieces, ids[:MAX_SHOWN])
    named = f" {pieces}" if isinstance(pieces, list) and pieces else ""
    return f"{ids[:MAX_SHOWN]}{named}" + f" and {len(ids) - MAX_SHOWN} more" * (
        len(ids) > MAX_SHOWN
    )


def _equal(name: str, ref: Any, cand: Any) -> Part:
    if ref is None or cand is None:
        return name, 0, []
    if isinstance(ref, dict) and isinstance(cand, dict):
        keys = ref.keys() | cand.keys() if name == "vocabulary" else ref.keys() & cand.keys()
        odd = sorted(key for key in keys if ref.get(key) != cand.get(key))
        each = [f"{key!r} is {ref.get(key)} against {cand.get(key)}" for key in odd]
        return name, len(keys), [f"in the {name}, {listed(each)}"] * bool(odd)
    if ref == cand:
        return name, 1, []
    ref, cand = _from_where_they_part(ref, cand)
    return name, 1, [f"they differ in their {name}", f"reference  {ref}", f"candidate  {cand}"]


def _from_where_they_part(ref: Any, cand: Any) -> list[str]:
    if type(ref) is not str or type(cand) is not str:
        return [repr(ref), repr(cand)]
    first = next((n for n, (a, b) in enumerate(zip(ref, cand)) if a != b), min(len(ref), len(cand)))
    start = max(0, first - 30)
    cut = ("..." * bool(start) + repr(text[start : start + 70]) for text in (ref, cand))
    return [shown if text else "none" for shown, text in zip(cut, (ref, cand))]
