"""The layers and weights of an ONNX graph. A weight keeps the name of its initializer."""

from __future__ import annotations

import math
import os
from typing import Any, Iterator

import numpy as np

from ...core.modules import STORED_AS, Layer, Weight
from ...core.tensors import Tensor, kind_of
from ...errors import UsageError
from ...formats.onnx_names import is_data, is_path, module_of, origin_of
from ..introspection import commonest, settings_of
from .branches import inner_values
from .graph import Graph, subgraphs
from .model import OnnxModel
from .quantised import grid_of, is_quantised
from .steps import PRODUCTS, Step

_AFFINE = {1: "weight", 2: "bias"}
_RECURRENT = {1: "W", 2: "R", 3: "B"}
# For each operator with weights: its kind, and the role of each input.
_OPERATORS: dict[str, tuple[str, dict[int, str]]] = {
    "Gemm": ("dense", _AFFINE),
    "MatMul": ("dense", {1: "weight"}),
    "MatMulInteger": ("dense", {1: "weight"}),
    "QLinearMatMul": ("dense", {3: "weight"}),
    "Conv": ("conv", _AFFINE),
    "ConvInteger": ("conv", {1: "weight"}),
    "QLinearConv": ("conv", {3: "weight", 8: "bias"}),
    "ConvTranspose": ("conv-transpose", _AFFINE),
    "Gather": ("embedding", {0: "weight"}),
    "BatchNormalization": ("batch-norm", {**_AFFINE, 3: "running_mean", 4: "running_var"}),
    "LayerNormalization": ("norm", _AFFINE),
    "GroupNormalization": ("norm", _AFFINE),
    "RMSNormalization": ("norm", _AFFINE),
    "LSTM": ("lstm", _RECURRENT),
    "GRU": ("gru", _RECURRENT),
    "RNN": ("rnn", _RECURRENT),
}
# These hand on a weight with its values in the same order.
_CARRIERS = ("Identity", "Cast", "DequantizeLinear")
_AGAIN = "@"  # between a shared weight's name and each later node that uses it
_INSIDE = "//"  # between a node and the path of a value in its body


def layers(model: OnnxModel) -> list[Layer]:
    graph = model.graph
    settings: dict[str, Any] = {"unobserved": "with onnxruntime's graph optimisations on"}
    if is_quantised(graph):
        settings["quantised"] = settings["rounds_activations"] = True
    found = [Layer("", os.path.basename(graph.path), "other", settings=settings)]
    listed: set[str] = set()
    feeders: dict[str, frozenset[str]] = {}
    for step in model.steps:
        if step.silent:
            continue
        before = frozenset().union(*(feeders.get(name, ()) for name in step.inputs))
        layer = _layer(graph, step, listed, tuple(sorted(before)))
        learnt = any(weight.persistent for weight in layer.weights)
        feeders.update(dict.fromkeys(step.outputs, frozenset([step.path]) if learnt else before))
        found.append(layer)
    return found


def _layer(graph: Graph, step: Step, listed: set[str], fed_by: tuple[str, ...]) -> Layer:
    node = graph.nodes[step.main]
    kind, _ = _OPERATORS.get(node.op_type, ("norm" if step.is_norm else "other", {}))
    settings = _settings(graph, step)
    roles, flipped = _roles(graph, step)
    weights = (*_weights(graph, step, roles, listed), *_inner_weights(graph, step))
    if not any(weight.role in ("weight", "W") for weight in weights):
        kind = kind if kind == "norm" else "other"
    if "weight" in roles and grid_of(graph, roles["weight"]):
        settings[STORED_AS] = graph.dtype(roles["weight"])
    if kind == "dense":
        settings["transposed"] = flipped == bool(settings.get("transB"))  # stored as (in, out)
    return Layer(
        path=step.path,
        type="Norm" if step.is_norm else node.op_type,
        kind=kind,
        weights=weights,
        settings=settings,
        training=_is_training(graph, node, settings),
        source=origin_of(node),
        fed_by=fed_by if weights else None,
        alias=module_of(node) or None,
    )


def _settings(graph: Graph, step: Step) -> dict[str, Any]:
    import onnx

    node = graph.nodes[step.main]
    given = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
    for inner in (graph.nodes[index] for index in step.nodes if step.is_norm and index < step.main):
        if inner.op_type == "InstanceNormalization":
            stated = (each.f for each in inner.attribute if each.name == "epsilon")
            given["epsilon"] = next(stated, 1e-5)
        for name in inner.input if inner.op_type == "Add" else ():
            if name in graph.stored and graph.size(name) == 1:
                given["epsilon"] = graph.value(name).item()
    if node.op_type.endswith("Normalization"):
        given.setdefault("epsilon", 1e-5)
    for name, value in given.items():
        if isinstance(value, bytes):
            given[name] = value.decode(errors="replace")
        elif isinstance(value, float):  # as it was typed, before it was rounded to float32
            given[name] = float(str(np.float32(value)))
    if subgraphs(node):
        given["opaque"] = f"the body of an ONNX {node.op_type} runs as one step"
    elif any((f.domain, f.name) == (node.domain, node.op_type) for f in graph.proto.functions):
        given["opaque"] = "an ONNX function runs as one step"
    return settings_of(given)


def _is_training(graph: Graph, node: Any, settings: dict[str, Any]) -> bool:
    flags = node.input[2:] if node.op_type == "Dropout" else []
    stored = (graph.value(name).any() for name in flags if name in graph.stored)
    return bool(settings.get("training_mode")) or any(stored)


def _roles(graph: Graph, step: Step) -> tuple[dict[str, str], bool]:
    """The stored tensor behind each known role, and whether the main one is transposed first."""
    node, last = graph.nodes[step.main], graph.nodes[step.nodes[-1]]
    _, slots = _OPERATORS.get(node.op_type, ("", {}))
    uses = [(role, node.input[i]) for i, role in slots.items() if i < len(node.input)]
    if step.is_norm:
        uses += [("weight", name) for name in node.input]
    if last.op_type == "Add" and (step.is_norm or node.op_type in PRODUCTS):
        uses += [("bias", name) for name in last.input]
    roles, flipped = {}, False
    for role, name in uses:
        turned = False
        while name in graph.makers and graph.makers[name] in step.nodes:
            maker = graph.nodes[graph.makers[name]]
            if maker.op_type == "Transpose" and node.op_type in ("MatMul", "Gemm"):
                turned = not turned
            elif maker.op_type not in _CARRIERS and not (
                (step.is_norm or role == "bias") and maker.op_type in ("Reshape", "Unsqueeze")
            ):
                break
            name = maker.input[0]
        if name in graph.stored and _suits(graph, name, role, node.op_type):
            roles[role] = name
            flipped |= turned and role == "weight"
    return roles, flipped


def _suits(graph: Graph, name: str, role: str, operator: str) -> bool:
    matrix = role == "weight" and operator in ("Gather", "MatMul")
    return kind_of(_dtype(graph, name)) == "float" and (not matrix or len(graph.shape(name)) == 2)


def _dtype(graph: Graph, name: str) -> str:
    grid = grid_of(graph, name)
    return graph.dtype(grid.scale if grid else name)


def _weights(graph: Graph, step: Step, roles: dict[str, str], listed: set[str]) -> Iterator[Weight]:
    used = dict.fromkeys(n for i in step.nodes for n in graph.needs[i] if n in graph.stored)
    others = set(roles.values())
    for grid in filter(None, (grid_of(graph, name) for name in used)):
        others.update(filter(None, (grid.scale, grid.zero)))
    for inner in (graph.nodes[index] for index in step.nodes):
        if inner.op_type in ("QuantizeLinear", "DequantizeLinear") or (
            step.is_norm and inner.op_type == "InstanceNormalization"  # its ones and zeros
        ):
            others.update(inner.input[1:])
        elif inner.op_type.startswith("QLinear"):
            others.update(name for name in inner.input if name in used and graph.size(name) == 1)
    rest = [n for n in used if n not in others and is_data(n, graph.dtype(n), graph.size(n))]
    for role, name in [*roles.items(), *((name, name) for name in rest)]:
        dtype = _dtype(graph, name)
        # A table that the exporter computed, such as a mask, need not exist in the source.
        learnt = role in roles or (is_path(name) and kind_of(dtype) == "float")
        buffer = not learnt or role.startswith("running_")
        yield Weight(
            name=f"{name}{_AGAIN}{step.path}.{role}" if name in listed else name,
            role=role,
            shape=graph.shape(name),
            dtype=dtype,
            buffer=buffer,
            trainable=not buffer,
            persistent=learnt,
            tied_to=name if name in listed else None,
        )
        listed.add(name)


def _inner_weights(graph: Graph, step: Step) -> Iterator[Weight]:
    """Those of a branch or a loop. They count as buffers, since they cannot be written."""
    for path, tensor in inner_values(graph, graph.nodes[step.main]).items():
        dtype, shape = graph.numpy_type(tensor.data_type).name, tuple(tensor.dims)
        if is_data(tensor.name, dtype, math.prod(shape)):
            name = f"{step.path}{_INSIDE}{path}"
            yield Weight(name, path, shape, dtype, buffer=True, trainable=False)


def precision(model: OnnxModel) -> str | None:
    graph = model.graph
    sizes = [(graph.dtype(name), math.prod(graph.shape(name))) for name in graph.stored]
    return commonest(size for size in sizes if kind_of(size[0]) == "float")


def _stored(graph: Graph, name: str) -> str:
    while name and name not in graph.stored:
        name = name.rpartition(_AGAIN)[0]
    return name


def read(model: OnnxModel, name: str) -> Tensor:
    import onnx

    graph = model.graph
    if not _stored(graph, name):
        path, _, inner = name.partition(_INSIDE)
        node = next(graph.nodes[step.main] for step in model.steps if step.path == path)
        return Tensor.of(onnx.numpy_helper.to_array(inner_values(graph, node)[inner]))
    name = _stored(graph, name)
    grid = grid_of(graph, name)
    return Tensor.of(grid.decode(graph, graph.value(name)) if grid else graph.value(name))


def write(model: OnnxModel, name: str, tensor: Tensor) -> None:
    graph = model.graph
    if not _stored(graph, name):
        raise UsageError(f"{name} lies in the body of a node, where it cannot be written")
    name = _stored(graph, name)
    grid, original = grid_of(graph, name), graph.original(name)
    values = grid.encode(graph, tensor.values(), original.dtype) if grid else tensor.values()
    graph.altered[name] = values = values.astype(original.dtype, order="C")
    if values.tobytes() == original.tobytes():
        del graph.altered[name]
