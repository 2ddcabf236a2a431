"""Shows the steps of a graph to a hook while llama.cpp runs it, and writes its patches back."""

from __future__ import annotations

from typing import Any, Callable

import numpy as np

from ...core.taps import Edge, Hook
from ...core.tensors import Array, Tensor
from ..watcher import Watcher
from .ggml import Node
from .steps import Step

# A result is kept this long, so that the step that reads it is seen to read the same tensor.
REMEMBERED = 8


class Watching:
    """An observer for one run on `tokens`. `order_of` says where a step's channels lie."""

    def __init__(
        self, hook: Hook, steps: list[Step], tokens: Array, order_of: Callable[[Step], Array | None]
    ) -> None:
        self._begins = {step.first: step for step in steps}
        self._ends = {step.last: step for step in steps}
        self._tokens, self._order_of, self._number = tokens, order_of, -1
        self._shown: dict[int, Array] = {}  # by the address of its node
        self._patched = False
        self.watcher = Watcher(hook, lambda v: isinstance(v, np.ndarray), Tensor.of, self._replace)

    def __call__(self, node: Node, before: bool) -> bool:
        self._number += before
        step = (self._begins if before else self._ends).get(self._number)
        if step and not before:
            self._show(step, "out", node, self._order_of(step))
        elif step and step.entry is None:
            self.watcher.passing(step.path, "in", [])
        elif step and step.entry is not None:
            self._show(step, "in", node.sources[step.entry], None)
        return True  # or its sources might not be computed yet when the next one begins

    def _show(self, step: Step, edge: Edge, node: Node, order: Array | None) -> None:
        memory, channels = node.array(), slice(None) if order is None else order
        values = self._shown.pop(node.address, None)
        if values is None:
            values = np.array(memory[..., channels], order="C").reshape(self._shape(memory))
        self._shown = dict([*self._shown.items(), (node.address, values)][-REMEMBERED:])
        self._patched = False
        self.watcher.passing(step.path, edge, [values] if edge == "in" else values)
        if self._patched:
            memory[..., channels] = values.reshape(memory.shape)

    def _shape(self, memory: Array) -> tuple[int, ...]:
        """llama.cpp puts the tokens of all rows on one axis."""
        *outer, last = memory.shape
        while outer and outer[0] == 1 and (len(outer) > 1 or self._tokens.size > 1):
            del outer[0]
        if outer[:1] == [self._tokens.size]:
            return (*self._tokens.shape, *outer[1:], last)
        return (*outer, last)

    def _replace(self, old: Any, new: Tensor) -> Any:
        old[...], self._patched = new.values(), True
        return old
