"""How MLX modules, and mlx-lm's language models, are called."""

from __future__ import annotations

import sys
from typing import Any

from ... import backends
from ..conventions import Convention, Interface, Slot, slots_of
from ..hf_folders import HfFolder
from ..shipments import Shipment
from ..spread_text import SpreadText
from .configs import config
from .loader import FOLDER, TRUSTED
from .spread import spread_text


def convention(model: Any) -> Convention:
    cached = "cache" in [slot.name for slot in slots_of(model.__call__)]
    if cached and "mlx_lm" in sys.modules and hasattr(model, "layers"):
        return LanguageModel(backends.named("mlx"), model)
    return Module(backends.named("mlx"), model)


class Module(Convention):
    def _first(self, slot: Slot) -> Slot:
        layer = next((layer for layer in self.adapter.layers(self.model) if layer.weights), None)
        if layer is None or layer.kind not in ("dense", "conv", "lstm", "gru", "rnn"):
            return super()._first(slot)
        shape = layer.weights[0].shape
        # The batch, and for a convolution each axis that its kernel moves along.
        free_axes = len(shape) - 1
        if layer.kind in ("lstm", "gru", "rnn"):
            free_axes += 1  # time
        width = shape[-1] * layer.settings.get("groups", 1)
        input_shape = (None,) * free_axes + (width,)
        return Slot(slot.name, "image" if len(shape) > 3 else "features", input_shape)


class LanguageModel(Convention):
    library = "mlx-lm"

    def interface(self) -> Interface:
        tables = (layer for layer in self.adapter.layers(self.model) if layer.kind == "embedding")
        size = next((table.weights[0].shape[0] for table in tables), 0)
        tokens = Slot("input_ids", "tokens", (None, None), "int64", size=size)
        return Interface(
            self.library, (tokens,), "causal LM", decodes=True, settings=config(self.model)
        )

    def outputs(self, inputs: dict[str, Any], wanted: set[str] | None) -> dict[str, Any]:
        return {"logits": self.model(inputs["input_ids"])}

    def step(self, inputs: dict[str, Any], name: str, state: dict[str, Any]) -> Any:
        from mlx_lm.models.cache import make_prompt_cache

        tokens, seen = inputs[name], state.get("seen", 0)
        cache = state.get("cache") or make_prompt_cache(self.model)
        state.update(seen=tokens.shape[1], cache=cache)
        return self.model(tokens[:, seen:], cache=cache)[:, -1]

    def spread_text(self) -> SpreadText | None:
        return spread_text(self.model)

    def folder(self) -> HfFolder | None:
        source = getattr(self.model, FOLDER, None)
        if not source:
            return None
        return HfFolder(source, {"trust_remote_code": getattr(self.model, TRUSTED)})

    def shipment(self) -> Shipment:
        shipment, folder = super().shipment()._replace(no_place_for=("mask",)), self.folder()
        if folder is None:
            return shipment
        return shipment._replace(deployed={"generation": folder.generation()})
