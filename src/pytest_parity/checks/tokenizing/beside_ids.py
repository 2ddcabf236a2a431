"""What two tokenizers give beside equal ids: segments, offsets, and the text of generated ids."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache, partial
from typing import Any

from ...backends import tokenizer_details
from ...backends.tokenizers import SPECIAL, Tokenizer
from ...phrases import listed
from ..judging.texts import Raised, from_where_they_part, on_texts, safely
from .asking import ask, ask_both

Tokenizers = tuple[Tokenizer, Tokenizer]
# A part's name, and a sentence with its details.
Difference = tuple[str, list[str]]
_DECODING = "decoding"


def differences_beside_ids(
    sides: Tokenizers, texts: list[str], decodes: bool
) -> dict[str, list[str]]:
    differing = dict(_in_details(sides, texts))
    differing.update(_in_special_tokens(sides))
    if not decodes:
        differing.pop(_DECODING, None)
    elif _DECODING not in differing:
        differing.update(_in_generated_text(sides))
    return differing


def _in_details(sides: Tokenizers, texts: list[str]) -> Iterator[Difference]:
    @cache
    def details(text: str) -> list[dict[str, Any]]:
        """Of each side. What follows from other ids is no second fault, so those have none."""
        ref_ids, cand_ids = (safely(side.encode, text) for side in sides)
        answers = ask_both(sides, tokenizer_details.details, text) if ref_ids == cand_ids else None
        return answers or [{}, {}]

    def detail(index: int, name: str, text: str) -> Any:
        is_shown = all(name in given for given in details(text))
        return details(text)[index][name] if is_shown else None

    for name in dict.fromkeys(name for text in texts for name in details(text)[0]):
        if difference := on_texts([partial(detail, index, name) for index in (0, 1)], texts):
            yield name, difference


def _in_special_tokens(sides: Tokenizers) -> Iterator[Difference]:
    answers = ask_both(
        sides, tokenizer_details.special_tokens, [f"{role}_token" for role in SPECIAL]
    )
    if answers is None or answers[0] == answers[1]:
        return
    sentences = []
    for label, tokens, others in zip(("reference", "candidate"), answers, answers[::-1]):
        if lone := [token for token in tokens if token not in others]:
            sentences.append(f"only the {label} has {listed(lone)}")
    if sentences:
        yield "further special tokens", [", and ".join(sentences)]


def _in_generated_text(sides: Tokenizers) -> Iterator[Difference]:
    added_ids = sorted(sides[0].added_ids().values())
    ref, cand = (ask(side, tokenizer_details.generated_text, added_ids) for side in sides)
    if isinstance(ref, Raised) or isinstance(cand, Raised) or ref == cand:
        return
    if sides[0].vocabulary() != sides[1].vocabulary():  # which says more
        return
    of_ref, of_cand = from_where_they_part("\n".join(ref), "\n".join(cand))
    yield (
        _DECODING,
        ["they make other text of the same ids", f"reference  {of_ref}", f"candidate  {of_cand}"],
    )
