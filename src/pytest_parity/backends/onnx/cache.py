"""Which inputs of a decoder are its cache, and which outputs fill them: by name, or by wiring."""

from __future__ import annotations

import re
from collections import deque
from typing import Iterator, NamedTuple

from ...core.tensors import kind_of
from .graph import OnnxGraph

# As transformers' exporters name a cache on its way in and out.
PAST, PRESENT = re.compile(r"^past(_key_values)?"), re.compile(r"^present(_key_values)?")
# These hand on a cache, or one block's part of it, with the same values.
_CARRYING = {
    *("Identity", "Cast", "Slice", "Gather", "Split"),
    *("Squeeze", "Unsqueeze", "Transpose", "Reshape"),
}
# A fused attention appends to the cache itself. From this input on, the outputs from the second on.
_FIRST_PAST = {"GroupQueryAttention": 3, "Attention": 4, "MultiHeadAttention": 6}
# A cache has rows, tokens and channels.
_LEAST_RANK = 3


class Cache(NamedTuple):
    """Each has every input of the cache, with the output that fills it, or an empty name."""

    after_prompt: dict[str, str]
    # What a decoder keeps of its encoder's result is filled once, so it has none here.
    after_step: dict[str, str]

    def has_output(self, name: str) -> bool:
        return bool(PRESENT.match(name)) or name in self.after_prompt.values()


def find_cache(prompt: OnnxGraph, step: OnnxGraph) -> Cache:
    """Of the graph that takes the prompt, and the one that takes each later token. They may be one.

    Names come first: outputs that bear each other's names are a fault, which wiring would hide.
    """
    after_step = {}
    for name in step.input_names:
        grown = _grown_from(step, name)
        if PAST.match(name) or grown or _is_kept_from(prompt, step, name):
            output = _namesake(step, name) or grown
            # A merged graph must give every output in both branches, so it gives empty ones.
            after_step[name] = "" if output in step.stored else output
    after_prompt = {}
    for name, output in after_step.items():
        under_that_name = output if output in prompt.outputs else ""
        after_prompt[name] = _namesake(prompt, name) or under_that_name
    if prompt is not step:
        after_prompt.update(_in_order_of_use(prompt, step, after_prompt))
    return Cache(after_prompt, after_step)


def _namesake(graph: OnnxGraph, name: str) -> str:
    if not PAST.match(name):
        return ""
    by_ending: dict[str, str] = {
        PRESENT.sub("", output): output for output in filter(PRESENT.match, graph.outputs)
    }
    return by_ending.get(PAST.sub("", name), "")


def _may_be_cache(graph: OnnxGraph, name: str) -> bool:
    """Only a model of tokens has one, and its length is free."""
    shape = graph.declared_shape(name)
    if kind_of(graph.declared_dtype(name)) != "float" or len(shape) < _LEAST_RANK:
        return False
    kinds = {kind_of(graph.declared_dtype(other)) for other in graph.input_names}
    return "integer" in kinds and not all(shape[1:])


def _is_kept_from(prompt: OnnxGraph, step: OnnxGraph, name: str) -> bool:
    """What only the later tokens' graph reads can only have come from the prompt's."""
    return _may_be_cache(step, name) and bool(step.users[name]) and not prompt.users[name]


def _grown_from(graph: OnnxGraph, name: str) -> str:
    """The output that holds this input with more appended to it. The main one never does."""
    if not _may_be_cache(graph, name):
        return ""
    waiting, seen = deque([(name, False)]), {name}
    while waiting:
        value, has_grown = waiting.popleft()
        if has_grown and value in graph.outputs[1:]:
            return value
        for result, appends in _holders_of(graph, value):
            if result not in seen:
                seen.add(result)
                waiting.append((result, has_grown or appends))
    return ""


def _holders_of(graph: OnnxGraph, value: str) -> Iterator[tuple[str, bool]]:
    """The next values that hold this one's, each with whether more was appended."""
    for index in graph.users[value]:
        node = graph.nodes[index]
        if node.op_type == "Concat":
            yield node.output[0], True
        elif node.op_type in _CARRYING and node.input[0] == value:
            yield from ((result, False) for result in node.output)
        elif node.op_type in _FIRST_PAST:
            pasts = node.input[_FIRST_PAST[node.op_type] :]
            yield from ((new, True) for old, new in zip(pasts, node.output[1:]) if old == value)


def _in_order_of_use(prompt: OnnxGraph, step: OnnxGraph, known: dict[str, str]) -> dict[str, str]:
    """The rest. Both graphs go through the blocks in one order, with keys before values."""
    inputs = [name for name, output in known.items() if not output]
    ranks = {len(step.declared_shape(name)) for name in inputs}
    outputs = [
        name
        for name in prompt.outputs[1:]
        if name not in known.values() and len(prompt.declared_shape(name)) in ranks
    ]
    if len(inputs) != len(outputs):
        return {}
    inputs.sort(key=lambda name: _first_reader(step, name))
    outputs.sort(key=lambda name: _maker_of_values(prompt, name))
    return dict(zip(inputs, outputs))


def _first_reader(graph: OnnxGraph, name: str) -> int:
    """A length may be taken from any block's cache, long before its values are read."""
    return min(
        (index for index in graph.users[name] if graph.operator(index) != "Shape"), default=0
    )


def _maker_of_values(graph: OnnxGraph, name: str) -> int:
    """An exporter may rearrange its outputs in any order, once they are all computed."""
    index = graph.makers.get(name, 0)
    while graph.operator(index) in _CARRYING and graph.nodes[index].input[0] in graph.makers:
        index = graph.makers[graph.nodes[index].input[0]]
    return index
