"""The operators of an ONNX file and their wiring, in its branches and functions too."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import BinaryIO

from .outlines import Node, Stored
from .protobuf import Message, Span, content, message, numbers, text

# The numbers of the fields, from onnx.proto: of a model, graph, function, node and attribute.
_GRAPH, _OPSET, _FUNCTION = 7, 8, 25
_NODE, _GRAPH_INPUT, _GRAPH_OUTPUT = 1, 11, 12
_FUNCTION_INPUT, _FUNCTION_OUTPUT, _FUNCTION_NODE = 4, 5, 7
_INPUT, _OUTPUT, _OPERATOR, _ATTRIBUTE, _DOMAIN = 1, 2, 4, 5, 7
_NAME, _INTEGERS, _TEXTS, _SUBGRAPHS = 1, (3, 8), (4, 9, 21), (6, 11)

Known = ChainMap[str, int | Stored]


def outline_of(file: BinaryIO, model: Message) -> list[Node]:
    """Of a file whose values have been walked, which has held it to the limits."""
    outline = _Outline(file)
    for opset in (message(file, span) for span in model[_OPSET]):
        domain, version = text(file, opset[1]) or "ai.onnx", next(numbers(file, opset[2]), 0)
        outline.add(f"version {version} of {domain}", (domain, version))
    outline.graph(message(file, *model[_GRAPH]), ChainMap(), depth=0)
    for function in (message(file, span) for span in model[_FUNCTION]):
        outline.function(function)
    return outline.nodes


@dataclass
class _Outline:
    file: BinaryIO
    nodes: list[Node] = field(default_factory=list)

    def add(self, label: str, operation: Hashable, *inputs: int | Stored) -> int:
        self.nodes.append(Node(label, operation, inputs))
        return len(self.nodes) - 1

    def graph(self, graph: Message, outer: Known, depth: int) -> list[int]:
        """The nodes that stand for its outputs. Only the outermost graph's names matter."""
        known = outer.new_child()
        for place, span in enumerate(graph[_GRAPH_INPUT]):
            name, declared = self._declared(span)
            which = (depth, place) if depth else (name, declared)
            known[name] = self.add(f"the input {name}", ("input", which))
        self._nodes(graph[_NODE], known, depth)
        names = [self._declared(span)[0] for span in graph[_GRAPH_OUTPUT]]
        return [
            self.add(
                f"the output {name}", ("output", place, "" if depth else name), _of(name, known)
            )
            for place, name in enumerate(names)
        ]

    def function(self, function: Message) -> None:
        own, known = text(self.file, function[_NAME]), Known()
        for place, span in enumerate(function[_FUNCTION_INPUT]):
            known[text(self.file, [span])] = self.add(f"the function {own}", (own, place))
        self._nodes(function[_FUNCTION_NODE], known, depth=1)
        results = (_of(text(self.file, [span]), known) for span in function[_FUNCTION_OUTPUT])
        self.add(f"the function {own}", (own, "results"), *results)

    def _nodes(self, spans: list[Span], known: Known, depth: int) -> None:
        for node in (message(self.file, span) for span in spans):
            operator = text(self.file, node[_OPERATOR])
            inputs = [_of(text(self.file, [span]), known) for span in node[_INPUT]]
            outputs = [text(self.file, [span]) for span in node[_OUTPUT]]
            if operator == "Constant":  # which is a stored value, as an initializer is
                continue
            if operator == "Identity" and inputs and outputs:
                # torch stores equal weights once, and names the others so.
                known[outputs[0]] = (
                    Stored(outputs[0]) if isinstance(inputs[0], Stored) else inputs[0]
                )
                continue
            attributes = [message(self.file, span) for span in node[_ATTRIBUTE]]
            attributes.sort(key=lambda attribute: text(self.file, attribute[_NAME]))
            for attribute in attributes:
                for span in (span for number in _SUBGRAPHS for span in attribute[number]):
                    inputs += self.graph(message(self.file, span), known, depth + 1)
            operation = text(self.file, node[_DOMAIN]), operator, *map(self._setting, attributes)
            for place, name in enumerate(outputs):
                known[name] = self.add(f"{operator} at {name}", (operation, place), *inputs)

    def _setting(self, attribute: Message) -> Hashable:
        """Floats and tensors are left out, since they are compared as constants."""
        integers = [span for number in _INTEGERS for span in attribute[number]]
        texts = (content(self.file, [span]) for number in _TEXTS for span in attribute[number])
        return text(self.file, attribute[_NAME]), *numbers(self.file, integers), *texts

    def _declared(self, span: Span) -> tuple[str, Hashable]:
        """A value's name, with its dtype and the sizes that it fixes."""
        value = message(self.file, span)
        tensor = message(self.file, *message(self.file, *value[2])[1])
        axes = (message(self.file, axis) for axis in message(self.file, *tensor[2])[1])
        sizes = tuple(next(numbers(self.file, axis[1]), None) for axis in axes)
        return text(self.file, value[_NAME]), (*numbers(self.file, tensor[1]), sizes)


def _of(name: str, known: Known) -> int | Stored:
    return known.get(name, Stored(name))
