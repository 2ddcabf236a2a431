"""A quantised graph with its rounding taken out, which a check runs in the place of the file's."""

from __future__ import annotations

from contextlib import ExitStack, contextmanager
from typing import Any, Iterator, Mapping, Sequence

from ...core.tensors import Tensor
from ...errors import UsageError
from .float_operators import REWRITES
from .graph import OnnxGraph, _needs, subgraphs
from .model import OnnxModel
from .quantised import works_on_integers
from .rewriting import Rewriter
from .runtime import Runtime

# Of the model, what follows from its graph and is worked out on first use.
_CACHED = ("steps", "_last_needed")


class FloatGraph(OnnxGraph):
    """It lies in memory alone. Its stored values are read from the file's graph, or dequantised."""

    def __init__(
        self, source: OnnxGraph, clips: Mapping[str, Sequence[float]], shows_ranges: bool
    ) -> None:
        self._source, self.rewriter = source, Rewriter(source, clips, shows_ranges)
        nodes = _rewritten(self.rewriter, source.nodes, source.outputs)
        super().__init__(source.path, self._proto_with(nodes))
        constants = self.rewriter.constants
        for name in self.stored:
            self._decoded[name] = constants[name] if name in constants else source.value(name)

    def _proto_with(self, nodes: list[Any]) -> Any:
        """Its initializers have shapes and dtypes, and no values."""
        import onnx

        source, constants = self._source, self.rewriter.constants
        needed = {*source.outputs, *(name for node in nodes for name in _needs(node))}
        stored = [
            onnx.TensorProto(name=name, dims=tensor.dims, data_type=tensor.data_type)
            for name, tensor in source.stored.items()
            if name in needed
        ]
        for name in filter(needed.__contains__, constants):
            code = onnx.helper.np_dtype_to_tensor_dtype(constants[name].dtype)
            stored.append(onnx.TensorProto(name=name, dims=constants[name].shape, data_type=code))
        whole = source.proto
        inputs = [value for value in whole.graph.input if value.name not in source.stored]
        graph = onnx.helper.make_graph(nodes, whole.graph.name, inputs, whole.graph.output, stored)
        graph.sparse_initializer.extend(whole.graph.sparse_initializer)
        return onnx.helper.make_model(
            graph,
            ir_version=whole.ir_version,
            opset_imports=whole.opset_import,
            functions=whole.functions,
        )


def _rewritten(
    rewriter: Rewriter, nodes: Sequence[Any], outputs: Sequence[str], stored: Sequence[Any] = ()
) -> list[Any]:
    covered: set[str] = set()
    with rewriter.scope(nodes, stored) as written:
        for node in nodes:
            if covered.intersection(node.output):
                continue
            rewrite = REWRITES.get(node.op_type, _as_it_is)
            covered.update(later.output[0] for later in rewrite(rewriter, node) or ())
        for name in outputs:
            if rewriter.resolved(name) != name and rewriter.maker(name) is not None:
                rewriter.add("Identity", [name], [name], rewriter.maker(name))
    return _with_own_names(_needed_for(outputs, written, rewriter.integers))


def _as_it_is(rewriter: Rewriter, node: Any) -> None:
    if works_on_integers(node):
        raise ValueError(f"it has the operator {node.op_type}")
    copy = type(node)()
    copy.CopyFrom(node)
    copy.input[:] = map(rewriter.resolved, node.input)
    for body in subgraphs(copy):
        outputs = [value.name for value in body.output]
        nodes = _rewritten(rewriter, list(body.node), outputs, body.initializer)
        del body.node[:], body.value_info[:]
        body.node.extend(nodes)
    rewriter.keep(copy)


def _needed_for(outputs: Sequence[str], nodes: list[Any], integers: set[str]) -> list[Any]:
    """Which leaves out the nodes that only moved integers, or made their scales."""
    needed, kept = set(outputs), []
    for node in reversed(nodes):
        if needed.intersection(filter(None, node.output)):
            needed.update(_needs(node))
            kept.append(node)
    still_rounded = needed & integers
    if still_rounded:
        raise ValueError(f"it computes on the integers of {min(still_rounded)!r}, or returns them")
    return kept[::-1]


def _with_own_names(nodes: list[Any]) -> list[Any]:
    """One node of the file may have become several, and the runtime wants no name twice."""
    taken: set[str] = set()
    for node in nodes:
        while node.name and node.name in taken:
            node.name += "_"
        taken.add(node.name)
    return nodes


@contextmanager
def unrounded(
    model: OnnxModel, clips: Mapping[str, Sequence[float]], shows_ranges: bool
) -> Iterator[None]:
    try:
        graph = FloatGraph(model.graph, clips, shows_ranges)
    except ValueError as error:
        raise UsageError(str(error)) from None
    runtime = Runtime(graph, model._runtime.providers, is_in_memory=True)
    with ExitStack() as stack:
        attributes = vars(model)
        stack.callback(attributes.update, dict(attributes))
        for name in _CACHED:
            stack.callback(attributes.pop, name, None)
            attributes.pop(name, None)
        model.graph, model._runtime = graph, runtime
        yield


def rounding(model: OnnxModel) -> tuple[dict[str, str], dict[str, tuple[float, float, float]]]:
    graph = model.graph
    assert isinstance(graph, FloatGraph)
    weights = graph.rewriter.weights
    kinds = {name: codes().kind for name, codes in weights.items() if name in graph.stored}
    return kinds, graph.rewriter.ranges


def leeway(model: OnnxModel, name: str) -> Tensor:
    assert isinstance(model.graph, FloatGraph)
    return Tensor.of(model.graph.rewriter.weights[name]().leeway())
