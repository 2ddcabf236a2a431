"""Compares two tokenizers on awkward text, and shrinks a text on which they differ."""

from __future__ import annotations

import os
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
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
from .judging.composing import composing_alike
from .judging.rows import EXACT
from .judging.texts import MAX_SHOWN, Raised, from_where_they_part, on_texts, safely

NAME = "tokenizers"
_NORMAL_FORMS: tuple[Literal["NFC", "NFD", "NFKC", "NFKD"], ...] = ("NFC", "NFD", "NFKC", "NFKD")

Tokenizers = tuple[Tokenizer, Tokenizer]


@dataclass(frozen=True)
class Aspect:
    """One thing in which two tokenizers may differ."""

    name: str
    compared: int = 0  # none, if a side does not show it
    difference: Sequence[str] = ()  # a sentence, and then its details


def tokenizers(
    reference: Any, candidate: Any, texts: str | Iterable[str] | None, decodes: bool = True
) -> Check:
    """Without `decodes`, the way back from ids to text does not matter."""
    sides, remarks = composing_alike(
        _opened("reference", reference), _opened("candidate", candidate)
    )
    every_text = _texts_for(sides, texts)
    aspects = list(_aspects(sides, every_text, decodes))
    rows = tuple(_row(aspect) for aspect in aspects if aspect.compared)
    findings = tuple(_finding(aspect) for aspect in aspects if aspect.difference)
    names = ", ".join(row.path for row in rows)
    notes = [f"compared on {count(len(every_text), 'text')}: {names}", *remarks]
    if lacking := [aspect.name for aspect in aspects if not aspect.compared]:
        notes.append(f"a side does not show its {listed(lacking, len(lacking))}")
    if reference is candidate:
        notes.append("both sides are the very same object")
    return Check(NAME, NAME, rows, findings, tuple(notes), ref=reference, cand=candidate)


def rehearse_tokenizer(reference: Any, texts: list[str]) -> None:
    """Ask it all that a comparison with any other would."""
    with suppress(UsageError):  # it takes no text, which the comparison itself will say
        tokenizers(reference, reference, texts)


def _opened(label: str, value: Any) -> Tokenizer:
    """Where only a model has the tokenizer, as a GGUF file does, that is loaded."""
    if isinstance(value, (str, os.PathLike)):
        text = os.fspath(value)
        prefix, _, target = text.partition(":")
        scheme = schemes().get(prefix)
        if scheme is None and not os.path.isfile(text):  # a folder, or a name on the hub
            return Tokenizer(label, load(text))
        if scheme is not None and scheme.on_hub:
            return Tokenizer(label, load(target))
        value = spec_for(text, None, {}).under(Path.cwd()).load()[0]
    if as_model(value) and not hasattr(value, "encode"):
        value = ShippedModel(label, value).tokenizers.get("tokenizer")
        if value is None:
            raise UsageError(f"the {label} is a model with no tokenizer; give the tokenizer itself")
    return Tokenizer(label, value)


def _texts_for(sides: Tokenizers, given: str | Iterable[str] | None) -> list[str]:
    ref, cand = sides
    texts = [given] if isinstance(given, str) else list(given or ())
    if not all(isinstance(text, str) for text in texts):
        raise UsageError("texts= takes strings, as in texts=['a line of your own data']")
    texts += TEXTS
    special = ref.added()[:MAX_SHOWN]
    if special and cand.added():
        texts += [f"a{token} b {token}" for token in special]
    if all(isinstance(safely(ref.encode, text), Raised) for text in texts):
        raise UsageError(
            f"the reference {safely(ref.encode, 'a')!r} on every text; give a tokenizer, "
            "or a function from text to ids"
        )
    return texts


def _row(aspect: Aspect) -> Row:
    if aspect.difference:
        return Row(aspect.name, False, cause="tokenizer", detail=aspect.difference[0])
    return Row(aspect.name, True, (), "str", (), "str", aspect.compared, allowed=EXACT)


def _finding(aspect: Aspect) -> Finding:
    name, (message, *details) = aspect.name, aspect.difference
    # Other ids for plain text make another model, which nobody may wave through.
    accept = "" if name == "ids" else accept_name("tokenizer", name)
    return Finding(name, name, "tokenizer", True, message, details=tuple(details), accept=accept)


def _aspects(sides: Tokenizers, texts: list[str], decodes: bool) -> Iterator[Aspect]:
    encoders, show = [side.encode for side in sides], partial(_tokens, sides)
    unnormalised: set[str] = set()

    def is_another_fault(text: str) -> bool:
        with following_up():
            if _only_one_normalises(sides, text):
                unnormalised.add(text)
        return text not in unnormalised

    other_ids = on_texts(encoders, texts, show, among=is_another_fault)
    yield Aspect("ids", len(texts), other_ids)
    # A runtime may have no such step, as llama.cpp has none, so this is a difference of its own.
    affected = [text for text in texts if text in unnormalised]
    if affected and not other_ids:
        with following_up():
            difference = on_texts(encoders, affected, show, partial(_only_one_normalises, sides))
        yield Aspect("unicode normalisation", len(affected), difference)
    if not other_ids and (spelt_out := _spelt_out(*sides)):
        message = f"the candidate spells out {listed(spelt_out)}"
        yield Aspect("added tokens", len(spelt_out), [message])
    if decodes:
        yield _round_trips(sides, texts, unnormalised, ids_differ=bool(other_ids))
    yield from _of_settings(sides, ids_differ=bool(other_ids))


def _round_trips(
    sides: Tokenizers, texts: list[str], left_out: set[str], ids_differ: bool
) -> Aspect:
    name = "round trips"
    if not all(side.decodes for side in sides):
        return Aspect(name)
    if ids_differ:  # what follows from other ids is no second fault
        with if_recorded():  # a recording has these calls whether or not the ids agree
            for text in texts:
                safely(sides[0].round_trip, text)
        return Aspect(name, len(texts))
    decoders = [side.round_trip for side in sides]
    return Aspect(name, len(texts), on_texts(decoders, texts, among=lambda t: t not in left_out))


def _of_settings(sides: Tokenizers, ids_differ: bool) -> Iterator[Aspect]:
    yield _equal("special tokens", *_special_ids(sides))
    yield _equal("padding side", *(side.padding_side() for side in sides))
    mask = _equal("attention mask", *(side.gives_a_mask() for side in sides))
    if mask.difference:
        yield mask
    yield _equal("truncation", *(side.truncation() for side in sides))
    yield _equal("vocabulary", *(side.vocabulary() for side in sides))
    pairs = _equal("pairs", *(safely(side.pair, "Is it?", "No.") for side in sides))
    yield Aspect(pairs.name, pairs.compared) if ids_differ else pairs
    chats = [_equal("chat template", *(safely(s.chat, chat) for s in sides)) for chat in CHATS]
    yield next((chat for chat in chats if chat.difference), chats[0])


def _only_one_normalises(sides: Tokenizers, text: str) -> bool:
    """Whether the two agree on a normal form of this text, which one of them takes it for."""
    forms = {unicodedata.normalize(form, text) for form in _NORMAL_FORMS} - {text}
    if not forms:
        return False
    as_given = [safely(side.encode, text) for side in sides]
    if as_given[0] == as_given[1]:
        return False
    for form in forms:
        ref, cand = (safely(side.encode, form) for side in sides)
        if ref == cand and ref in as_given:
            return True
    return False


def _spelt_out(ref: Tokenizer, cand: Tokenizer) -> list[str]:
    """The reference's added tokens that the candidate does not find in a text."""
    if not cand.finds_added:
        return []
    with suppress(Unavailable), if_recorded():
        added = ref.added_ids()
        lost = [token for token, id_ in added.items() if id_ not in cand.encode(token)]
        with following_up():
            return [repr(token) for token in lost if _is_found(ref, token, cand.encode(token))]
    return []


def _is_found(ref: Tokenizer, token: str, cand_ids: list[int]) -> bool:
    """Whether the reference makes something else of a token than the candidate's pieces."""
    try:
        return ref.encode(token) != cand_ids
    except Unavailable:  # the port of that time found it, and so agreed with the reference
        return True


def _special_ids(sides: Tokenizers) -> list[dict[str, int | None] | None]:
    """A file may have to name a token that no text is given, so only its like can lack one."""
    tables = [side.special_ids() for side in sides]
    if all(table and len(table) == len(SPECIAL) for table in tables):
        return tables
    return [table and {name: n for name, n in table.items() if n is not None} for table in tables]


def _tokens(sides: Tokenizers, side: int, ids: Any) -> str:
    if isinstance(ids, Raised):
        return repr(ids)
    shown = str(ids[:MAX_SHOWN])
    with following_up():
        pieces = safely(sides[side].pieces, ids[:MAX_SHOWN])
    if isinstance(pieces, list) and pieces:
        shown += f" {pieces}"
    if len(ids) > MAX_SHOWN:
        shown += f" and {len(ids) - MAX_SHOWN} more"
    return shown


def _equal(name: str, ref: Any, cand: Any) -> Aspect:
    is_unknown = isinstance(ref, Raised) and ref.is_unrecorded
    if ref is None or cand is None or is_unknown:
        return Aspect(name)
    if isinstance(ref, dict) and isinstance(cand, dict):
        return _equal_tables(name, ref, cand)
    if ref == cand:
        return Aspect(name, 1)
    ref, cand = from_where_they_part(ref, cand)
    details = f"reference  {ref}", f"candidate  {cand}"
    return Aspect(name, 1, [f"they differ in their {name}", *details])


def _equal_tables(name: str, ref: dict[str, Any], cand: dict[str, Any]) -> Aspect:
    keys = ref.keys() | cand.keys() if name == "vocabulary" else ref.keys() & cand.keys()
    unequal = sorted(key for key in keys if ref.get(key) != cand.get(key))
    if not unequal:
        return Aspect(name, len(keys))
    entries = [f"{key!r} is {ref.get(key)} against {cand.get(key)}" for key in unequal]
    return Aspect(name, len(keys), [f"in the {name}, {listed(entries)}"])
