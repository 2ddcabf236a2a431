"""One view of the tokenizers of transformers, tokenizers, sentencepiece, tiktoken and fairseq."""

from __future__ import annotations

import os
from typing import Any

from .. import backends
from ..errors import UsageError, first_line, panics_as_errors

FILES = ("tokenizer_config.json", "tokenizer.json", "vocab.json", "vocab.txt")
# With those that a tokenizer may also read, but that do not make one alone.
EVERY_FILE = (
    *FILES,
    *("merges.txt", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja"),
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model"),
)
SPECIAL = ("bos", "eos", "pad", "unk", "cls", "sep", "mask")


class Tokenizer:
    """Of an object with `encode`, or a function from text to ids. What it lacks is None."""

    def __init__(self, label: str, native: Any) -> None:
        self.native = native
        self._encode = getattr(native, "encode", native)
        if not callable(self._encode) or backends.is_tensor(native):
            raise UsageError(
                f"the {label} is a {type(native).__name__}, not a tokenizer; give an object with "
                "encode(), a function from text to ids, or a model's folder or name"
            )

    def _get(self, *names: str) -> Any:
        """The first of these attributes that it has, since each library has its own name."""
        values = (getattr(self.native, name, None) for name in names)
        return next((value for value in values if value is not None), None)

    @property
    def is_of_transformers(self) -> bool:
        return self._get("special_tokens_map") is not None

    def encode(self, text: str) -> list[int]:
        return _ids(self._encode(text))

    @property
    def decodes(self) -> bool:
        return callable(self._get("decode"))

    def round_trip(self, text: str) -> str:
        encoded = self._encode(text)
        given = encoded if backends.is_tensor(encoded) else _ids(encoded)
        try:  # libraries differ in whether they show special tokens, unless they are told
            return str(self.native.decode(given, skip_special_tokens=True))
        except Exception:
            return str(self.native.decode(given))

    def pieces(self, ids: list[int]) -> list[str] | None:
        piece_of = self._get("convert_ids_to_tokens", "id_to_token", "id_to_piece")
        return [str(piece_of(token)) for token in ids] if piece_of else None

    def pair(self, first: str, second: str) -> list[list[int]] | None:
        """The ids and segments of two texts."""
        if self._get("model_input_names") is None:
            return None
        encoded = self.native(first, second)
        return [list(encoded[key]) for key in ("input_ids", "token_type_ids") if key in encoded]

    def vocabulary(self) -> dict[str, int] | None:
        table = self._get("get_vocab")
        return dict(table()) if table else None

    def special_ids(self) -> dict[str, int | None] | None:
        if self.is_of_transformers:
            return {name: self._get(f"{name}_token_id") for name in SPECIAL}
        ids: dict[str, int | None] = {}
        for name in SPECIAL:
            token = self._get(f"{name}_id")
            if callable(token):  # sentencepiece has methods, which give -1 for none
                token = token()
            if token is not None and token >= 0:
                ids[name] = token
        return ids or None

    def added(self) -> list[str]:
        return [*map(str, self._get("all_special_tokens") or ())]

    def added_ids(self) -> dict[str, int]:
        table = self._get("get_added_vocab")
        return dict(table()) if table else {}

    @property
    def finds_added(self) -> bool:
        """Whether it looks for added tokens in a text. sentencepiece never does."""
        return bool(self._get("parses_special", "get_added_vocab"))

    def gives_a_mask(self) -> bool | None:
        names = self._get("model_input_names")
        return None if names is None else "attention_mask" in names

    def padding_side(self) -> str | None:
        padding = self._get("padding")
        side = padding.get("direction") if isinstance(padding, dict) else self._get("padding_side")
        return side if isinstance(side, str) else None

    def truncation(self) -> dict[str, Any] | None:
        side = self._get("truncation_side")
        return None if side is None else {"side": side, "length": self._get("model_max_length")}

    def chat(self, messages: list[dict[str, str]]) -> str | None:
        """Empty if it could have a template, and has none."""
        if self._get("apply_chat_template") is None:
            return None
        if not self._get("chat_template"):
            return ""
        prompts = messages[-1]["role"] == "user"
        render = self.native.apply_chat_template
        return str(render(messages, tokenize=False, add_generation_prompt=prompts))


def _ids(encoded: Any) -> list[int]:
    ids = encoded["input_ids"] if hasattr(encoded, "keys") else getattr(encoded, "ids", encoded)
    values = backends.export(ids).values().reshape(-1) if backends.is_tensor(ids) else ids
    return [int(token) for token in values]


def load(target: str) -> Any:
    """The tokenizer in a folder of transformers', or under a name on the hub."""
    backends.require("transformers", "hf")
    import transformers

    try:
        has_files = any(os.path.exists(os.path.join(target, name)) for name in FILES)
        if os.path.isdir(target) and not has_files:
            raise FileNotFoundError(f"it has no {FILES[0]}")  # and the loader would make one up
        with panics_as_errors():
            return transformers.AutoTokenizer.from_pretrained(target, trust_remote_code=False)
    except Exception as error:  # each file format has a type of its own
        raise UsageError(
            f"{target} holds no tokenizer that loads ({first_line(error)}); check the path, or "
            "load it yourself and give the object"
        ) from None
