"""The layers and weights of an ONNX graph. A weight keeps the name of its initializer."""

from __future__ import annotations

import math
import os
from typing import Any, Iterator, NamedTuple

import numpy as np

from ...core.modules import STORED_AS, Layer, Weight
from ...core.tensors import Tensor, kind_of
from ...errors import UsageError
from ...formats.onnx_names import is_data, is_path, module_of, origin_of
from ..introspection import commonest, settings_of
from .branches import inner_values
from .graph import OnnxGraph, subgraphs
from .model import OnnxModel
from .quantised import grid_of, is_quantised
from .steps import PRODUCTS, OnnxStep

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
_DEFAULT_EPSILON = 1e-5  # of each of ONNX's norms
_AGAIN = "@"  # between a shared weight's name and each later node that uses it
_INSIDE = "//"  # between a node and the path of a value in its body


class _StoredWeight(NamedTuple):
    name: str  # of its initializer
    is_transposed: bool  # on its way to the node that uses it


def layers(model: OnnxModel) -> list[Layer]:
    graph = model.graph
    settings: dict[str, Any] = {"unobserved": "with onnxruntime's graph optimisations on"}
    if is_quantised(graph):
        settings["quantised"] = settings["rounds_activations"] = True
    every_layer = [Layer("", os.path.basename(graph.path), "other", settings=settings)]
    listed: set[str] = set()  # the stored tensors that an earlier layer has
    feeders: dict[str, frozenset[str]] = {}  # by value: the nearest weighted steps before it
    for step in model.steps:
        if step.silent:
            continue
        before = frozenset().union(*(feeders.get(name, ()) for name in step.inputs))
        layer = _layer(graph, step, listed, tuple(sorted(before)))
        is_weighted = any(weight.persistent for weight in layer.weights)
        for name in step.outputs:
            feeders[name] = frozenset([step.path]) if is_weighted else before
        every_layer.append(layer)
    return every_layer


def _layer(graph: OnnxGraph, step: OnnxStep, listed: set[str], fed_by: tuple[str, ...]) -> Layer:
    node = graph.nodes[step.main]
    settings = _settings(graph, step)
    by_role = _roles(graph, step)
    names = {role: stored.name for role, stored in by_role.items()}
    weights = (*_weights(graph, step, names, listed), *_inner_weights(graph, step))
    kind = _kind(step, node.op_type, weights)
    main = by_role.get("weight")
    if main and grid_of(graph, main.name):
        settings[STORED_AS] = graph.dtype(main.name)
    if kind == "dense":
        # A product takes (in, out). A Transpose before it turns that round, and so does `transB`.
        has_transpose = main is not None and main.is_transposed
        settings["transposed"] = has_transpose == bool(settings.get("transB"))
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


def _kind(step: OnnxStep, operator: str, weights: tuple[Weight, ...]) -> str:
    if operator not in _OPERATORS:
        return "norm" if step.is_norm else "other"
    kind, _ = _OPERATORS[operator]
    # A MatMul of two activations, as in an attention, is no dense layer.
    has_kernel = any(weight.role in ("weight", "W") for weight in weights)
    return kind if has_kernel or kind == "norm" else "other"


def _settings(graph: OnnxGraph, step: OnnxStep) -> dict[str, Any]:
    import onnx

    node = graph.nodes[step.main]
    stated = {
        attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute
    }
    if step.is_norm:
        for epsilon in _epsilons_within(graph, step):  # the last one stands
            stated["epsilon"] = epsilon
    if node.op_type.endswith("Normalization"):
        stated.setdefault("epsilon", _DEFAULT_EPSILON)
    settings = {name: _as_typed(value) for name, value in stated.items()}
    if subgraphs(node):
        settings["opaque"] = f"the body of an ONNX {node.op_type} runs as one step"
    elif graph.functions_of(node):
        settings["opaque"] = "an ONNX function runs as one step"
    return settings_of(settings)


def _epsilons_within(graph: OnnxGraph, step: OnnxStep) -> Iterator[float]:
    """Of a norm in several nodes: an instance norm's own, or a single number that is added."""
    before_the_gain = [graph.nodes[index] for index in step.nodes if index < step.main]
    for node in before_the_gain:
        if node.op_type == "InstanceNormalization":
            stated = (attribute.f for attribute in node.attribute if attribute.name == "epsilon")
            yield next(stated, _DEFAULT_EPSILON)
        elif node.op_type == "Add":
            for name in node.input:
                if name in graph.stored and graph.size(name) == 1:
                    yield graph.value(name).item()


def _as_typed(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, float):  # before it was rounded to float32
        return float(str(np.float32(value)))
    return value


def _is_training(graph: OnnxGraph, node: Any, settings: dict[str, Any]) -> bool:
    """A batch norm says so in an attribute, and a dropout in its third input."""
    if settings.get("training_mode"):
        return True
    if node.op_type != "Dropout":
        return False
    return any(graph.value(name).any() for name in node.input[2:] if name in graph.stored)


def _roles(graph: OnnxGraph, step: OnnxStep) -> dict[str, _StoredWeight]:
    """The stored tensor behind each role that the step's operator is known to have."""
    operator = graph.operator(step.main)
    by_role = {}
    for role, value in _inputs_with_roles(graph, step):
        stored = _traced_back(graph, step, role, value)
        if stored.name in graph.stored and _suits(graph, stored.name, role, operator):
            by_role[role] = stored
    return by_role


def _inputs_with_roles(graph: OnnxGraph, step: OnnxStep) -> Iterator[tuple[str, str]]:
    """A gain or a bias may be either operand of its node, so both are given."""
    main, last = graph.nodes[step.main], graph.nodes[step.nodes[-1]]
    _, roles = _OPERATORS.get(main.op_type, ("", {}))
    for position, name in enumerate(main.input):
        if position in roles:
            yield roles[position], name
    if step.is_norm:
        yield from (("weight", name) for name in main.input)
    if last.op_type == "Add" and (step.is_norm or main.op_type in PRODUCTS):
        yield from (("bias", name) for name in last.input)


def _traced_back(graph: OnnxGraph, step: OnnxStep, role: str, name: str) -> _StoredWeight:
    """Through the step's own nodes, for as long as they only hand the value on."""
    carriers = list(_CARRIERS)
    if step.is_norm or role == "bias":  # a vector, which may be given axes to broadcast along
        carriers += ["Reshape", "Unsqueeze"]
    if graph.operator(step.main) in ("MatMul", "Gemm"):
        carriers.append("Transpose")
    is_transposed = False
    while graph.makers.get(name) in step.nodes:
        maker = graph.nodes[graph.makers[name]]
        if maker.op_type not in carriers:
            break
        if maker.op_type == "Transpose":
            is_transposed = not is_transposed
        name = maker.input[0]
    return _StoredWeight(name, is_transposed)


def _suits(graph: OnnxGraph, name: str, role: str, operator: str) -> bool:
    """Gather and MatMul also take stored values that are no table and no kernel."""
    if kind_of(_dtype(graph, name)) != "float":
        return False
    if role == "weight" and operator in ("Gather", "MatMul"):
        return len(graph.shape(name)) == 2
    return True


def _dtype(graph: OnnxGraph, name: str) -> str:
    grid = grid_of(graph, name)
    return graph.dtype(grid.scale if grid else name)


def _weights(
    graph: OnnxGraph, step: OnnxStep, roles: dict[str, str], listed: set[str]
) -> Iterator[Weight]:
    """Those with a known role, and then any other data, whose role is its own name."""
    others = [name for name in _data_of(graph, step) if name not in roles.values()]
    for role, name in [*roles.items(), *zip(others, others)]:
        dtype = _dtype(graph, name)
        # A table that the exporter computed, such as a mask, need not exist in the source.
        is_learnt = role in roles or (is_path(name) and kind_of(dtype) == "float")
        is_buffer = not is_learnt or role.startswith("running_")
        is_tied = name in listed
        yield Weight(
            name=f"{name}{_AGAIN}{step.path}.{role}" if is_tied else name,
            role=role,
            shape=graph.shape(name),
            dtype=dtype,
            buffer=is_buffer,
            trainable=not is_buffer,
            persistent=is_learnt,
            tied_to=name if is_tied else None,
        )
        listed.add(name)


def _data_of(graph: OnnxGraph, step: OnnxStep) -> list[str]:
    """The stored tensors that a step needs, but for those that only set its nodes up."""
    needed = dict.fromkeys(name for index in step.nodes for name in graph.needs[index])
    stored = [name for name in needed if name in graph.stored]
    setup = _setup_of(graph, step, stored)
    return [
        name
        for name in stored
        if name not in setup and is_data(name, graph.dtype(name), graph.size(name))
    ]


def _setup_of(graph: OnnxGraph, step: OnnxStep, stored: list[str]) -> set[str]:
    """Scales and zero points, and the ones and zeros of the instance norm within a group norm."""
    setup: set[str] = set()
    for name in stored:
        grid = grid_of(graph, name)
        if grid:
            setup.update(filter(None, (grid.scale, grid.zero)))
    for index in step.nodes:
        node = graph.nodes[index]
        is_in_group_norm = step.is_norm and node.op_type == "InstanceNormalization"
        if node.op_type in ("QuantizeLinear", "DequantizeLinear") or is_in_group_norm:
            setup.update(node.input[1:])
        elif node.op_type.startswith("QLinear"):
            setup.update(name for name in node.input if name in stored and graph.size(name) == 1)
    return setup


def _inner_weights(graph: OnnxGraph, step: OnnxStep) -> Iterator[Weight]:
    """Those of a branch or a loop. They count as buffers, since they cannot be written."""
    for path, tensor in inner_values(graph, graph.nodes[step.main]).items():
        dtype, shape = graph.numpy_type(tensor.data_type).name, tuple(tensor.dims)
        if is_data(tensor.name, dtype, math.prod(shape)):
            name = f"{step.path}{_INSIDE}{path}"
            yield Weight(name, path, shape, dtype, buffer=True, trainable=False)


def precision(model: OnnxModel) -> str | None:
    graph = model.graph
    floats = [name for name in graph.stored if kind_of(graph.dtype(name)) == "float"]
    return commonest((graph.dtype(name), graph.size(name)) for name in floats)


def _initializer_of(graph: OnnxGraph, name: str) -> str:
    """Of a weight. Empty for one that lies in the body of a node."""
    while name and name not in graph.stored:
        name = name.rpartition(_AGAIN)[0]
    return name


def read(model: OnnxModel, name: str) -> Tensor:
    graph = model.graph
    initializer = _initializer_of(graph, name)
    if not initializer:
        return _read_inner(model, name)
    values, grid = graph.value(initializer), grid_of(graph, initializer)
    return Tensor.of(grid.decode(graph, values) if grid else values)


def _read_inner(model: OnnxModel, name: str) -> Tensor:
    import onnx

    path, _, inner = name.partition(_INSIDE)
    step = next(step for step in model.steps if step.path == path)
    tensors = inner_values(model.graph, model.graph.nodes[step.main])
    return Tensor.of(onnx.numpy_helper.to_array(tensors[inner]))


def write(model: OnnxModel, name: str, tensor: Tensor) -> None:
    graph = model.graph
    initializer = _initializer_of(graph, name)
    if not initializer:
        raise UsageError(f"{name} lies in the body of a node, where it cannot be written")
    grid, original = grid_of(graph, initializer), graph.original(initializer)
    values = grid.encode(graph, tensor.values(), original.dtype) if grid else tensor.values()
    values = values.astype(original.dtype, order="C")
    if values.tobytes() == original.tobytes():  # it is put back, so the file's own session runs
        graph.altered.pop(initializer, None)
    else:
        graph.altered[initializer] = values
