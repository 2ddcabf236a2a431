"""All that a tokenizer of transformers' gives beside its ids. These run in its own interpreter."""

from __future__ import annotations

import json
import random
import re
from contextlib import suppress
from typing import Any, Mapping, Sequence

_ROWS, _IDS_TO_A_ROW = 8, 24
_SECOND_TEXT = "No."
# A template may write the time, which must not part two renderings.
_DATE = "26 Jul 2024"


def details(tokenizer: Any, text: str) -> dict[str, Any]:
    """By the name under which a difference is reported."""
    marks = {"return_token_type_ids": True, "return_special_tokens_mask": True}
    alone = tokenizer(text, **marks, verbose=False)
    paired = tokenizer(text, _SECOND_TEXT, **marks, verbose=False)
    given = {
        "segments": [alone["token_type_ids"], paired["token_type_ids"]],
        "mask of special tokens": [alone["special_tokens_mask"], paired["special_tokens_mask"]],
        "decoding": _decoded(tokenizer, alone["input_ids"]),
    }
    with suppress(Exception):  # some refuse words, unless they add a space before each
        words = tokenizer(text.split(), is_split_into_words=True, verbose=False)
        given["ids of split words"] = words["input_ids"]
    if tokenizer.is_fast:
        given["pieces"] = alone.tokens()
        given["offsets"] = [list(span) for span in alone.encodings[0].offsets]
        given["word ids"] = alone.word_ids()
    return given


def _decoded(tokenizer: Any, ids: Sequence[int]) -> list[str]:
    """With its special tokens, and without."""
    return [tokenizer.decode(ids, skip_special_tokens=skip) for skip in (False, True)]


def generated_text(tokenizer: Any, added_ids: list[int]) -> list[str]:
    """Of ids in an order that no text is encoded to, but that a model may write."""
    draws = random.Random(0)
    rows = [draws.choices(range(len(tokenizer)), k=_IDS_TO_A_ROW) for _ in range(_ROWS)]
    return [text for row in (*rows, added_ids) for text in _decoded(tokenizer, row)]


def special_tokens(tokenizer: Any, usual_roles: Sequence[str]) -> list[str]:
    """Those beside the usual ones, each with its role if it has one."""
    roles = {role: t for role, t in tokenizer.special_tokens_map.items() if isinstance(t, str)}
    with_a_role = [f"{role} {t!r}" for role, t in roles.items() if role not in usual_roles]
    others = [repr(str(t)) for t in tokenizer.all_special_tokens if t not in roles.values()]
    return sorted([*with_a_role, *others])


def added_tokens(tokenizer: Any) -> dict[str, Any]:
    """How each is looked for in a text, by its content."""
    flags = {
        token.content: token.__getstate__() for token in tokenizer.added_tokens_decoder.values()
    }
    # One whose number another has since taken is still looked for, and has no flags.
    return {text: [number, flags.get(text)] for text, number in tokenizer.get_added_vocab().items()}


def merges(tokenizer: Any) -> list[list[str]]:
    """Empty if it has none, or does not show them."""
    if not tokenizer.is_fast:
        return []
    stated = json.loads(tokenizer.backend_tokenizer.to_str())["model"].get("merges", [])
    # Older releases write a pair as one string.
    return [pair.split(" ") if isinstance(pair, str) else pair for pair in stated]


def spelt(tokenizer: Any, pieces: Sequence[str]) -> list[str]:
    """The text of each piece, as it is within a line. One that is part of a character is empty."""
    start = tokenizer.tokenize("a")
    skipped = len(tokenizer.convert_tokens_to_string(start))
    texts = (tokenizer.convert_tokens_to_string([*start, piece])[skipped:] for piece in pieces)
    return ["" if "\ufffd" in text else text for text in texts]


def merged_texts(tokenizer: Any, left_out: str) -> list[str]:
    """Of each piece that a merge makes, but for those that match a pattern."""
    made = sorted({left + right for left, right in merges(tokenizer)})
    return spelt(tokenizer, [piece for piece in made if not re.fullmatch(left_out, piece)])


def templates(tokenizer: Any) -> dict[str, str]:
    """By name. Any tokenizer may be asked."""
    stated = getattr(tokenizer, "chat_template", None)
    if isinstance(stated, Mapping):
        return dict(stated)
    return {"default": stated} if isinstance(stated, str) and stated else {}


def rendered(tokenizer: Any, template: str, messages: Any, options: Mapping[str, Any]) -> str:
    given = {"strftime_now": lambda pattern: f"{_DATE} as {pattern}", **options}
    render = tokenizer.apply_chat_template
    return str(render(messages, chat_template=template, tokenize=False, **given))
