"""A merged decoder: one file with a branch for the prompt, and one for each later token."""

from __future__ import annotations

from typing import Any

from .graph import OnnxGraph, taken_from_outside

# optimum's name for the input that chooses. It is true once there is a cache.
USUAL_SWITCH = "use_cache_branch"


def switch_of(graph: OnnxGraph) -> str:
    """The input that chooses between the two. Empty if the graph is no merged decoder."""
    for node in graph.nodes:
        is_chosen_by_caller = node.op_type == "If" and node.input[0] in graph.input_names
        if is_chosen_by_caller and (node.input[0] == USUAL_SWITCH or _has_a_cache(graph, node)):
            return str(node.input[0])
    return ""


def _has_a_cache(graph: OnnxGraph, node: Any) -> bool:
    """Its keys and values are inputs that only the branch for true reads, and outputs."""
    if_true, if_false = (set(taken_from_outside(_body(node, flag))) for flag in (True, False))
    kept = [name for name in graph.input_names if name in if_true - if_false]
    return len(kept) > 1 and len(node.output) > len(kept)


def branch(graph: OnnxGraph, switch: str, flag: bool) -> OnnxGraph:
    """What the graph does where the switch is `flag`, with no If. It takes the same inputs."""
    import onnx

    nodes, stored = [], dict(graph.stored)
    for node in graph.nodes:
        if node.op_type != "If" or node.input[0] != switch:
            nodes.append(node)
            continue
        body = _body(node, flag)
        nodes += body.node
        stored.update({tensor.name: tensor for tensor in body.initializer})
        for inner, outer in zip(body.output, node.output):
            if inner.name != outer:
                nodes.append(onnx.helper.make_node("Identity", [inner.name], [outer]))
    whole = graph.proto
    flat = onnx.helper.make_graph(nodes, whole.graph.name, whole.graph.input, whole.graph.output)
    needed = {*taken_from_outside(flat), *graph.inputs}
    proto = onnx.helper.make_model(
        flat,
        ir_version=whole.ir_version,
        opset_imports=whole.opset_import,
        functions=whole.functions,
    )
    proto.graph.initializer.extend(tensor for name, tensor in stored.items() if name in needed)
    proto.graph.sparse_initializer.extend(whole.graph.sparse_initializer)
    return OnnxGraph(graph.path, proto)


def _body(node: Any, flag: bool) -> Any:
    name = "then_branch" if flag else "else_branch"
    return next(attribute.g for attribute in node.attribute if attribute.name == name)
