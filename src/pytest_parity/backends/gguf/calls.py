"""How a GGUF model is called."""

from __future__ import annotations

from typing import Any

import llama_cpp as llama

from ...core.deployed import SOME_GENERATION, some_generation
from ..conventions import Convention, Interface, Slot
from ..shipments import Shipment
from ..special_tokens import END_TOKENS, OWN_TABLE
from ..spread_text import SpreadText
from .spread import spread_text
from .tokenizer import GgufTokenizer

# llama.cpp's programs sample by these, unless they are told otherwise. By transformers' names.
_SAMPLING = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
}


class LlamaCpp(Convention):
    def interface(self) -> Interface:
        model = self.model
        spare = ["sentence_embedding"] if model.readout.pooled else []
        if model.readout.pooled and not model.embeds:
            spare.append("last_hidden_state")
        return Interface(
            "llama.cpp",
            (Slot("input_ids", "tokens", (None, None), "int64", size=model.tokens),),
            "features" if model.embeds else "causal LM",
            longest=model.context or model.file.setting("context_length", 0),
            decodes=not model.embeds,
            settings=self.adapter.config(model),
            spare=tuple(spare),
        )

    def shipment(self) -> Shipment:
        model = self.model
        settings: dict[str, dict[str, Any]] = {"pooling": {"pooling": model.pooling}}
        metadata = model.file.metadata
        sampling = {name: metadata[key] for name, key in _SAMPLING.items() if key in metadata}
        settings[SOME_GENERATION] = some_generation(sampling)
        if self._has_a_tokenizer():
            settings[OWN_TABLE] = {END_TOKENS: self._end_tokens()}
        return Shipment(
            settings,
            # llama.cpp computes logits for any decoder, also one that is meant for embeddings.
            spare_outputs=("logits",) if model.readout.pooled else (),
            no_place_for=("mask", "types", "normalising"),
            is_export=True,
        )

    def _end_tokens(self) -> list[int]:
        """Those that the file names, and those that llama.cpp knows by their text."""
        if self.model.embeds:
            return []
        vocabulary = self.model.stored.vocabulary
        return [n for n in range(self.model.tokens) if llama.llama_vocab_is_eog(vocabulary, n)]

    def outputs(self, inputs: dict[str, Any], wanted: set[str] | None) -> dict[str, Any]:
        return dict(self.model.outputs(inputs["input_ids"]))

    def step(self, inputs: dict[str, Any], name: str, state: dict[str, Any]) -> Any:
        return self.model.step(inputs[name])

    def spread_text(self) -> SpreadText | None:
        return spread_text(self.model)

    def tokenizers(self) -> dict[str, Any]:
        return {"tokenizer": GgufTokenizer(self.model)} if self._has_a_tokenizer() else {}

    def _has_a_tokenizer(self) -> bool:
        return self.model.file.metadata.get("tokenizer.ggml.model") not in ("none", "no_vocab")
