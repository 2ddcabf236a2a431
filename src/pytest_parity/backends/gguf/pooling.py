"""With pooling on, llama.cpp hands out only the pooled vectors. This keeps what it pooled."""

from __future__ import annotations

from typing import Callable

from ...core.tensors import Array
from .ggml import GgmlNode

# By llama.cpp's numbers, under sentence-transformers' names.
POOLINGS = {0: "none", 1: "mean", 2: "cls", 3: "lasttoken", 4: "rank"}
# These give one vector for a text. A reranker's gives scores.
OF_EMBEDDINGS = ("mean", "cls", "lasttoken")
# The node of the last hidden states, in an encoder and in a decoder.
_LAST_STATES = ("result_embd", "result_norm")


class StatesKeeper:
    """An observer, around another. It reads the node once that one has patched it."""

    def __init__(self, inner: Callable[[GgmlNode, bool], bool] | None) -> None:
        self._inner = inner
        self._is_for_inner = False  # it asked to see the present node again
        self.states: Array | None = None

    def __call__(self, node: GgmlNode, before: bool) -> bool:
        has_states = node.name in _LAST_STATES
        if before:
            self._is_for_inner = self._inner is not None and self._inner(node, True)
            return self._is_for_inner or has_states
        if self._inner and self._is_for_inner:
            self._inner(node, False)
        if has_states:
            self.states = node.fetched()
        return True
