"""Texts that need a merge or an added token, so that they show whether a tokenizer has it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import chain, islice, pairwise

from ...backends import tokenizer_details
from ...backends.tokenizers import Tokenizer
from ...sides.recordings.scopes import off_the_record
from ..judging.texts import Raised
from .asking import ask, ask_both

Merge = tuple[str, str]

# A piece of a vocabulary that is a plain word, with the mark of a space before it or none.
_WORD = re.compile(r"([\u0120\u2581]?)([A-Za-z]{2,})")
WORDS_TO_A_TEXT = 60  # under the shortest limit that a tokenizer warns of
# One text that shows a difference is enough, so of many that differ only the first are tried.
MAX_TOKENS, MAX_SHARED_TOKENS, MAX_MERGES = 64, 8, 32
MAX_LONGER_PIECES, MAX_RIVALS = 8, 24


def texts_of_the_vocabulary(side: Tokenizer) -> list[str]:
    """Each piece as a word, which needs the merges that make it. The other side may be any."""
    pieces = sorted(side.vocabulary() or ())
    matches = filter(None, map(_WORD.fullmatch, pieces))
    words = [f" {match[2]}" if match[1] else f"\n{match[2]}" for match in matches]
    others = ask(side, tokenizer_details.merged_texts, _WORD.pattern)
    return [*_joined(words), *_joined(_as_words(others))]


def texts_of_other_tokens(ref: Tokenizer, cand: Tokenizer) -> list[str]:
    """Around each added token that the two have otherwise, and around a few that they share."""
    tables = ask_both((ref, cand), tokenizer_details.added_tokens)
    if tables is None:
        return []
    of_ref, of_cand = tables
    # A recording is made of the reference against itself, and is to serve for any port.
    is_rehearsal = ref.native is cand.native
    tokens = [t for t in {**of_ref, **of_cand} if is_rehearsal or of_ref.get(t) != of_cand.get(t)]
    tokens = [*tokens[:MAX_TOKENS], *ref.added()[:MAX_SHARED_TOKENS]]
    return list(map(_around, dict.fromkeys(tokens)))


def _around(token: str) -> str:
    """It shows whether a token takes the spaces beside it, is found in a word, or is normalised."""
    return f"{token}a  {token}  b{token}c {token.swapcase()} {token}\u0338"


def texts_of_other_merges(ref: Tokenizer, cand: Tokenizer) -> list[str]:
    """For each merge that one side lacks, or has in another place."""
    with off_the_record():
        answers = ask_both((ref, cand), tokenizer_details.merges)
        if answers is None or answers[0] == answers[1]:
            return []
        of_ref, of_cand = ([(left, right) for left, right in merges] for merges in answers)
        every = list(dict.fromkeys([*of_ref, *of_cand]))
        differing = islice(_other_merges(of_ref, of_cand), MAX_MERGES)
        pieces = dict.fromkeys(chain.from_iterable(_needing(merge, every) for merge in differing))
        words = _as_words(ask(ref, tokenizer_details.spelt, list(pieces)))
    # A piece within a word is merged even where a whole word is looked up at once.
    return _joined([*words, *(f"{word}q" for word in words)])


def _other_merges(ref: list[Merge], cand: list[Merge]) -> Iterator[Merge]:
    shared = set(ref) & set(cand)
    yield from (merge for merge in (*ref, *cand) if merge not in shared)
    ref_order, cand_order = ([merge for merge in side if merge in shared] for side in (ref, cand))
    # One that has moved has other neighbours, while those that it has passed only shift.
    neighbours = set(pairwise(cand_order))
    for adjacent in pairwise(ref_order):
        if adjacent not in neighbours:
            yield from adjacent


def _needing(merge: Merge, merges: list[Merge]) -> Iterator[str]:
    """Its piece and some that hold it, alone and where another merge competes for an end."""
    piece = "".join(merge)
    longer = (left + right for left, right in merges if piece in left or piece in right)
    for held in (piece, *islice(longer, MAX_LONGER_PIECES)):
        yield held
        yield from islice(
            (held + right for left, right in merges if held.endswith(left)), MAX_RIVALS
        )
        yield from islice(
            (left + held for left, right in merges if held.startswith(right)), MAX_RIVALS
        )


def _as_words(texts: list[str] | Raised) -> list[str]:
    """A space before a word is merged into it, and a line break is not."""
    if isinstance(texts, Raised):
        return []
    return [text if text.startswith(" ") else f"\n{text}" for text in texts if text]


def _joined(words: list[str]) -> list[str]:
    starts = range(0, len(words), WORDS_TO_A_TEXT)
    return ["".join(words[start : start + WORDS_TO_A_TEXT]) for start in starts]
