"""Asks a tokenizer one of the questions in `backends/tokenizer_details.py`, wherever it lives."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ...backends.tokenizers import Tokenizer
from ...sides.proxy import own_function
from ..judging.texts import Raised, safely


def ask(side: Tokenizer, question: Callable[..., Any], *args: Any) -> Any:
    """The answer, or `Raised`."""
    return safely(lambda: own_function(question, side.native)(side.native, *args))


def ask_both(sides: tuple[Tokenizer, Tokenizer], question: Callable[..., Any], *args: Any) -> Any:
    """Both answers, or None if a side has none, as a recording may not."""
    answers = [ask(side, question, *args) for side in sides]
    return None if any(isinstance(answer, Raised) for answer in answers) else answers
