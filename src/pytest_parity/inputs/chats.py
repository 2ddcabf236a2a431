"""Chats about pictures and speech. Each function gives a batch, and says in words what it is."""

from __future__ import annotations

from typing import Any

from ..backends.prompter import Chat
from . import samples

Batch = tuple[list[Chat], str]

SHORT = "What is this?"
LONG = "Say what these have in common, and then how they differ."


def one_picture() -> Batch:
    return [[_turn("user", _picture(0, 96, 128), SHORT)]], "a picture and text"


def several_pictures() -> Batch:
    """With a system prompt and an answer, which take other branches of a template."""
    chat = [
        _turn("system", "Be brief."),
        _turn("user", _picture(1, 131, 77), SHORT),
        _turn("assistant", "A sky."),
        _turn("user", "And this?", _picture(2, 64, 112)),
    ]
    rows = [chat, [_turn("user", _picture(3, 90, 90), SHORT)]]
    return rows, "a padded batch of two pictures and of one"


def a_picture_each() -> Batch:
    rows = [
        [_turn("user", _picture(1, 131, 77), LONG)],
        [_turn("user", _picture(2, 64, 112), SHORT)],
    ]
    return rows, "a padded batch of pictures"


def wide_picture() -> Batch:
    """Larger than the usual tile, and of a shape that needs few of them."""
    return [[_turn("user", _picture(4, 300, 900), SHORT)]], "a picture of 300 by 900 and text"


def one_sound() -> Batch:
    return [[_turn("user", _sound(0, 1), SHORT)]], "speech and text"


def several_sounds() -> Batch:
    rows = [
        [_turn("user", _sound(1, 2), _sound(2, 0.6), LONG)],
        [_turn("user", _sound(0, 1), SHORT)],
    ]
    return rows, "a padded batch of two sounds and of one"


def a_sound_each() -> Batch:
    rows = [[_turn("user", _sound(1, 2), LONG)], [_turn("user", _sound(2, 0.6), SHORT)]]
    return rows, "a padded batch of speech"


def text_alone() -> Batch:
    rows = [[_turn("user", LONG), _turn("assistant", "Nothing.")], [_turn("user", SHORT)]]
    return rows, "a padded batch of chats"


def _turn(role: str, *items: str | dict[str, Any]) -> dict[str, Any]:
    content = [{"type": "text", "text": item} if isinstance(item, str) else item for item in items]
    return {"role": role, "content": content}


def _picture(number: int, height: int, width: int) -> dict[str, Any]:
    """Without grain, a recording can keep what a processor makes of it in little room."""
    return {"type": "image", "image": samples.picture(number, height, width, grain=0)}


def _sound(number: int, times: float) -> dict[str, Any]:
    return {"type": "audio", "audio": samples.speech_of_length(number, times)}
