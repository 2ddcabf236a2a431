"""How a GGUF model is called."""

from __future__ import annotations

from typing import Any

from ..conventions import Convention, Interface, Slot
from ..shipments import Shipment
from ..spread_text import SpreadText
from .spread import spread_text
from .tokenizer import GgufTokenizer

# By llama.cpp's numbers, under sentence-transformers' names.
_POOLINGS = {0: "none", 1: "mean", 2: "cls", 3: "lasttoken", 4: "rank"}


class LlamaCpp(Convention):
    def interface(self) -> Interface:
        model = self.model
        return Interface(
            "llama.cpp",
            (Slot("input_ids", "tokens", (None, None), "int64", size=model.tokens),),
            "features" if model.embeds else "causal LM",
            longest=model.context or model.file.setting("context_length", 0),
            decodes=not model.embeds,
            settings=self.adapter.config(model),
        )

    def shipment(self) -> Shipment:
        pooling = self.model.file.setting("pooling_type")
        settings = {} if pooling is None else {"pooling": {"pooling": _POOLINGS.get(pooling)}}
        return Shipment(settings, no_place_for=("mask", "types"), is_export=True)

    def outputs(self, inputs: dict[str, Any], wanted: set[str] | None) -> dict[str, Any]:
        name = "last_hidden_state" if self.model.embeds else "logits"
        return {name: self.model(inputs["input_ids"])}

    def step(self, inputs: dict[str, Any], name: str, state: dict[str, Any]) -> Any:
        return self.model.step(inputs[name])

    def spread_text(self) -> SpreadText | None:
        return spread_text(self.model)

    def tokenizers(self) -> dict[str, Any]:
        if self.model.file.metadata.get("tokenizer.ggml.model") in ("none", "no_vocab"):
            return {}
        return {"tokenizer": GgufTokenizer(self.model)}
