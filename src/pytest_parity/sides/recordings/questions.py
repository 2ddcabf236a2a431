"""Tells a check's own questions from what the test asks. `scopes.py` says why that matters."""

from __future__ import annotations

import re
from typing import Any

from ..proxy import remote_of
from .scopes import IN_A_RUN, OPTIONAL, is_own_module
from .script import ACTS, kind_of_request

# The path of a proxy for a `py:` function. What that function returns has a longer one.
_FUNCTION = re.compile(r"py:([\w.]+:\w+)")
# How a manifest's `calls` show such a function being given one object and nothing else.
_CALL_ON_AN_OBJECT = re.compile(_FUNCTION.pattern + r"\(Proxy\)")


def is_question(operation: str, args: tuple[Any, ...]) -> bool:
    if operation == "model":
        return kind_of_request(operation, args) not in ACTS
    if operation == "resolve":
        return is_own_module(args[0])
    if operation == "call" and _own_function(_FUNCTION, remote_of(args[0]).path):
        # In a run, it passes the test's inputs on to the model.
        return not IN_A_RUN.get()
    return OPTIONAL.get() and operation in ("call", "getattr")


def function_asked_in(call: str) -> str | None:
    """If this entry of a manifest's `calls` is a question, its function as "module:name"."""
    return _own_function(_CALL_ON_AN_OBJECT, call)


def _own_function(pattern: re.Pattern[str], text: str) -> str | None:
    match = pattern.fullmatch(text)
    return match[1] if match and is_own_module(match[1]) else None
