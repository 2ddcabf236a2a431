"""Runs a graph on tokens, with all that follows from them: a mask, positions and a cache."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np

from ...core.roles import role_of
from ...errors import UsageError
from ..conventions import IMPLIED, Slot, implied
from .cache import Cache
from .graph import OnnxGraph
from .merged import USUAL_SWITCH
from .model import OnnxModel

# transformers' name for the places of the new tokens, which are the same in every row.
_CACHE_POSITION = "cache_position"
_KEEPING_IDS = ("Reshape", "Cast", "Identity")


class Decoder:
    """One graph takes the prompt, and `step` each later token. Any graph is one with no cache."""

    def __init__(self, prompt: OnnxModel, step: OnnxModel, cache: Cache, switch: str) -> None:
        self.prompt, self.step, self.cache = prompt, step, cache
        self.switch = switch or USUAL_SWITCH

    def slots(self, model: OnnxModel) -> tuple[Slot, ...]:
        return tuple(self._slot(model.graph, name) for name in model.input_names)

    def _slot(self, graph: OnnxGraph, name: str) -> Slot:
        slot = declared_slot(graph, name)
        return slot._replace(role="other", required=False) if self.fills(name) else slot

    def fills(self, name: str) -> bool:
        """Whether this input is the cache, or only tells of it."""
        return name in self.cache.after_prompt or name in (self.switch, _CACHE_POSITION)

    @cached_property
    def unfed(self) -> tuple[str, ...]:
        """The inputs of a later step that nothing is known to fill."""
        required = [slot.name for slot in self.slots(self.step) if slot.required]
        its_own = [name for name in required if name not in self.prompt.input_names]
        unfilled = [name for name, output in self.cache.after_prompt.items() if not output]
        return (*unfilled, *its_own)

    def outputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """For a prompt, and without the cache. Tokens, if there are any, are the first input."""
        outputs = self.run(self.prompt, inputs, cache={}, seen=0)
        return {name: value for name, value in outputs.items() if not self.cache.has_output(name)}

    def next_logits(self, inputs: dict[str, Any], name: str, state: dict[str, Any]) -> Any:
        """After all the tokens in `inputs[name]`. `state` is kept between steps."""
        seen, cache, tokens = state.get("seen", 0), state.get("cache", {}), inputs[name]
        model = self.step if cache else self.prompt
        outputs = self.run(model, {**inputs, name: tokens[:, seen:]}, cache, seen)
        if self.cache.after_prompt and not self.unfed:
            filled_by = self.cache.after_step if cache else self.cache.after_prompt
            filled = {past: outputs[present] for past, present in filled_by.items() if present}
            state.update(seen=tokens.shape[1], cache={**cache, **filled})
        return outputs.get("logits", outputs[0])[:, -1]

    def run(
        self, model: OnnxModel, inputs: dict[str, Any], cache: dict[str, Any], seen: int
    ) -> Any:
        """`seen` tokens come before these, and are in the `cache`."""
        slots = self.slots(model)
        given = {**implied(slots, inputs, seen), **cache}
        first_name, first = next(iter(inputs.items()))
        for slot in slots:
            if slot.name in given:
                continue
            if slot.name == self.switch:
                given[slot.name] = np.full([1] * len(slot.shape), bool(cache))
            elif slot.name == _CACHE_POSITION:
                given[slot.name] = np.arange(seen, seen + first.shape[1])
            elif self.fills(slot.name):
                given[slot.name] = _empty_cache(model.graph, slot, first_name, len(first))
        return model(**given)


def declared_slot(graph: OnnxGraph, name: str) -> Slot:
    shape, dtype = graph.declared_shape(name), graph.declared_dtype(name)
    role = role_of(name, dtype, shape)
    return Slot(name, role, shape, dtype, role not in IMPLIED, _table_size(graph, name))


def _table_size(graph: OnnxGraph, name: str) -> int:
    """The rows of the first table that this input is looked up in. 0 if there is none."""
    for index in graph.users[name]:
        node = graph.nodes[index]
        if node.op_type == "Gather" and node.input[0] in graph.stored:
            return int(graph.shape(node.input[0])[0])
        is_handed_on = node.op_type in _KEEPING_IDS and node.input[0] == name
        if is_handed_on and (size := _table_size(graph, node.output[0])):
            return size
    return 0


def _empty_cache(graph: OnnxGraph, slot: Slot, tokens: str, rows: int) -> Any:
    """One axis is the batch's. Any other free axis counts tokens, of which it has none."""
    # Keys and values may be stacked, and then the batch's axis is known only by its name.
    batch_name, axis_names = graph.axis_names(tokens)[0], graph.axis_names(slot.name)
    batch = axis_names.index(batch_name) if batch_name and batch_name in axis_names else 0
    shape = [size or 0 for size in slot.shape]
    if all(size for axis, size in enumerate(shape) if axis != batch):
        raise UsageError(
            f"the graph's cache {slot.name!r} has a fixed size, {slot.shape}, so an empty "
            "one cannot be made; compare it with parity.decode and steps of your own"
        )
    shape[batch] = shape[batch] or rows
    return np.zeros(shape, slot.dtype)
