"""llama.cpp's tokenizer for a file, with the methods that other tokenizers have."""

from __future__ import annotations

import ctypes
from typing import Any, Sequence

import llama_cpp as llama

from .model import GgufModel

# No token's text has more bytes.
LONGEST_PIECE = 256


class GgufTokenizer:
    parses_special = True

    def __init__(self, model: GgufModel) -> None:
        self._model, self._vocabulary = model, model.stored.vocabulary
        self.chat_template = model.file.metadata.get("tokenizer.chat_template")
        self.bos_id = model.file.metadata.get("tokenizer.ggml.bos_token_id")
        self.eos_id = model.file.metadata.get("tokenizer.ggml.eos_token_id")
        # Only byte pairs spell a text out. For the others, llama.cpp guesses at the spaces.
        spells = model.file.metadata.get("tokenizer.ggml.model") == "gpt2"
        self.decode = self._joined if spells else None

    def __call__(self, text: str, max_length: int | None = None, **_: Any) -> dict[str, list[int]]:
        return {"input_ids": self.encode(text)[:max_length]}

    def encode(self, text: str) -> list[int]:
        data = text.encode()
        ids = (llama.llama_token * (len(data) + LONGEST_PIECE))()
        count = llama.llama_tokenize(self._vocabulary, data, len(data), ids, len(ids), True, True)
        return list(ids[:count])

    def _joined(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        piece, pieces = ctypes.create_string_buffer(LONGEST_PIECE), []
        for token in ids:
            how = len(piece), 0, not skip_special_tokens
            length = llama.llama_token_to_piece(self._vocabulary, token, piece, *how)
            pieces.append(piece.raw[:length])
        return b"".join(pieces).decode(errors="replace")

    def id_to_token(self, token: int) -> str:
        return str(llama.llama_vocab_get_text(self._vocabulary, token).decode(errors="replace"))

    def apply_chat_template(
        self, messages: Any, tokenize: bool, add_generation_prompt: bool
    ) -> str:
        from llama_cpp.llama_chat_format import Jinja2ChatFormatter

        eos = "" if self.eos_id is None else self.id_to_token(self.eos_id)
        bos = "" if self.bos_id is None else self.id_to_token(self.bos_id)
        render = Jinja2ChatFormatter(self.chat_template, eos, bos, add_generation_prompt)
        return str(render(messages=messages).prompt)
