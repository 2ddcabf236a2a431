"""How a GGUF model is called."""

from __future__ import annotations

from typing import Any

from ..conventions import Convention, Interface, Slot
from .tokenizer import GgufTokenizer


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

    def outputs(self, inputs: dict[str, Any], wanted: set[str] | None) -> dict[str, Any]:
        name = "last_hidden_state" if self.model.embeds else "logits"
        return {name: self.model(inputs["input_ids"])}

    def step(self, inputs: dict[str, Any], name: str, state: dict[str, Any]) -> Any:
        return self.model.step(inputs[name])

    def tokenizers(self) -> dict[str, Any]:
        has_one = self.model.file.metadata.get("tokenizer.ggml.model") not in ("none", "no_vocab")
        return {"tokenizer": GgufTokenizer(self.model)} if has_one else {}
