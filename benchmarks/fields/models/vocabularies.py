"""Small vocabularies of each kind. They are spelt out, since the trainers take no seed."""

from __future__ import annotations

import string
from collections.abc import Iterable

from tokenizers.pre_tokenizers import ByteLevel

WORDS = ["the", "and", "in", "is", "it", "of", "to", "on", "here", "cat", "sat", "was", "not"]
ENDINGS = ["ing", "er", "ed", "es", "at", "he"]
CHARACTERS = [*string.ascii_letters, *string.digits, *string.punctuation, "é", "中"]
BYTES = sorted(ByteLevel.alphabet())
SPACE = "▁"


def numbered(pieces: Iterable[str]) -> dict[str, int]:
    return {piece: index for index, piece in enumerate(dict.fromkeys(pieces))}


def merges_of(spellings: Iterable[list[str]]) -> list[tuple[str, str]]:
    """The merges that join each spelling from left to right."""
    merges = []
    for first, *others in spellings:
        joined = first
        for piece in others:
            merges.append((joined, piece))
            joined += piece
    return list(dict.fromkeys(merges))


def bpe(alphabet: list[str], merges: list[tuple[str, str]]) -> dict:
    merged = [left + right for left, right in merges]
    return {"vocab": numbered([*alphabet, *merged]), "merges": merges}


def merges_with_space(space: str) -> list[tuple[str, str]]:
    words = [[space, *word] for word in WORDS]
    endings = [list(ending) for ending in ENDINGS]
    return merges_of(words + endings)


def byte_bpe(*specials: str) -> dict:
    """As GPT-2 has."""
    return bpe([*specials, *BYTES], merges_with_space("Ġ"))


def fallback_bpe(*specials: str) -> dict:
    """As Llama 2 has: characters, and bytes for those that it lacks."""
    fallbacks = [f"<0x{byte:02X}>" for byte in range(256)]
    return bpe([*specials, *fallbacks, SPACE, *CHARACTERS], merges_with_space(SPACE))


def suffix_bpe(*specials: str) -> dict:
    """As CLIP has: the last piece of a word is marked."""
    last_bytes = [f"{byte}</w>" for byte in BYTES]
    spellings = [[*word[:-1], f"{word[-1]}</w>"] for word in WORDS]
    return bpe([*specials, *BYTES, *last_bytes], merges_of(spellings))


def word_pieces(*specials: str) -> dict[str, int]:
    inner = [f"##{piece}" for piece in [*string.ascii_letters, *string.digits, "é", *ENDINGS]]
    return numbered([*specials, *CHARACTERS, *inner, *WORDS])


def unigrams(*specials: str) -> list[tuple[str, float]]:
    pieces = [SPACE, *(SPACE + word for word in WORDS), *ENDINGS, *CHARACTERS]
    scored = [(piece, -3 - rank / 16) for rank, piece in enumerate(pieces)]
    return [(special, 0.0) for special in specials] + scored
