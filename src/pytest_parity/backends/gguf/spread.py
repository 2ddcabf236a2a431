"""llama.cpp on tokens that stand far apart. Its ropes and its windows both go by position.

It refuses a batch that does not follow the last position in its cache. So a token is put just
before each stretch, and is then hidden in the mask.
"""

from __future__ import annotations

import re
from typing import Any

import llama_cpp as llama
import numpy as np

from ...core.tensors import Array
from ..spread_text import SpreadText, stretches
from .ggml import GgmlNode
from .model import GgufModel
from .runtime import Context, Readout

# Two sequences of the cache: the one that is run, and one in which the text waits meanwhile.
_RUNNING, _WAITING = 0, 1
_EVERY_POSITION = -1, -1
_OF_RECURRENT_LAYERS = re.compile(r"\.(ssm|shortconv|wkv)\.")


def spread_text(model: GgufModel) -> SpreadText | None:
    # A recurrent state cannot be set aside and joined again, and llama.cpp would abort.
    is_recurrent = any(map(_OF_RECURRENT_LAYERS.search, model.file.settings))
    return None if model.embeds or is_recurrent else _Decoder(model)


class _Decoder(SpreadText):
    def __init__(self, model: GgufModel) -> None:
        self._model = model

    def logits(self, tokens: Array, positions: Array) -> Any:
        self._model.require_positions(int(positions[-1]) + 1)
        hiding = _Hiding()
        context = self._model._context(2, self._room_for(positions), Readout(logits=True), hiding)
        anchors: list[int] = []  # their cells, which the cache fills in order
        logits = []
        for stretch in stretches(positions):
            if start := int(positions[stretch.start]):
                hiding.cells = []
                _run_apart(context, tokens[None, :1], start - 1)
                anchors.append(stretch.start + len(anchors))
            hiding.cells = anchors
            logits.append(context.run(tokens[None, stretch])["logits"])
        return np.concatenate(logits, axis=1)

    def _room_for(self, positions: Array) -> int:
        """It chooses a longrope's factors by the size of its context, and not by the positions."""
        file, tokens = self._model.file, len(positions) + len(stretches(positions))
        original = file.setting("rope.scaling.original_context_length", 0)
        if "rope_factors_long.weight" in file.tensors and positions[-1] >= original:
            return int(max(tokens, original + 1))
        return tokens


def _run_apart(context: Context, token: Array, position: int) -> None:
    """An empty sequence may begin anywhere. The text is then joined to it."""
    memory = llama.llama_get_memory(context._context)
    llama.llama_memory_seq_cp(memory, _RUNNING, _WAITING, *_EVERY_POSITION)
    llama.llama_memory_seq_rm(memory, _RUNNING, *_EVERY_POSITION)
    context.seen = position
    context.run(token)
    llama.llama_memory_seq_cp(memory, _WAITING, _RUNNING, *_EVERY_POSITION)


class _Hiding:
    """An observer that keeps every token from attending to some cells of the cache."""

    def __init__(self) -> None:
        self.cells: list[int] = []

    def __call__(self, node: GgmlNode, before: bool) -> bool:
        if before and node.operation == "SOFT_MAX":
            for mask in node.sources[1:2]:  # a router's softmax has none
                mask.array()[..., self.cells] = -np.inf
        return False
