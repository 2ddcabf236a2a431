"""Finds the conditions that compare two sizes which are equal on every input.

A scripted function keeps such a test, as of the number of queries against that of the keys.
"""

from __future__ import annotations

from typing import Any, Sequence

from .graph import OnnxGraph

_OF_ONE_TRUTH = ("Cast", "Not", "Identity")
# A stored value of more elements is no list of axes or sizes, so only its shape is needed.
_SHAPE_LIKE = 64
_PREFIX = "parity size of "


def constant_conditions(graph: OnnxGraph, conditions: Sequence[str]) -> set[str]:
    """Of these values, those that ONNX's inference of shapes shows never to change."""
    compared = {name: pair for name in conditions if (pair := _compared_in(graph, name))}
    if not compared:
        return set()
    sizes = _symbols(graph, sorted({name for pair in compared.values() for name in pair}))
    return {name for name, (a, b) in compared.items() if a in sizes and sizes[a] == sizes.get(b)}


def _compared_in(graph: OnnxGraph, condition: str) -> tuple[str, str] | None:
    """The two values of the Equal that decides it."""
    index = graph.makers.get(condition)
    while index is not None and graph.operator(index) in _OF_ONE_TRUTH:
        index = graph.makers.get(graph.nodes[index].input[0])
    if index is None or graph.operator(index) != "Equal":
        return None
    first, second = graph.nodes[index].input
    return first, second


def _symbols(graph: OnnxGraph, names: list[str]) -> dict[str, tuple[Any, ...]]:
    """For each value that is known to hold sizes, a number or a symbol for each of them."""
    import onnx

    model = _without_weights(graph)
    # The inference tells of shapes alone, so each value is made the shape of a further tensor.
    for name in names:
        model.graph.node.append(onnx.helper.make_node("ConstantOfShape", [name], [_PREFIX + name]))
    try:
        inferred = onnx.shape_inference.infer_shapes(model, data_prop=True)
    except Exception:  # nothing is then known
        return {}
    symbols = {}
    for value in inferred.graph.value_info:
        axes = tuple(axis.dim_param or axis.dim_value for axis in value.type.tensor_type.shape.dim)
        if value.name.startswith(_PREFIX) and axes and all(axes):
            symbols[value.name[len(_PREFIX) :]] = axes
    return symbols


def _without_weights(graph: OnnxGraph) -> Any:
    """Each free axis has a name of its own, since an exporter may give one name to two lengths."""
    from onnx import helper, numpy_helper

    inputs, small = [], []
    for name in graph.input_names:
        declared = enumerate(graph.declared_shape(name))
        shape = [size or f"{name}[{axis}]" for axis, size in declared]
        dtype = graph.inputs[name].tensor_type.elem_type
        inputs.append(helper.make_tensor_value_info(name, dtype, shape or None))
    for name, tensor in graph.stored.items():
        if graph.size(name) <= _SHAPE_LIKE:
            small.append(numpy_helper.from_array(graph.value(name), name))
        else:
            inputs.append(helper.make_tensor_value_info(name, tensor.data_type, tensor.dims))
    light = helper.make_graph(graph.nodes, "shapes", inputs, [], small)
    proto = graph.proto
    return helper.make_model(light, opset_imports=proto.opset_import, functions=proto.functions)
