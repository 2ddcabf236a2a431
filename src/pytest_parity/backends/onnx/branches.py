"""The bodies inside a graph's nodes: the values that they keep, and which a run may not take."""

from __future__ import annotations

from typing import Any, Iterable, Iterator

from .graph import Graph, bodies_of, subgraphs

# Exporters guard a squeeze or a reshape with an If. A branch of these alone computes no values.
_MOVING = {
    *("Identity", "Constant", "Cast", "Squeeze", "Unsqueeze", "Reshape", "Flatten", "Expand"),
    *("Shape", "Size", "Gather", "Slice", "Concat", "Equal", "Not", "Transpose", "If"),
}


def branching(graph: Graph, known_switch: str) -> Iterator[str]:
    """But for those that the input `known_switch` decides, as both of its ways are run."""
    bodies = [graph.nodes, *(function.node for function in graph.proto.functions)]
    for node in (node for body in bodies for node in _every(body)):
        if node.op_type != "If" or node.input[0] == known_switch:
            continue
        inner = _every(each for branch in subgraphs(node) for each in branch.node)
        if any(each.op_type not in _MOVING for each in inner):
            yield node.name or node.output[0]


def inner_values(graph: Graph, node: Any) -> dict[str, Any]:
    """The tensors that a node keeps in its bodies or in its function, by their paths within it."""
    found = {}
    bodies = [(each.name, body) for each in node.attribute for body in bodies_of(each)]
    for function in graph.proto.functions:
        if (function.domain, function.name) == (node.domain, node.op_type):
            bodies.append((function.name, function))
    for name, body in bodies:
        found.update({f"{name}/{each.name}": each for each in getattr(body, "initializer", ())})
        for inner in body.node:
            tensors = [each.t for each in inner.attribute if each.HasField("t")]
            own = {"": tensors[0]} if tensors else inner_values(graph, inner)
            prefix = f"{name}/{inner.output[0]}"
            found.update({f"{prefix}/{path}".rstrip("/"): each for path, each in own.items()})
    return found


def _every(nodes: Iterable[Any]) -> Iterator[Any]:
    for node in nodes:
        yield node
        for body in subgraphs(node):
            yield from _every(body.node)
