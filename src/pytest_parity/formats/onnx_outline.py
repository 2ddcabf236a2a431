"""The operators of an ONNX file and their wiring, in its branches and functions too."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import BinaryIO

from .onnx_nodes import OnnxNode, attribute_name, subgraphs
from .outlines import GraphNode, StoredInput
from .protobuf import ByteSpan, Message, content, message, messages, numbers, spans_of, text, texts

# The numbers of the fields, from onnx.proto: of a model, graph, function and attribute.
_GRAPH, _OPSET, _FUNCTION = 7, 8, 25
_NODE, _GRAPH_INPUT, _GRAPH_OUTPUT = 1, 11, 12
_FUNCTION_INPUT, _FUNCTION_OUTPUT, _FUNCTION_NODE = 4, 5, 7
_NAME, _INTEGERS, _TEXTS = 1, (3, 8), (4, 9, 21)
# And those that lead from a declared value to its dtype and its sizes.
_TYPE, _TENSOR_TYPE, _DTYPE, _SHAPE, _AXIS, _FIXED_SIZE = 2, 1, 1, 2, 1, 1

# What each name in a graph stands for: the index of a node, or a stored value.
Wires = ChainMap[str, int | StoredInput]


def outline_of(file: BinaryIO, model: Message) -> list[GraphNode]:
    """Of a file whose values have been walked, which has held it to the limits."""
    outline = _Outline(file)
    for opset in messages(file, model[_OPSET]):
        domain = text(file, opset[1]) or "ai.onnx"
        version = next(numbers(file, opset[2]), 0)
        outline.add(f"version {version} of {domain}", (domain, version))
    outline.graph(message(file, *model[_GRAPH]), ChainMap(), depth=0)
    for function in messages(file, model[_FUNCTION]):
        outline.function(function)
    return outline.nodes


@dataclass
class _Outline:
    file: BinaryIO
    nodes: list[GraphNode] = field(default_factory=list)

    def add(self, label: str, operation: Hashable, *inputs: int | StoredInput) -> int:
        self.nodes.append(GraphNode(label, operation, inputs))
        return len(self.nodes) - 1

    def graph(self, graph: Message, outer: Wires, depth: int) -> list[int]:
        """The nodes that stand for its outputs. Only the outermost graph's names matter."""
        known = outer.new_child()
        for place, span in enumerate(graph[_GRAPH_INPUT]):
            name, declared = self._declared(span)
            which = (depth, place) if depth else (name, declared)
            known[name] = self.add(f"the input {name}", ("input", which))
        self._nodes(graph[_NODE], known, depth)
        names = [self._declared(span)[0] for span in graph[_GRAPH_OUTPUT]]
        outputs = []
        for place, name in enumerate(names):
            operation = "output", place, "" if depth else name
            outputs.append(self.add(f"the output {name}", operation, _of(name, known)))
        return outputs

    def function(self, function: Message) -> None:
        function_name = text(self.file, function[_NAME])
        label = f"the function {function_name}"
        known = Wires()
        for place, name in enumerate(texts(self.file, function[_FUNCTION_INPUT])):
            known[name] = self.add(label, (function_name, place))
        self._nodes(function[_FUNCTION_NODE], known, depth=1)
        results = [_of(name, known) for name in texts(self.file, function[_FUNCTION_OUTPUT])]
        self.add(label, (function_name, "results"), *results)

    def _nodes(self, spans: list[ByteSpan], known: Wires, depth: int) -> None:
        for span in spans:
            node = OnnxNode.at(self.file, span)
            if node.operator == "Constant":  # which is a stored value, as an initializer is
                continue
            inputs = [_of(name, known) for name in node.inputs()]
            outputs = node.outputs()
            if node.operator == "Identity" and inputs and outputs:
                known[outputs[0]] = _renamed(inputs[0], outputs[0])
                continue
            attributes = sorted(node.attributes(), key=partial(attribute_name, self.file))
            inputs += self._branches(attributes, known, depth + 1)
            operation = node.domain(), node.operator, *map(self._setting, attributes)
            for place, name in enumerate(outputs):
                known[name] = self.add(f"{node.operator} at {name}", (operation, place), *inputs)

    def _branches(self, attributes: list[Message], known: Wires, depth: int) -> list[int]:
        """The outputs of a node's subgraphs, which count among its inputs."""
        outputs = []
        for attribute in attributes:
            for graph in messages(self.file, subgraphs(attribute)):
                outputs += self.graph(graph, known, depth)
        return outputs

    def _setting(self, attribute: Message) -> Hashable:
        """Floats and tensors are left out, since they are compared as constants."""
        integers = list(numbers(self.file, spans_of(attribute, *_INTEGERS)))
        strings = [content(self.file, [span]) for span in spans_of(attribute, *_TEXTS)]
        return attribute_name(self.file, attribute), *integers, *strings

    def _declared(self, span: ByteSpan) -> tuple[str, Hashable]:
        """A value's name, with its dtype and the sizes that it fixes."""
        value = message(self.file, span)
        value_type = message(self.file, *value[_TYPE])
        tensor = message(self.file, *value_type[_TENSOR_TYPE])
        shape = message(self.file, *tensor[_SHAPE])
        axes = messages(self.file, shape[_AXIS])
        sizes = tuple(next(numbers(self.file, axis[_FIXED_SIZE]), None) for axis in axes)
        return text(self.file, value[_NAME]), (*numbers(self.file, tensor[_DTYPE]), sizes)


def _of(name: str, known: Wires) -> int | StoredInput:
    return known.get(name, StoredInput(name))


def _renamed(source: int | StoredInput, name: str) -> int | StoredInput:
    """torch stores equal weights once, and gives the others their names by an Identity."""
    return StoredInput(name) if isinstance(source, StoredInput) else source
