"""onnxruntime sessions: one for the whole graph as deployed, and one for each kind of node."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

import numpy as np

from ...errors import UsageError
from . import providers as execution
from .graph import OnnxGraph, subgraphs

_FATAL_ONLY = 4  # the runtime would print each error as well as raise it
_INLINE = 64  # a tensor this small may be a shape, which is read only from the graph itself
_UNKNOWN = re.compile(
    r"(?:([\w.]+):)?(\w+)\(-?\d+\) is not a registered|No Op registered for (\w+)"
    r"|Could not find an implementation for (\w+)\("
)
# Where in the runtime's own source an error arose: a file, a line and a C++ signature.
_PREAMBLE = re.compile(
    r"^\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from .*? failed:\s*"
    r"|\S+\.(?:cc|h):\d+ .*?\)(?: const)? (?:\[with .*?\] )?(?:.*? was false\. )?"
)


def gist(error: Exception) -> str:
    return " ".join(_PREAMBLE.sub("", str(error)).split())[:400].rstrip(". ")


class _Rebuilt(NamedTuple):
    """A session for weights other than the file's."""

    altered: dict[str, Any]  # those weights
    session: Any
    borrowed: Any  # the arrays that the session reads, which must outlive it


class Runtime:
    def __init__(self, graph: OnnxGraph, providers: Any, is_in_memory: bool = False) -> None:
        """With `is_in_memory`, the graph is not its file's, and holds no values in its proto."""
        self.graph, self.providers, self._is_in_memory = graph, providers, is_in_memory
        self._nodes: dict[Any, Any] = {}
        self._altered: _Rebuilt | None = None
        try:
            self._whole, self._borrowed = self._opened()
        except UsageError:
            raise
        except Exception as error:  # the runtime's errors share no base class
            raise UsageError(f"onnx:{graph.path} {self._why_not(error)}") from None
        self.warnings = execution.check_used(f"onnx:{graph.path}", self._whole, providers)
        self.uses_tf32 = execution.uses_tf32(self._whole.get_provider_options())

    def _opened(self) -> tuple[Any, Any]:
        if self._is_in_memory:
            return self._rebuilt()
        try:
            return self._session(self.graph.path, self._options()), None
        except Exception as error:
            if isinstance(error, UsageError) or not self.graph.has_linked_data():
                raise
        # The runtime refuses hard links, and some of the hub's, so it is given the values.
        return self._rebuilt()

    def _why_not(self, error: Exception) -> str:
        import onnxruntime

        runtime = f"onnxruntime {onnxruntime.__version__}"
        unknown = _UNKNOWN.search(str(error))
        if not unknown:
            return f"does not load in {runtime}: {gist(error)}; export it again"
        operator = unknown[2] or unknown[3] or unknown[4]
        node = next((node for node in self.graph.nodes if node.op_type == operator), None)
        name = f"{node.domain}.{operator}" if node and node.domain else operator
        where = f" (node {node.name!r})" if node and node.name else ""
        limits = "" if unknown[2] else " for these types and this opset"
        return (
            f"uses the operator {name}{where}, which {runtime} does not have{limits}; export "
            "without it or for another opset, or upgrade onnxruntime"
        )

    def _options(self) -> Any:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        # Waiting threads would take the cores from the other side, which runs next.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        return options

    def _session(self, source: Any, options: Any) -> Any:
        import onnxruntime

        spec = f"onnx:{self.graph.path}"
        try:
            session = onnxruntime.InferenceSession(
                source, options, providers=self.providers, enable_fallback=0
            )
        except (ValueError, RuntimeError) as error:  # a provider's; a graph's have their own types
            if others := execution.accelerators(self.providers):
                raise execution.not_started(spec, others, gist(error)) from None
            raise
        session.disable_fallback()  # for the releases that ignore the keyword
        started = session.get_providers()
        if missing := [name for name in execution.names(self.providers) if name not in started]:
            raise execution.not_started(spec, missing, f"it would run on {started[0]}")
        return session

    def run(self, feeds: dict[str, Any]) -> list[Any]:
        """The whole graph, with the runtime's default optimisations."""
        altered = self.graph.altered
        if not altered:
            self._altered = None
            return _run(self._whole, feeds)
        if self._altered is None or _identities(self._altered.altered) != _identities(altered):
            self._altered = _Rebuilt(dict(altered), *self._rebuilt())
        return _run(self._altered.session, feeds)

    def _rebuilt(self) -> tuple[Any, Any]:
        """A session with the weights as they are now, and the arrays that it borrows."""
        import onnx
        import onnxruntime

        proto = onnx.ModelProto()
        proto.CopyFrom(self.graph.proto)
        external = {}
        for tensor in proto.graph.initializer:
            name = tensor.name
            is_external = self._is_in_memory or tensor.data_location == tensor.EXTERNAL
            if is_external and self.graph.size(name) > _INLINE and self._can_lend(name):
                tensor.data_location = tensor.EXTERNAL
                if not tensor.external_data:  # the runtime wants a file's name, and reads no file
                    tensor.external_data.add(key="location", value="memory")
                external[name] = onnxruntime.OrtValue.ortvalue_from_numpy(self.graph.value(name))
            elif is_external or name in self.graph.altered:
                tensor.CopyFrom(onnx.numpy_helper.from_array(self.graph.value(name), name))
        options = self._options()
        if external:
            options.add_external_initializers(list(external), list(external.values()))
        return self._session(proto.SerializeToString(), options), external

    def _can_lend(self, name: str) -> bool:
        """The runtime borrows only arrays of numpy's own numbers."""
        return not self._is_in_memory or self.graph.value(name).dtype.kind in "biuf"

    def run_node(self, index: int, given: list[Any], **numbers: float) -> list[Any]:
        """One node, unoptimised. Weights are inputs here, so like nodes share a session."""
        node = _copied(self.graph.nodes[index], numbers)
        names = self.graph.needs[index]
        if not subgraphs(node):  # whose bodies know values by name
            names = _rename_by_position(node, names)
        types = [_declared(name, value) for name, value in zip(names, given)]
        key = tuple(proto.SerializeToString() for proto in (node, *types))
        if key not in self._nodes:
            self._nodes[key] = self._alone(node, types)
        try:
            return _run(self._nodes[key], dict(zip(names, given)))
        except RuntimeError as error:
            raise RuntimeError(f"at node {self.graph.nodes[index].name!r}: {error}") from None

    def _alone(self, node: Any, inputs: list[Any]) -> Any:
        import onnx
        import onnxruntime

        whole = self.graph.proto
        outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        model = onnx.helper.make_model(
            onnx.helper.make_graph([node], "node", inputs, outputs),
            ir_version=whole.ir_version,
            opset_imports=whole.opset_import,
            functions=whole.functions,
        )
        options = self._options()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        # There may be hundreds of these, so none keeps threads or memory of its own.
        options.intra_op_num_threads = 1
        options.enable_cpu_mem_arena = False
        return self._session(model.SerializeToString(), options)


def _copied(node: Any, numbers: dict[str, float]) -> Any:
    """Without what only labels it, and with other numbers for some of its attributes."""
    import onnx

    copy = onnx.NodeProto()
    copy.CopyFrom(node)
    for label in ("name", "doc_string", "metadata_props"):
        copy.ClearField(label)
    for attribute in copy.attribute:
        if attribute.name in numbers:
            field = "f" if attribute.type == attribute.FLOAT else "i"
            setattr(attribute, field, numbers[attribute.name])
    return copy


def _rename_by_position(node: Any, inputs: Any) -> list[str]:
    """Gives the new names of `inputs`. An empty name is an optional value that is left out."""
    renamed = {name: f"in{position}" for position, name in enumerate(inputs)}
    node.input[:] = [renamed.get(name, "") for name in node.input]
    node.output[:] = [f"out{position}" if name else "" for position, name in enumerate(node.output)]
    return list(renamed.values())


def _identities(arrays: dict[str, Any]) -> dict[str, int]:
    return {name: id(array) for name, array in arrays.items()}


def _run(session: Any, feeds: dict[str, Any]) -> list[Any]:
    try:
        return list(session.run(None, feeds))
    except Exception as error:
        raise RuntimeError(f"onnxruntime failed: {gist(error)}") from None


def _declared(name: str, value: Any) -> Any:
    from onnx import helper

    if isinstance(value, list):
        dtype = value[0].dtype if value else np.dtype("float32")
        code = helper.np_dtype_to_tensor_dtype(dtype)
        return helper.make_tensor_sequence_value_info(name, code, None)
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), None)
