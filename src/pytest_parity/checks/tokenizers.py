"""Compares two tokenizers on awkward text, and shrinks a text on which they differ."""

from __future__ import annotations

import os
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal

from ..backends.loaders import schemes
from ..backends.tokenizers import SPECIAL, Tokenizer, load
from ..errors import UsageError
from ..inputs.awkward import CHATS, TEXTS
from ..inputs.shipped import ShippedModel
from ..phrases import count, listed
from ..results import Check, Finding, Row
from ..sides.models import as_model
from ..sides.paths import spec_for
from ..sides.recordings.scopes import Unavailable, following_up, if_recorded
from ..verdict.gaps import accept_name
from .rows import EXACT

NAME = "tokenizers"
MAX_SHOWN = 12
# Each try at a shorter text runs both tokenizers, which may be in other interpreters.
MAX_TRIES = 2000
_NORMAL_FORMS: tuple[Literal["NFC", "NFD", "NFKC", "NFKD"], ...] = ("NFC", "NFD", "NFKC", "NFKD")

Part = tuple[str, int, list[str]]  # its name, how many things were compared, and what differs


class _Raised(str):
    """Two sides that refuse a text agree on it, whatever they raise."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Raised)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __repr__(self) -> str:
        return f"raises {self}"


def tokenizers(
    reference: Any, candidate: Any, texts: str | Iterable[str] | None, decodes: bool = True
) -> Check:
    """Without `decodes`, the way back from ids to text does not matter."""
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
    parts = list(_parts(*sides, every, decodes))
    rows = tuple(
        Row(name, not said, (), "str", (), "str", n, allowed=EXACT)
        if not said
        else Row(name, False, cause="tokenizer", detail=said[0])
        for name, n, said in parts
        if n
    )
    findings = tuple(
        Finding(
            name, name, "tokenizer", True, said[0], details=tuple(said[1:]), accept=_accept(name)
        )
        for name, _, said in parts
        if said
    )
    notes = [f"compared on {count(len(every), 'text')}: {', '.join(row.path for row in rows)}"]
    if lacking := [name for name, n, _ in parts if not n]:
        notes.append(f"a side does not show its {listed(lacking, len(lacking))}")
    notes += ["both sides are the very same object"] * (reference is candidate)
    return Check(NAME, NAME, rows, findings, tuple(notes), ref=reference, cand=candidate)


def _accept(part: str) -> str:
    """Other ids for plain text make another model, which nobody may wave through."""
    return "" if part == "ids" else accept_name("tokenizer", part)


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
        value = ShippedModel(label, value).tokenizers.get("tokenizer")
        if value is None:
            raise UsageError(f"the {label} is a model with no tokenizer; give the tokenizer itself")
    return Tokenizer(label, value)


def _parts(ref: Tokenizer, cand: Tokenizer, texts: list[str], decodes: bool) -> Iterator[Part]:
    sides = ref, cand
    encoders, show = [side.encode for side in sides], partial(_tokens, sides)
    unnormalised: set[str] = set()

    def is_other_fault(text: str) -> bool:
        with following_up():
            if _only_one_normalises(sides, text):
                unnormalised.add(text)
        return text not in unnormalised

    ids = _on_texts(encoders, texts, show, among=is_other_fault)
    yield "ids", len(texts), ids
    # A runtime may have no such step, as llama.cpp has none, so this is a difference of its own.
    affected = [text for text in texts if text in unnormalised]
    if affected and not ids:
        with following_up():
            said = _on_texts(encoders, affected, show, partial(_only_one_normalises, sides))
        yield "unicode normalisation", len(affected), said
    if not ids and (spelt_out := _spelt_out(ref, cand)):
        yield "added tokens", len(spelt_out), [f"the candidate spells out {listed(spelt_out)}"]
    if decodes:
        yield _round_trips(sides, texts, unnormalised, ids_differ=bool(ids))
    yield from _of_settings(sides, ids_differ=bool(ids))


def _round_trips(
    sides: tuple[Tokenizer, Tokenizer], texts: list[str], left_out: set[str], ids_differ: bool
) -> Part:
    if not all(side.decodes for side in sides):
        return "round trips", 0, []
    if ids_differ:  # what follows from other ids is no second fault
        with if_recorded():  # a recording has these calls whether or not the ids agree
            for text in texts:
                _safely(sides[0].round_trip, text)
        return "round trips", len(texts), []
    decoders = [side.round_trip for side in sides]
    said = _on_texts(decoders, texts, among=lambda text: text not in left_out)
    return "round trips", len(texts), said


def _of_settings(sides: tuple[Tokenizer, Tokenizer], ids_differ: bool) -> Iterator[Part]:
    yield _equal("special tokens", *_special_ids(sides))
    yield _equal("padding side", *(side.padding_side() for side in sides))
    name, compared, said = _equal("attention mask", *(side.gives_a_mask() for side in sides))
    if said:
        yield name, compared, said
    yield _equal("truncation", *(side.truncation() for side in sides))
    yield _equal("vocabulary", *(side.vocabulary() for side in sides))
    name, compared, said = _equal("pairs", *(_safely(side.pair, "Is it?", "No.") for side in sides))
    yield name, compared, [] if ids_differ else said
    chats = [_equal("chat template", *(_safely(s.chat, chat) for s in sides)) for chat in CHATS]
    yield next((part for part in chats if part[2]), chats[0])


def _only_one_normalises(sides: tuple[Tokenizer, Tokenizer], text: str) -> bool:
    """Whether the two agree on a normal form of this text, which one of them takes it for."""
    forms = {unicodedata.normalize(form, text) for form in _NORMAL_FORMS} - {text}
    if not forms:
        return False
    as_given = [_safely(side.encode, text) for side in sides]
    for form in forms if as_given[0] != as_given[1] else ():
        ref, cand = (_safely(side.encode, form) for side in sides)
        if ref == cand and ref in as_given:
            return True
    return False


def _spelt_out(ref: Tokenizer, cand: Tokenizer) -> list[str]:
    """The reference's added tokens that the candidate does not find in a text."""
    if not cand.finds_added:
        return []
    with suppress(Unavailable), if_recorded():
        lost = [token for token, id_ in ref.added_ids().items() if id_ not in cand.encode(token)]
        with following_up():
            return [repr(token) for token in lost if ref.encode(token) != cand.encode(token)]
    return []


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
    among: Callable[[str], bool] = lambda text: True,
) -> list[str]:
    def results(text: str) -> list[Any]:
        return [_safely(function, text) for function in functions]

    def differs(text: str) -> bool:
        ref, cand = results(text)
        return bool(ref != cand) and not isinstance(ref, _Raised) and among(text)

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
