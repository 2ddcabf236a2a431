"""Groups the nodes of llama.cpp's graph into the steps that a check sees as layers."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Container

from .ggml import F32, GgmlNode

NORMS = ("RMS_NORM", "NORM")
_KINDS = {"MUL_MAT": "dense", "GET_ROWS": "embedding", **dict.fromkeys(NORMS, "norm")}
# llama.cpp ends a node's name in the number of its block. Other names are made up by ggml.
_NAMED = re.compile(r"(?!node_|leaf_)(?P<name>\w+)(-(?P<block>\d+))?")


@dataclass
class GgufStep:
    """A product with its bias, a norm with its gain, or one named node with no weights."""

    path: str
    operation: str
    first: int  # the number of a node in the graph
    last: int
    entry: int | None = None  # which source of the first node is its input
    weights: list[str] = field(default_factory=list)
    epsilon: float | None = None
    fed_by: tuple[str, ...] | None = None

    @property
    def kind(self) -> str:
        return _KINDS.get(self.operation, "other") if self.weights else "other"


class Planner:
    """An observer that lists the steps of one graph, and finds each weight in memory."""

    def __init__(self, names: Container[str]) -> None:
        self.steps: list[GgufStep] = []
        self.weights: dict[str, dict[int, GgmlNode]] = {}
        self.operations: set[str] = set()
        self._names, self._number = names, -1
        self._standing_for: dict[int, str] = {}  # the nodes that only view or cast a weight
        self._latest = 0  # the address of the last step's result
        self._taken: Counter[str] = Counter()
        self._feeders: dict[int, frozenset[str]] = {}  # the nearest weighted steps before a node

    def __call__(self, node: GgmlNode, before: bool) -> bool:
        self._number += 1
        self.operations.add(node.operation)
        self._note_feeders(node)
        weights, activations = [], []
        for source in node.sources:
            name = self._weight(source)
            if name:
                weights.append((name, source))
            else:
                activations.append(source)
        if weights and not activations:
            self._standing_for[node.address] = weights[0][0]
        elif node.type == F32:
            self._add(node, weights, activations)
        return False

    def _note_feeders(self, node: GgmlNode) -> None:
        feeders: frozenset[str] = frozenset()
        for source in node.sources:
            feeders |= self._feeders.get(source.address, frozenset())
        self._feeders[node.address] = feeders
        if node.operation in ("SET_ROWS", "CPY"):  # it writes into the cache
            self._feeders[node.view_of] = feeders

    def _add(
        self, node: GgmlNode, weights: list[tuple[str, GgmlNode]], activations: list[GgmlNode]
    ) -> None:
        """A node is part of a step if it applies one weight, normalises, or has a name."""
        if len(weights) == 1:
            name, source = weights[0]
            if self._is_layer(node, source):
                self._add_weighted(node, name, activations[0])
                return
        if node.operation in NORMS:
            step = self._begin(node, self._path_of(node), entry=0)
            step.epsilon = node.parameters[0]
        elif _NAMED.fullmatch(node.name) and not node.view_of:
            self._begin(node, self._path_of(node), entry=None)

    def _weight(self, source: GgmlNode) -> str | None:
        if not source.op and source.name in self._names:
            self.weights.setdefault(source.name, {})[source.address] = source
            return source.name
        return self._standing_for.get(source.address)

    @staticmethod
    def _is_layer(node: GgmlNode, weight: GgmlNode) -> bool:
        """A table that a rotation or a scan reads is part of no layer, and so are experts."""
        return not weight.op and node.operation in ("MUL_MAT", "GET_ROWS", "MUL", "ADD")

    def _add_weighted(self, node: GgmlNode, weight: str, given: GgmlNode) -> None:
        step = self._step_for(node, weight.rpartition(".")[0], given)
        if step is None:
            return
        if not step.weights:
            step.fed_by = tuple(sorted(self._feeders[node.address]))
        step.weights.append(weight)
        step.last = self._number
        self._feeders[node.address] = frozenset([step.path])
        self._latest = node.address

    def _step_for(self, node: GgmlNode, path: str, given: GgmlNode) -> GgufStep | None:
        """The step that a weighted node finishes or begins. A lone gain or bias has none."""
        if self.steps and given.address == self._latest:
            previous = self.steps[-1]
            if node.operation == "MUL" and previous.epsilon and not previous.weights:
                previous.path = self._unique(path, node)  # a norm is named after its gain
                return previous
            if any(weight.startswith(f"{path}.") for weight in previous.weights):  # its bias
                return previous
        if node.operation in ("MUL", "ADD"):
            return None
        entry = 1 if given.type == F32 else None  # a table is given ids, which are not shown
        return self._begin(node, self._unique(path, node), entry)

    def _begin(self, node: GgmlNode, path: str, entry: int | None) -> GgufStep:
        self.steps.append(GgufStep(path, node.operation, self._number, self._number, entry))
        self._latest = node.address
        return self.steps[-1]

    def _unique(self, path: str, node: GgmlNode) -> str:
        """A weight that is used again, as a tied table is, gives way to the node's own name."""
        self._taken[path] += 1
        return path if self._taken[path] == 1 else self._path_of(node)

    def _path_of(self, node: GgmlNode) -> str:
        named = _NAMED.fullmatch(node.name)
        if named is None:
            path = node.operation.lower()
        elif named["block"]:
            path = f"blk.{named['block']}.{named['name']}"
        else:
            path = named["name"]
        self._taken[path] += 1
        return path if self._taken[path] == 1 else f"{path}_{self._taken[path]}"
