"""Runs several graphs node by node, and shows an observer each node with the rows of them all.

A context has room for only so many rows, and a check must see each layer once, with every row.
llama.cpp can be halted only inside its callback, so each graph waits there, in a thread of its own.
"""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any, Callable, Dict

import numpy as np

from ...core.tensors import Array
from .ggml import GgmlNode
from .runtime import Observer

Results = Dict[str, Array]
BatchRunner = Callable[[Array, Observer], Results]


def in_lockstep(
    run: BatchRunner, batches: list[Array], observer: Callable[[Any, bool], bool]
) -> list[Results]:
    graphs = [_Graph() for _ in batches]
    with ThreadPoolExecutor(len(batches)) as threads:
        try:
            futures = [threads.submit(g.run, run, batch) for g, batch in zip(graphs, batches)]
            while _show_next(graphs, batches, observer):
                for graph in graphs:
                    graph.go_on.put(True)
        finally:
            for graph in graphs:
                graph.go_on.put(False)
    return [future.result() for future in futures]


class _Graph:
    def __init__(self) -> None:
        self.halts: SimpleQueue[tuple[GgmlNode, bool] | None] = SimpleQueue()  # None at its end
        self.go_on: SimpleQueue[bool] = SimpleQueue()  # False to run to the end unseen
        self._is_watched = True

    def run(self, run: BatchRunner, batch: Array) -> Results:
        try:
            return run(batch, self._halt)
        finally:
            self.halts.put(None)

    def _halt(self, node: GgmlNode, before: bool) -> bool:
        if self._is_watched:
            self.halts.put((node, before))
            self._is_watched = self.go_on.get()
        return True


def _show_next(
    graphs: list[_Graph], batches: list[Array], observer: Callable[[Any, bool], bool]
) -> bool:
    """False once a graph has ended."""
    halts = list(filter(None, [graph.halts.get() for graph in graphs]))
    if len(halts) < len(graphs):
        return False
    joined = _JoinedNode([node for node, _ in halts], batches)
    observer(joined, halts[0][1])
    joined.write_back()
    return True


class _JoinedNode:
    """As much of a node as `Watching` uses."""

    def __init__(self, nodes: list[GgmlNode], batches: list[Array]) -> None:
        self.address, self._nodes, self._batches = nodes[0].address, nodes, batches
        self._sources: list[_JoinedNode] = []
        self._joined: tuple[Array, int] | None = None  # the values, and their axis of rows

    @property
    def sources(self) -> list[_JoinedNode]:
        by_source = zip(*(node.sources for node in self._nodes))
        self._sources = [_JoinedNode(list(nodes), self._batches) for nodes in by_source]
        return self._sources

    def array(self) -> Array:
        """The first graph's alone, if it is not one tensor that the graphs share out by rows."""
        parts = [node.array() for node in self._nodes]
        for axis in range(parts[0].ndim):
            counts = (part.shape[axis] for part in parts)
            has_rows = all(n in (rows.size, len(rows)) for n, rows in zip(counts, self._batches))
            other_axes = {part.shape[:axis] + part.shape[axis + 1 :] for part in parts}
            if has_rows and len(other_axes) == 1:
                self._joined = np.concatenate(parts, axis), axis
                return self._joined[0]
        return parts[0]

    def write_back(self) -> None:
        """The observer may have patched the joined values."""
        for source in self._sources:
            source.write_back()
        if self._joined is None:
            return
        values, axis = self._joined
        parts = [node.array() for node in self._nodes]
        ends = np.cumsum([part.shape[axis] for part in parts])
        for part, patched in zip(parts, np.split(values, ends[:-1], axis)):
            if not np.array_equal(part, patched):  # a view of a weight is read-only
                part[...] = patched
