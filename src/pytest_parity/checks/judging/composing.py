"""A tokenizer whose library cannot compose accents, beside one that normalises its text to NFC.

No port to that library could have the step, so it is given text that was composed already. Any
other normalising, such as NFKC's of ligatures, then still shows as a difference.
"""

from __future__ import annotations

import unicodedata

from ...backends.tokenizers import Tokenizer
from ...inputs.awkward import TEXTS
from ...sides.recordings.scopes import following_up
from .texts import Raised, safely

# A recording has the reference's ids for this one.
_DECOMPOSED = next(text for text in TEXTS if "e\u0301" in text)


def composing_alike(
    ref: Tokenizer, cand: Tokenizer
) -> tuple[tuple[Tokenizer, Tokenizer], list[str]]:
    """The two sides, and a note if one of them is now given composed text."""
    with following_up():
        if composing := _made_to_compose(cand, ref):
            return (ref, composing), [_note("reference", "candidate")]
        if composing := _made_to_compose(ref, cand):
            return (composing, cand), [_note("candidate", "reference")]
    return (ref, cand), []


def _made_to_compose(side: Tokenizer, other: Tokenizer) -> Tokenizer | None:
    after_nfc = safely(getattr, side.native, "after_nfc")
    if isinstance(after_nfc, Raised):
        return None
    composed = side.encode(unicodedata.normalize("NFC", _DECOMPOSED))
    if side.encode(_DECOMPOSED) == composed or safely(other.encode, _DECOMPOSED) != composed:
        return None
    return Tokenizer("tokenizer", after_nfc())


def _note(composing: str, lacking: str) -> str:
    return (
        f"only the {composing} normalises accents. The {lacking}'s library has no such step, so "
        "it was given text in NFC, as its callers should give it"
    )
