"""The tokens that a tokenizer finds whole in a text, as plain data. This runs beside the model."""

from __future__ import annotations

from typing import Any, NamedTuple

# The group of deployed settings of a runtime that keeps a table of special tokens of its own, and
# in it the ids at which that stops generating.
OWN_TABLE, END_TOKENS = "special tokens", "end_tokens"


class SpecialToken(NamedTuple):
    """Stored data."""

    id: int
    text: str
    is_control: bool | None  # it is left out of decoded text. None if either would be right
    is_stated_end: bool = False  # a file names it as the end of a text, a turn or a message


def special_tokens(tokenizer: Any) -> list[SpecialToken] | None:
    """None if the tokenizer does not show them."""
    if hasattr(tokenizer, "typed_tokens"):
        return list(tokenizer.typed_tokens())
    added = getattr(tokenizer, "added_tokens_decoder", None)
    if added is None:
        return None
    return [SpecialToken(id_, token.content, token.special) for id_, token in added.items()]
