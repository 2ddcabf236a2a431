"""Groups the nodes of llama.cpp's graph into the steps that a check sees as layers."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Container

from .ggml import F32, Node

NORMS = ("RMS_NORM", "NORM")
_KINDS = {"MUL_MAT": "dense", "GET_ROWS": "embedding", **dict.fromkeys(NORMS, "norm")}
# llama.cpp ends a node's name in the number of its block. Other names are made up by ggml.
_NAMED = re.compile(r"(?!node_|leaf_)(?P<name>\w+)(-(?P<block>\d+))?")


@dataclass
class Step:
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
        self.steps: list[Step] = []
        self.weights: dict[str, dict[int, Node]] = {}
        self.operations: set[str] = set()
        self._names, self._number = names, -1
        self._standing_for: dict[int, str] = {}  # the nodes that only view or cast a weight
        self._latest = 0  # the address of the last step's result
        self._taken: Counter[str] = Counter()
        self._feeders: dict[int, frozenset[str]] = {}  # the nearest weighted steps before a node

    def __call__(self, node: Node, before: bool) -> bool:
        self._number += 1
        self.operations.add(node.operation)
        sources = node.sources
        names = [self._weight(source) for source in sources]
        used = [name for name in names if name]
        feeders = frozenset[str]().union(*(self._feeders.get(s.address, ()) for s in sources))
        self._feeders[node.address] = feeders
        if node.operation in ("SET_ROWS", "CPY"):  # it writes into the cache
            self._feeders[node.view_of] = feeders
        if used and all(names):
            self._standing_for[node.address] = used[0]
        elif node.type != F32:
            pass
        elif len(used) == 1 and self._is_layer(node, sources[names.index(used[0])]):
            self._weighted(node, used[0], [s for s, name in zip(sources, names) if not name])
        elif node.operation in NORMS:
            self._begin(node, self._path_of(node), 0).epsilon = node.parameters[0]
        elif _NAMED.fullmatch(node.name) and not node.view_of:
            self._begin(node, self._path_of(node), None)
        return False

    def _weight(self, source: Node) -> str | None:
        if not source.op and source.name in self._names:
            self.weights.setdefault(source.name, {})[source.address] = source
            return source.name
        return self._standing_for.get(source.address)

    @staticmethod
    def _is_layer(node: Node, weight: Node) -> bool:
        """A table that a rotation or a scan reads is part of no layer, and so are experts."""
        return not weight.op and node.operation in ("MUL_MAT", "GET_ROWS", "MUL", "ADD")

    def _weighted(self, node: Node, weight: str, given: list[Node]) -> None:
        path, last = weight.rpartition(".")[0], self.steps[-1] if self.steps else None
        follows = last is not None and given[0].address == self._latest
        if last and follows and node.operation == "MUL" and last.epsilon and not last.weights:
            last.path = self._unique(path, node)
        elif not (last and follows and [w for w in last.weights if w.startswith(f"{path}.")]):
            if node.operation in ("MUL", "ADD"):
                return
            entry = 1 if given[0].type == F32 else None
            last = self._begin(node, self._unique(path, node), entry)
        if not last.weights:
            last.fed_by = tuple(sorted(self._feeders[node.address]))
        last.weights.append(weight)
        self._feeders[node.address] = frozenset([last.path])
        last.last, self._latest = self._number, node.address

    def _begin(self, node: Node, path: str, entry: int | None) -> Step:
        self.steps.append(Step(path, node.operation, self._number, self._number, entry))
        self._latest = node.address
        return self.steps[-1]

    def _unique(self, path: str, node: Node) -> str:
        """A weight that is used again, as a tied table is, gives way to the node's own name."""
        self._taken[path] += 1
        return path if self._taken[path] == 1 else self._path_of(node)

    def _path_of(self, node: Node) -> str:
        named = _NAMED.fullmatch(node.name)
        name = named["name"] if named else node.operation.lower()
        path = f"blk.{named['block']}.{name}" if named and named["block"] else name
        self._taken[path] += 1
        return path if self._taken[path] == 1 else f"{path}_{self._taken[path]}"
