"""Chats that take the rarer branches of a template: the usual ones, and those that it names."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from itertools import filterfalse
from typing import Any, NamedTuple

from ..backends.templates import TemplateWords

_SYSTEM = {"role": "system", "content": " Be brief.\n"}
_USER = {"role": "user", "content": " Is it cold? \n"}
_ANSWER = {"role": "assistant", "content": " No.\n"}
_THOUGHT = {"role": "assistant", "content": "<think>\nIt is June.\n</think>\n\nNo."}
_CITY = {"city": {"type": "string", "description": "Its name, as in Zo\u00eb"}}
_FUNCTION = {
    "name": "weather",
    "description": "Tells it.",
    "parameters": {"type": "object", "properties": _CITY, "required": ["city"]},
}
_TOOLS = [
    {"type": "function", "function": _FUNCTION | {"name": name}} for name in ("weather", "time")
]
_CALL_ID = "call12345"  # Mistral's templates insist on nine letters or digits
# Out of order, and with each kind of value and of character that `tojson` may write otherwise.
_ARGUMENTS = {"town": "Troms\u00f8 <&'\"\n", "days": [1, 2.5], "hourly": True, "after": None}
_RESULT = {"role": "tool", "name": "weather", "tool_call_id": _CALL_ID, "content": " 21 \n"}
_DOCUMENTS = [{"title": "Oslo", "text": "It is mild."}]

# `apply_chat_template` has these to itself, or gives them to the template.
_TAKEN = re.compile(
    r"messages|conversation|chat_template|tools|documents|add_generation_prompt|tokenize.*|self"
    r"|continue_final_message|padding|truncation|max_length|return_.*|.*_token|role|content"
)


class Chat(NamedTuple):
    about: str  # ends the sentence "they differ for a chat with"
    messages: list[dict[str, Any]]
    options: dict[str, Any] = {}  # noqa: RUF012


def chats_for(words: TemplateWords) -> Iterator[Chat]:
    """The plainest first. A template may refuse any of them."""
    for chat in (*_usual(), *_with_strings(words.tested), *_with_names(words)):
        yield chat
        prompting = {**chat.options, "add_generation_prompt": True}
        yield Chat(f"{chat.about}, and a generation prompt", chat.messages, prompting)


def _usual() -> Iterator[Chat]:
    yield Chat("one message", [_USER])
    yield Chat("an answer", [_USER, _ANSWER])
    yield Chat("a system prompt", [_SYSTEM, _USER, _ANSWER, _USER])
    yield Chat("an empty system prompt", [_SYSTEM | {"content": ""}, _USER])
    yield Chat("a later system prompt", [_USER, _ANSWER, _SYSTEM, _USER])
    yield Chat("thinking", [_USER, _THOUGHT, _USER, _THOUGHT])
    yield Chat("documents", [_USER], {"documents": _DOCUMENTS})
    yield Chat("tools", [_USER], {"tools": _TOOLS})
    yield Chat("tools and a system prompt", [_SYSTEM, _USER], {"tools": _TOOLS})
    for calls, text in ((1, ""), (1, "Wait."), (2, ""), (1, None)):
        yield _calling("a call of a tool", {"city": "Oslo"}, calls, text)
    yield _calling("a call with arguments of many kinds", _ARGUMENTS)
    # OpenAI's clients send them so.
    yield _calling("a call whose arguments are a string of JSON", json.dumps(_ARGUMENTS))
    for kind in ("text", "image", "audio", "video"):
        yield _in_parts(kind)


def _calling(about: str, arguments: Any, calls: int = 1, text: str | None = "") -> Chat:
    function = {"name": "weather", "arguments": arguments}
    call = {"id": _CALL_ID, "type": "function", "function": function}
    calling = _ANSWER | {"content": text, "tool_calls": [call] * calls}
    messages: list[Any] = [_USER, calling, *[_RESULT] * calls, _ANSWER, _USER]
    return Chat(about, messages, {"tools": _TOOLS})


def _in_parts(kind: str) -> Chat:
    messages = []
    for message in (_SYSTEM, _USER, _ANSWER, _USER):
        parts = [{"type": "text", "text": message["content"]}]
        if message is _USER:
            parts.insert(0, {"type": kind, kind: "a"})
        messages.append(message | {"content": parts})
    return Chat(f"a part of type {kind!r}", messages)


def _with_strings(strings: list[str]) -> Iterator[Chat]:
    """A template compares a role, a part's type or a text with its strings."""
    for string in strings:
        in_that_role = _USER | {"role": string}
        yield Chat(f"the role {string!r}", [in_that_role, _USER])
        yield Chat(f"the role {string!r}", [_USER, _ANSWER, in_that_role])
        yield _in_parts(string)
        messages = [m | {"content": f"a {string} b"} for m in (_SYSTEM, _USER, _ANSWER)]
        yield Chat(f"{string!r} in its text", messages)


def _with_names(words: TemplateWords) -> Iterator[Chat]:
    for name in filterfalse(_TAKEN.fullmatch, words.variables):
        for value in (True, False, "a text", *words.tested):
            yield Chat(f"{name}={value!r}", [_USER], {name: value})
        for switch in (True, False):
            options = {name: switch, "tools": _TOOLS}
            yield Chat(f"tools and {name}={switch}", [_SYSTEM, _USER, _THOUGHT, _USER], options)
    for name in filterfalse(_TAKEN.fullmatch, words.fields):
        messages = [message | {name: "a text"} for message in (_USER, _ANSWER, _USER, _ANSWER)]
        yield Chat(f"the field {name!r}", messages)
