"""The bodies inside a graph's nodes: the values that they keep, and which a run may not take."""

from __future__ import annotations

from typing import Any, Iterable, Iterator

from .equal_sizes import constant_conditions
from .graph import OnnxGraph, bodies_of, subgraphs

# Exporters guard a squeeze or a reshape with an If. A branch of these alone computes no values.
_MOVING = {
    *("Identity", "Constant", "Cast", "Squeeze", "Unsqueeze", "Reshape", "Flatten", "Expand"),
    *("Shape", "Size", "Gather", "Slice", "Concat", "Equal", "Not", "Transpose", "If"),
}


def branching(graph: OnnxGraph, known_switch: str) -> Iterator[str]:
    """The Ifs that compute values in a branch, and may take either.

    Those that the input `known_switch` decides are left out, as both of its ways are run.
    """
    outermost = [node for node in graph.nodes if _is_a_choice(node, known_switch)]
    constant = constant_conditions(graph, [node.input[0] for node in outermost])
    choices = [node for node in outermost if node.input[0] not in constant]
    bodies = [body for node in graph.nodes for body in subgraphs(node)]
    for body in (*bodies, *graph.proto.functions):
        choices += (n for n in _with_inner_nodes(body.node) if _is_a_choice(n, known_switch))
    for node in choices:
        yield node.name or node.output[0]


def _is_a_choice(node: Any, known_switch: str) -> bool:
    return bool(node.op_type == "If" and node.input[0] != known_switch and _computes_values(node))


def _computes_values(branching_node: Any) -> bool:
    return any(node.op_type not in _MOVING for node in _with_inner_nodes([branching_node]))


def inner_values(graph: OnnxGraph, node: Any) -> dict[str, Any]:
    """The tensors that a node keeps in its bodies or in its function, by their paths within it."""
    tensors = {}
    for name, body in _named_bodies(graph, node):
        for tensor in getattr(body, "initializer", ()):  # a function has none
            tensors[f"{name}/{tensor.name}"] = tensor
        for inner in body.node:
            prefix = f"{name}/{inner.output[0]}"
            for path, tensor in _values_of(graph, inner).items():
                tensors[f"{prefix}/{path}".rstrip("/")] = tensor
    return tensors


def _values_of(graph: OnnxGraph, node: Any) -> dict[str, Any]:
    """The value of a node such as a Constant, which has no path, or else those in its bodies."""
    for attribute in node.attribute:
        if attribute.HasField("t"):
            return {"": attribute.t}
    return inner_values(graph, node)


def _named_bodies(graph: OnnxGraph, node: Any) -> Iterator[tuple[str, Any]]:
    for attribute in node.attribute:
        for body in bodies_of(attribute):
            yield attribute.name, body
    for function in graph.functions_of(node):
        yield function.name, function


def _with_inner_nodes(nodes: Iterable[Any]) -> Iterator[Any]:
    for node in nodes:
        yield node
        for body in subgraphs(node):
            yield from _with_inner_nodes(body.node)
