"""The special tokens of a runtime that keeps a table of its own, as llama.cpp does.

No text's ids show which tokens it hides when decoding, or at which it stops generating.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from ...backends.special_tokens import END_TOKENS, OWN_TABLE, SpecialToken, special_tokens
from ...backends.tokenizers import Tokenizer
from ...inputs.shipped import ShippedModel
from ...phrases import listed
from ...results import Check, Finding, Row
from ...verdict.gaps import accept_name
from ..examining.examination import Examination
from ..examining.spare_rows import table_size
from ..judging.texts import Raised, safely
from .tally import Tally

NAME = "special tokens"


class _Tokens(NamedTuple):
    model: ShippedModel
    by_id: dict[int, SpecialToken]

    @property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.model.label, self.model.tokenizers["tokenizer"])

    def is_control(self, id_: int) -> bool | None:
        return self.by_id[id_].is_control if id_ in self.by_id else False


def compare_special_tokens(examination: Examination, tally: Tally) -> None:
    reference, candidate = examination.pair.models
    has_own_table = any(OWN_TABLE in model.shipment.deployed for model in (reference, candidate))
    if not has_own_table or not (reference.tokenizers and candidate.tokenizers):
        return
    ref, cand = _tokens_of(reference), _tokens_of(candidate)
    if ref is None or cand is None:
        return
    file, other = (cand, ref) if OWN_TABLE in candidate.shipment.deployed else (ref, cand)
    differences = {
        "end tokens": [*_unheeded_ends(file, other), *_false_ends(file, other)],
        "token types": [*_other_types(ref, cand), *_found_needlessly(file, other)],
    }
    if any(differences.values()):
        tally.checks.append(_check(differences))


def _tokens_of(model: ShippedModel) -> _Tokens | None:
    ask = partial(model.function(special_tokens), model.tokenizers["tokenizer"])
    listing = model.archive.recall(NAME, ask)
    if listing is None:
        return None
    tokens = (SpecialToken(*fields) for fields in listing)
    return _Tokens(model, {token.id: token for token in tokens})


def _ends_in_generating(model: ShippedModel) -> list[int] | None:
    """None for a model with no generation settings."""
    settings = model.shipment.deployed.get("generation")
    if settings is None:
        return None
    ends = settings.get("generation_config.eos_token_id", [])
    return list(ends) if isinstance(ends, (list, tuple)) else [ends]


def _unheeded_ends(file: _Tokens, other: _Tokens) -> Iterator[str]:
    stops = file.model.shipment.deployed[OWN_TABLE][END_TOKENS]
    unheeded = [id_ for id_ in _ends_in_generating(other.model) or () if id_ not in stops]
    if unheeded and file.model.interface.decodes:
        yield (
            f"the {other.model.label} stops generating at {_named(unheeded, file)}, and the "
            f"{file.model.label} goes on; name that as the file's end of a text or of a turn"
        )


def _false_ends(file: _Tokens, other: _Tokens) -> Iterator[str]:
    """A further end does no harm if it is a control token, which no answer has in its text."""
    ends = _ends_in_generating(other.model)
    if ends is None:
        return
    stated = [token.id for token in file.by_id.values() if token.is_stated_end]
    false = [id_ for id_ in stated if id_ not in ends and other.is_control(id_) is False]
    if false:
        yield (
            f"the {file.model.label} stops generating at {_named(false, file)}, which is plain "
            f"text to the {other.model.label}; mend the file's ids of its end tokens"
        )


def _other_types(ref: _Tokens, cand: _Tokens) -> Iterator[str]:
    """A token that one side lacks altogether is for the comparison of the tokenizers."""
    shared = min(table_size(ref.model), table_size(cand.model)) or math.inf
    ids = sorted(id_ for id_ in ref.by_id.keys() | cand.by_id.keys() if id_ < shared)
    for hiding, showing in ((ref, cand), (cand, ref)):
        hidden = [id_ for id_ in ids if hiding.is_control(id_) and showing.is_control(id_) is False]
        if hidden:
            yield (
                f"only the {hiding.model.label} has {_named(hidden, hiding)} as a control token, "
                "which decoding leaves out; give it one type on both sides"
            )


def _found_needlessly(file: _Tokens, other: _Tokens) -> Iterator[str]:
    """A token of the file's table is cut out of any word, before the merges are applied."""

    def is_cut_otherwise(text: str) -> bool:
        expected = safely(other.tokenizer.encode, f"a{text}b")
        return not isinstance(expected, Raised) and expected != file.tokenizer.encode(f"a{text}b")

    lone = [token for token in file.by_id.values() if token.id not in other.by_id]
    with other.model.archive.asking():
        cut_out = [token.id for token in lone if is_cut_otherwise(token.text)]
    if cut_out:
        yield (
            f"the {file.model.label} cuts {_named(cut_out, file)} out of any text, as an added "
            f"token, and the {other.model.label} does not; give it one type on both sides"
        )


def _named(ids: list[int], tokens: _Tokens) -> str:
    return listed([_name_of(id_, tokens) for id_ in ids])


def _name_of(id_: int, tokens: _Tokens) -> str:
    token = tokens.by_id.get(id_)
    return f"{token.text!r} (id {id_})" if token else f"id {id_}"


def _check(differences: dict[str, list[str]]) -> Check:
    rows, findings = [], []
    for name, sentences in differences.items():
        if not sentences:
            continue
        message, *details = sentences
        rows.append(Row(name, False, cause="tokenizer", detail=message))
        accept = accept_name("tokenizer", name)
        findings.append(
            Finding(name, name, "tokenizer", True, message, details=tuple(details), accept=accept)
        )
    return Check(NAME, "tokenizers", tuple(rows), tuple(findings))
