"""Shows the steps of a graph to a hook while llama.cpp runs it, and writes its patches back."""

from __future__ import annotations

from typing import Any, Callable

import numpy as np

from ...core.taps import Edge, Hook
from ...core.tensors import Array, Tensor
from ..watcher import Watcher
from .ggml import GgmlNode
from .steps import GgufStep

# A result is kept this long, so that the step that reads it is seen to read the same tensor.
REMEMBERED = 8


class Watching:
    """An observer for one run on `tokens`. `order_of` says where a step's channels lie."""

    def __init__(
        self,
        hook: Hook,
        steps: list[GgufStep],
        tokens: Array,
        order_of: Callable[[GgufStep], Array | None],
    ) -> None:
        self._begins = {step.first: step for step in steps}
        self._ends = {step.last: step for step in steps}
        self._tokens, self._order_of, self._number = tokens, order_of, -1
        self._shown: dict[int, Array] = {}  # by the address of its node
        self._patched = False
        self.watcher = Watcher(hook, lambda v: isinstance(v, np.ndarray), Tensor.of, self._replace)

    def __call__(self, node: GgmlNode, before: bool) -> bool:
        if before:
            self._number += 1
            self._before(node)
        elif self._number in self._ends:
            step = self._ends[self._number]
            self._show(step, "out", node, self._order_of(step))
        return True  # or its sources might not be computed yet when the next one begins

    def _before(self, node: GgmlNode) -> None:
        step = self._begins.get(self._number)
        if step is None:
            return
        if step.entry is None:
            self.watcher.passing(step.path, "in", [])
        else:
            self._show(step, "in", node.sources[step.entry], None)

    def _show(self, step: GgufStep, edge: Edge, node: GgmlNode, order: Array | None) -> None:
        memory = node.array()
        channels = slice(None) if order is None else order
        values = self._shown.pop(node.address, None)
        if values is None:
            values = np.array(memory[..., channels], order="C").reshape(self._shape(memory))
        self._shown[node.address] = values
        if len(self._shown) > REMEMBERED:
            del self._shown[next(iter(self._shown))]  # the oldest
        self._patched = False
        self.watcher.passing(step.path, edge, [values] if edge == "in" else values)
        if self._patched:
            memory[..., channels] = values.reshape(memory.shape)

    def _shape(self, memory: Array) -> tuple[int, ...]:
        """llama.cpp puts the tokens of all rows on one axis."""
        *outer, last = memory.shape
        # ggml pads every shape to four axes. With a single token, the last 1 is the tokens' axis.
        while outer and outer[0] == 1 and (len(outer) > 1 or self._tokens.size > 1):
            del outer[0]
        if outer[:1] == [self._tokens.size]:
            return (*self._tokens.shape, *outer[1:], last)
        return (*outer, last)

    def _replace(self, old: Any, new: Tensor) -> Any:
        old[...] = new.values()
        self._patched = True
        return old
