"""An ONNX file's nodes, and the values that it stores."""

from __future__ import annotations

import heapq
import math
import os
from collections import defaultdict
from pathlib import Path
from typing import Any, Iterable, Iterator, NamedTuple

from ...core.tensors import Array
from ...errors import UsageError
from ...formats.checkpoint import reading
from ...formats.limits import checked_shape, element_budget
from ...formats.onnx_data import byte_position, data_file


class OnnxGraph:
    """External data stays on disk until it is asked for. Writes never reach the file."""

    def __init__(self, path: str, proto: Any = None) -> None:
        """A `proto` is a part of the file at `path`, such as one branch."""
        import onnx

        self.path = path
        self.proto = _parse(path) if proto is None else proto
        graph = self.proto.graph
        with reading(Path(path)):
            _hoist_constants(self.proto)
            inner = list(_tensors_beside_initializers(self.proto))
            for tensor in [*graph.initializer, *inner]:
                checked_shape(tensor.name, list(tensor.dims), itemsize=1)
        self._data_files = files(path, [*graph.initializer, *inner])
        for tensor in inner:  # a node that runs by itself has no folder to look in
            inline(path, tensor)
        self.stored = {tensor.name: tensor for tensor in graph.initializer}
        self.altered: dict[str, Array] = {}
        self._decoded: dict[str, Array] = {}
        self.nodes = _in_running_order(list(graph.node))
        self.needs = [list(dict.fromkeys(_needs(node))) for node in self.nodes]
        self.inputs = {value.name: value.type for value in graph.input}
        self.outputs = [value.name for value in graph.output]
        # By a value's name: the index of the node that makes it, and of those that need it.
        self.makers: dict[str, int] = {}
        self.users: dict[str, list[int]] = defaultdict(list)
        for index, node in enumerate(self.nodes):
            for name in filter(None, node.output):
                self.makers[name] = index
            for name in self.needs[index]:
                self.users[name].append(index)
        self.numpy_type = onnx.helper.tensor_dtype_to_np_dtype

    def has_linked_data(self) -> bool:
        return any(is_linked(self.path, file) for file in self._data_files)

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self.stored[name].dims)

    def size(self, name: str) -> int:
        return math.prod(self.shape(name))

    def dtype(self, name: str) -> str:
        return str(self.numpy_type(self.stored[name].data_type).name)

    def original(self, name: str) -> Array:
        import onnx

        if name not in self._decoded:
            tensor = onnx.TensorProto()
            tensor.CopyFrom(self.stored[name])
            inline(self.path, tensor)
            self._decoded[name] = onnx.numpy_helper.to_array(tensor)
        return self._decoded[name]

    def value(self, name: str) -> Array:
        return self.altered[name] if name in self.altered else self.original(name)

    def operator(self, index: int) -> str:
        return str(self.nodes[index].op_type)

    def functions_of(self, node: Any) -> list[Any]:
        """The functions of the file's own that a node calls. For a stock operator, none."""
        called = node.domain, node.op_type
        return [f for f in self.proto.functions if (f.domain, f.name) == called]

    def sole_user(self, index: int) -> int | None:
        """The one node that takes this node's result, if nothing else does."""
        name = self.nodes[index].output[0]
        users = self.users[name]
        return users[0] if len(users) == 1 and name not in self.outputs else None


def subgraphs(node: Any) -> list[Any]:
    return [body for attribute in node.attribute for body in bodies_of(attribute)]


def bodies_of(attribute: Any) -> list[Any]:
    return [attribute.g] if attribute.HasField("g") else list(attribute.graphs)


def _tensors_beside_initializers(model: Any) -> Iterator[Any]:
    """With the main graph's initializers, these are all that can name a data file."""
    yield from _sparse_parts(model.graph.sparse_initializer)
    yield from _inner_tensors(model.graph)
    for function in model.functions:
        yield from _inner_tensors(function)
        for default in function.attribute_proto:
            yield from _attribute_tensors(default)


def _inner_tensors(graph: Any) -> Iterator[Any]:
    """The tensors in its nodes' attributes, and in the bodies of an If or a Loop."""
    for node in graph.node:
        for attribute in node.attribute:
            yield from _attribute_tensors(attribute)


def _attribute_tensors(attribute: Any) -> Iterator[Any]:
    def held(singular: str, plural: str) -> list[Any]:
        single = [getattr(attribute, singular)] if attribute.HasField(singular) else []
        return [*single, *getattr(attribute, plural)]

    yield from held("t", "tensors")
    yield from _sparse_parts(held("sparse_tensor", "sparse_tensors"))
    for body in held("g", "graphs"):
        yield from body.initializer
        yield from _sparse_parts(body.sparse_initializer)
        yield from _inner_tensors(body)


def _sparse_parts(sparse_tensors: Iterable[Any]) -> Iterator[Any]:
    for sparse in sparse_tensors:
        # The runtime makes it dense as it loads the graph.
        shape = checked_shape(sparse.values.name, list(sparse.dims), itemsize=1)
        element_budget(sparse.ByteSize()).spend(math.prod(shape))
        yield sparse.values
        yield sparse.indices


def _in_running_order(nodes: list[Any]) -> list[Any]:
    """As in the file where that is possible. The float16 converter appends its casts at the end."""
    makers = {name: index for index, node in enumerate(nodes) for name in node.output}
    waits_for = [{makers[name] for name in _needs(node) if name in makers} for node in nodes]
    followers: list[list[int]] = [[] for _ in nodes]
    for index, earlier in enumerate(waits_for):
        for maker in earlier:
            followers[maker].append(index)
    ready = [index for index, earlier in enumerate(waits_for) if not earlier]
    order = []
    while ready:
        index = heapq.heappop(ready)
        order.append(nodes[index])
        for follower in followers[index]:
            waits_for[follower].remove(index)
            if not waits_for[follower]:
                heapq.heappush(ready, follower)
    has_a_cycle = len(order) < len(nodes)  # which the runtime will refuse in its own words
    return nodes if has_a_cycle else order


def _needs(node: Any) -> Iterator[str]:
    """A node's inputs, and what the bodies of an If or a Loop take from around them."""
    yield from filter(None, node.input)
    for body in subgraphs(node):
        yield from _taken_from_outside(body)


def _taken_from_outside(body: Any) -> list[str]:
    defined = {value.name for value in [*body.input, *body.initializer]}
    used: list[str] = []
    for node in body.node:
        defined.update(node.output)
        used += _needs(node)
    used += [value.name for value in body.output]
    return [name for name in used if name not in defined]


def _parse(path: str) -> Any:
    import onnx

    proto = onnx.ModelProto()
    if os.path.isdir(path):
        raise UsageError(f"onnx:{path} is a folder; name the .onnx file in it")
    if os.path.exists(path) and not os.path.isfile(path):  # a pipe or a device has no end
        raise UsageError(f"onnx:{path} is not a regular file; name the .onnx file itself")
    with open(path, "rb") as file:
        content = file.read()
    if content.startswith(b"version https://git-lfs"):
        raise UsageError(f"onnx:{path} is a git-lfs pointer, not the model; run `git lfs pull`")
    try:
        proto.ParseFromString(content)
    except Exception:  # protobuf's DecodeError
        proto.Clear()
    if not proto.graph.output:
        raise UsageError(f"onnx:{path} is not an ONNX model, or is cut short; export it again")
    return proto


def _hoist_constants(proto: Any) -> None:
    """Exporters differ on whether a value is a Constant node or an initializer."""
    nodes = proto.graph.node
    for index in reversed(range(len(nodes))):
        node = nodes[index]
        if node.op_type == "Constant" and node.attribute and node.attribute[0].name == "value":
            tensor = proto.graph.initializer.add()
            tensor.CopyFrom(node.attribute[0].t)
            tensor.name = node.output[0]
            del nodes[index]
    proto.ir_version = max(proto.ir_version, 4)  # before it, every initializer was an input too


class _FileSpan(NamedTuple):
    file: str
    offset: int
    length: int | None  # or else to the end of the file


def _span(path: str, tensor: Any) -> _FileSpan:
    where = {entry.key: entry.value for entry in tensor.external_data}
    with reading(Path(path)):
        offset = byte_position(tensor.name, where.get("offset", "0"))
        length = byte_position(tensor.name, where.get("length", "0"))
        file = data_file(Path(path), where.get("location", ""), offset + length)
    return _FileSpan(str(file), offset, length or None)


def files(path: str, tensors: Iterable[Any]) -> set[str]:
    """The files that hold these tensors, each of which must be the graph's own, and whole."""
    external = (tensor for tensor in tensors if tensor.data_location == tensor.EXTERNAL)
    return {_span(path, tensor).file for tensor in external}


def is_linked(path: str, file: str) -> bool:
    """By a hard link, or by a symbolic one to it or to a folder on the way from the model's."""
    folder = os.path.dirname(path)
    direct = os.path.join(os.path.realpath(folder), os.path.relpath(file, folder or "."))
    return os.path.realpath(file) != direct or os.stat(file).st_nlink > 1


def inline(path: str, tensor: Any) -> None:
    """Move a tensor's values into the message."""
    if tensor.data_location != tensor.EXTERNAL:
        return
    span = _span(path, tensor)
    with open(span.file, "rb") as file:
        file.seek(span.offset)
        tensor.raw_data = file.read(span.length)
    tensor.data_location = tensor.DEFAULT
    del tensor.external_data[:]
