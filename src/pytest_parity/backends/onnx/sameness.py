"""Whether a graph is one branch of a merged one, node for node and weight for weight."""

from __future__ import annotations

from typing import Any

from ..reading_code import digest_of
from .graph import OnnxGraph


def is_branch(graph: OnnxGraph, branch: OnnxGraph) -> bool:
    """Merging renames the weights, and adds inputs and empty outputs for the other branch."""
    if _operator_sets(graph) != _operator_sets(branch):
        return False
    if not set(graph.input_names) <= set(branch.input_names):
        return False
    return _formulas(graph) == _formulas(branch)


def _operator_sets(graph: OnnxGraph) -> set[bytes]:
    proto = graph.proto
    return {entry.SerializeToString() for entry in (*proto.opset_import, *proto.functions)}


def _operation(node: Any) -> list[Any]:
    return [node.domain, node.op_type, *(field.SerializeToString() for field in node.attribute)]


def _formulas(graph: OnnxGraph) -> list[tuple[str, str]]:
    """Each output, with a digest of all that it is computed from. No inner name counts."""
    digests = {name: graph.digest(name) for name in graph.stored}
    for name in graph.input_names:
        digests[name] = digest_of([name, graph.declared_dtype(name), graph.declared_shape(name)])
    for node, needs in zip(graph.nodes, graph.needs):
        # A sparse initializer has no digest, so it is equal to nothing in another file.
        given = [digests.get(name, graph.path) if name else "" for name in (*node.input, *needs)]
        for position, name in enumerate(node.output):
            digests[name] = digest_of([_operation(node), given, position])
    empty = {name for name in graph.outputs if name in graph.stored and not graph.size(name)}
    return [(name, digests.get(name, graph.path)) for name in graph.outputs if name not in empty]
