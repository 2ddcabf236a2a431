"""llama.cpp's tokenizer for a file, with the methods that other tokenizers have."""

from __future__ import annotations

import ctypes
import re
import unicodedata
from typing import Any, Iterator, Sequence

import llama_cpp as llama

from ..special_tokens import SpecialToken
from .container import opened
from .model import GgufModel

# No token's text has more bytes.
LONGEST_PIECE = 256
# Among a file's types of token.
_CONTROL, _USER_DEFINED = 3, 4
# The converter makes control tokens of these, whatever the tokenizer says of them.
_LOOKS_SPECIAL = re.compile(
    r"<\|.*\|>|<\uff5c.*\uff5c>|<unused.*>|<pad>|<mask>|<2mass>|\[@BOS@\]", re.DOTALL
)
_TEMPLATE = "tokenizer.chat_template"
_STATED_ENDS = ("eos", "eot", "eom")
# Word pieces are stored with this before a word's first, in place of ## before its others.
_WORD_START = "\u2581"


class GgufTokenizer:
    parses_special = True

    def __init__(self, model: GgufModel, composes: bool = False) -> None:
        self._model, self._vocabulary = model, model.stored.vocabulary
        self._metadata, self._composes = model.file.metadata, composes
        self._kind = self._metadata.get("tokenizer.ggml.model")
        self.chat_template = _templates_in(self._metadata)
        # Where a file names none, llama.cpp has a default: a text of byte pairs ends at id 11.
        self.bos_id = llama.llama_vocab_bos(self._vocabulary)
        self.eos_id = llama.llama_vocab_eos(self._vocabulary)
        self.pad_id = llama.llama_vocab_pad(self._vocabulary)
        self.sep_id = llama.llama_vocab_sep(self._vocabulary)
        self.unk_id = self._metadata.get("tokenizer.ggml.unknown_token_id")
        self.mask_id = self._metadata.get("tokenizer.ggml.mask_token_id")
        # Only byte pairs spell a text out. For the others, llama.cpp guesses at the spaces.
        self.decode = self._joined if self._kind == "gpt2" else None
        # The converter rewrites some of sentencepiece's pieces, in a way that cannot be undone.
        self.get_vocab = self._pieces if self._kind in ("gpt2", "bert") else None

    def __call__(self, text: str, max_length: int | None = None, **_: Any) -> dict[str, list[int]]:
        return {"input_ids": self.encode(text)[:max_length]}

    def encode(self, text: str) -> list[int]:
        data = (unicodedata.normalize("NFC", text) if self._composes else text).encode()
        ids = (llama.llama_token * (len(data) + LONGEST_PIECE))()
        count = llama.llama_tokenize(self._vocabulary, data, len(data), ids, len(ids), True, True)
        return list(ids[:count])

    def after_nfc(self) -> GgufTokenizer:
        """llama.cpp has no step that composes accents, so it is for its caller to do."""
        return GgufTokenizer(self._model, composes=True)

    def _joined(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        piece, pieces = ctypes.create_string_buffer(LONGEST_PIECE), []
        for token in ids:
            how = len(piece), 0, not skip_special_tokens
            length = llama.llama_token_to_piece(self._vocabulary, token, piece, *how)
            pieces.append(piece.raw[:length])
        return b"".join(pieces).decode(errors="replace")

    def id_to_token(self, token: int) -> str:
        text = str(llama.llama_vocab_get_text(self._vocabulary, token).decode(errors="replace"))
        if self._kind != "bert":
            return text
        if text.startswith(_WORD_START):
            return text[1:]
        is_bracketed = text.startswith("[") and text.endswith("]")
        if is_bracketed or self._has(token, llama.LLAMA_TOKEN_ATTR_CONTROL):
            return text
        return f"##{text}"

    def _pieces(self) -> dict[str, int]:
        """Without those that the converter makes up for the rows that no token has."""
        pieces = {self.id_to_token(token): token for token in range(self._model.tokens)}
        return {text: token for text, token in pieces.items() if text != f"[PAD{token}]"}

    def _has(self, token: int, attribute: int) -> bool:
        return bool(llama.llama_vocab_get_attr(self._vocabulary, token) & attribute)

    def typed_tokens(self) -> Iterator[SpecialToken]:
        """Those that the file marks as control or user-defined, or names as an end."""
        with opened(self._model.file.path) as file:
            types = file.integers("tokenizer.ggml.token_type")
        ends = {self._metadata.get(f"tokenizer.ggml.{name}_token_id") for name in _STATED_ENDS}
        for token, stated in enumerate(types[: self._model.tokens]):
            if stated in (_CONTROL, _USER_DEFINED) or token in ends:
                text = self.id_to_token(token)
                is_control = self._is_control(token, text, stated == _CONTROL)
                yield SpecialToken(token, text, is_control, token in ends)

    def _is_control(self, token: int, text: str, is_stated: bool) -> bool | None:
        """None where llama.cpp or its converter decides that by the token's text."""
        if is_stated != self._has(token, llama.LLAMA_TOKEN_ATTR_CONTROL):
            return None
        if is_stated and _LOOKS_SPECIAL.fullmatch(text):
            return None
        return is_stated

    def apply_chat_template(
        self,
        messages: Any,
        tokenize: bool = False,
        tools: Any = None,
        chat_template: str | None = None,
        **variables: Any,
    ) -> str:
        from .chat_templates import rendered

        template = chat_template or self._metadata.get(_TEMPLATE, "")
        if tools and not chat_template:
            template = self._metadata.get(f"{_TEMPLATE}.tool_use", template)
        # llama.cpp tells a template of no other special token.
        for name, token in (("bos_token", self.bos_id), ("eos_token", self.eos_id)):
            variables.setdefault(name, self.id_to_token(token) if token >= 0 else "")
        return rendered(
            template, {"messages": messages, "tools": tools, "documents": None, **variables}
        )


def _templates_in(metadata: dict[str, Any]) -> str | dict[str, str] | None:
    """By name if there are several, as transformers has them."""
    default, prefix = metadata.get(_TEMPLATE), f"{_TEMPLATE}."
    named = {key[len(prefix) :]: text for key, text in metadata.items() if key.startswith(prefix)}
    if not named:
        return default
    return {"default": default, **named} if default else named
