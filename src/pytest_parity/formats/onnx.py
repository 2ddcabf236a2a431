"""Every value in an ONNX file: initializers, constants and attributes, in subgraphs too."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from ..errors import UsageError
from .checkpoint import Checkpoint, Constant, Entry, Unread, by_name, held, reading
from .dtypes import CODED
from .limits import GRAPH_NODES, NESTING, Damaged
from .onnx_names import is_data, is_path
from .onnx_nodes import OnnxNode, attribute_name, subgraphs
from .onnx_outline import outline_of
from .onnx_tensors import OnnxTensors
from .protobuf import ByteSpan, Message, content, message, messages, numbers, spans_of, text

GRAPH = "graph"
"""The kind of program that an ONNX file is."""

# The numbers of the fields, from onnx.proto: of a model, graph, function and attribute.
_GRAPH, _TRAINING, _FUNCTION = 7, 20, 25
_NODE, _INITIALIZER, _SPARSE_INITIALIZER = 1, 5, 15
_FUNCTION_NAME, _FUNCTION_NODE, _DEFAULT = (10, 1, 13), 7, 11
_FLOAT, _INT, _STRING, _FLOATS, _INTS, _STRINGS = 2, 3, 4, 7, 8, 9
_TENSORS, _SPARSE_TENSORS = (5, 10), (22, 23)
# These keep a whole model, such as a forest, in lists of integers and strings.
_CLASSICAL = "ai.onnx.ml"
# After their first input, these take sizes and factors, which may be several floats.
_RESIZING = ("Resize", "Upsample")
# The most integers that a shape or a padding has. More of them are a table.
_SHAPE_LIKE = 16


def is_onnx(head: bytes) -> bool:
    """It has no magic number, but starts with its small IR version and then another field."""
    if len(head) < 3:
        return False
    first_tag, version, second_tag = head[:3]
    return first_tag == 8 and 0 < version < 64 and 2 <= second_tag >> 3 <= _GRAPH


def read_onnx(path: Path) -> Checkpoint:
    with path.open("rb") as file:
        finder = _ValueFinder(file, OnnxTensors(file, path))
        model = finder.model()
        outline = outline_of(file, model)
    skipped = ("training_info",) if model[_TRAINING] else ()
    checkpoint = Checkpoint(str(path), "onnx", {}, skipped=skipped, programs={GRAPH})
    checkpoint.outlines[""] = outline
    checkpoint.data_files = finder.tensors.data_files
    for value in finder.values:
        checkpoint.add(value.classified())
    return checkpoint


def external_data(path: Path) -> set[str]:
    """The files that a graph names for its weights, whether or not they are there."""
    with path.open("rb") as file, suppress(UsageError):  # of a damaged one, those that it gets to
        tensors = OnnxTensors(file, path, checked=False)
        with reading(path):
            _ValueFinder(file, tensors).model()
    return tensors.locations


class _NodePlace(NamedTuple):
    """Where a node is, in the two ways by which another graph may have it too."""

    by_output: Hashable
    by_position: Hashable


class _Use(NamedTuple):
    operator: str
    slot: int | str
    """The index of the input, or the name of the attribute."""
    node: _NodePlace

    @property
    def places(self) -> tuple[Hashable, Hashable]:
        return (self.node.by_output, self.slot), (self.node.by_position, self.slot)


@dataclass
class _Value:
    scope: str
    parts: Sequence[Entry | Unread]
    is_weight: bool | None = None
    """None where its name and size are to tell."""
    uses: list[_Use] = field(default_factory=list)

    def classified(self) -> Iterator[Entry | Constant | Unread]:
        for part in self.parts:
            scoped = replace(part, name=self.scope + part.name)
            if isinstance(scoped, Unread) or len(self.parts) > 1 or self._weighs(part.name, scoped):
                yield scoped
            else:
                yield from self._constants(scoped)

    def _constants(self, entry: Entry) -> list[Constant]:
        """One for each use."""
        # Exporters differ in the axes and shapes that they write, but not in an epsilon.
        is_needed = "float" in entry.dtype or entry.size > _SHAPE_LIKE
        program = GRAPH if is_needed else ""
        if not self.uses:
            return [by_name(entry, program)]
        return [Constant(entry, use.places, program) for use in self.uses]

    def _weighs(self, name: str, entry: Entry) -> bool:
        if self.is_weight is not None:
            return self.is_weight
        if self.uses and all(use.operator in _RESIZING and use.slot != 0 for use in self.uses):
            return False
        narrow = entry.dtype in CODED or entry.dtype.startswith("complex")
        return (narrow and entry.size > 1) or is_data(name, entry.dtype, entry.size)


@dataclass
class _ValueFinder:
    file: BinaryIO
    tensors: OnnxTensors
    values: list[_Value] = field(default_factory=list)
    visited: int = 0

    def model(self) -> Message:
        model = message(self.file, ByteSpan(0, self.tensors.path.stat().st_size))
        if not model[_GRAPH]:
            raise Damaged("it starts like an ONNX file, but holds no graph")
        self.graph(message(self.file, *model[_GRAPH]), "", ChainMap())
        for span in model[_FUNCTION]:
            self.function(message(self.file, span))
        return model

    def graph(self, graph: Message, scope: str, outer: ChainMap[str, _Value]) -> None:
        if len(outer.maps) > NESTING:
            raise Damaged(f"it is nested more than {NESTING} levels deep")
        self._count(graph[_INITIALIZER] + graph[_SPARSE_INITIALIZER])
        known = outer.new_child()
        stored = [[self.tensors.dense(span)] for span in graph[_INITIALIZER]]
        for parts in (*stored, *map(self.tensors.sparse, graph[_SPARSE_INITIALIZER])):
            known[parts[0].name] = self._keep(_Value(scope, parts))
        self._nodes(graph[_NODE], scope, known)

    def function(self, function: Message) -> None:
        names = (text(self.file, function[number]) for number in _FUNCTION_NAME)
        scope = ".".join(filter(None, names)) + "/"
        for attribute in messages(self.file, function[_DEFAULT]):
            self._attribute(attribute, attribute_name(self.file, attribute), scope, ChainMap())
        self._nodes(function[_FUNCTION_NODE], scope, ChainMap())

    def _nodes(self, spans: list[ByteSpan], scope: str, known: ChainMap[str, _Value]) -> None:
        self._count(spans)
        nodes = [OnnxNode.at(self.file, span) for span in spans]
        # Two graphs with the same operators in order have their constants in the same places.
        outline = hash(tuple(node.operator for node in nodes if node.operator != "Constant"))
        position = 0
        for node in nodes:
            output = next(filter(None, node.outputs()), f"{node.operator}_{position}")
            if node.operator == "Constant":
                self._constant(node, output, scope, known)
                continue
            position += 1
            place = _NodePlace((scope, output, node.operator), (scope, outline, position))
            for slot, value in self._operands(node, output, scope, known).items():
                value.uses.append(_Use(node.operator, slot, place))

    def _constant(
        self, node: OnnxNode, output: str, scope: str, known: ChainMap[str, _Value]
    ) -> None:
        for attribute in node.attributes():
            if parts := self._held(attribute, output):
                known[output] = self._keep(_Value(scope, parts))

    def _operands(
        self, node: OnnxNode, output: str, scope: str, known: ChainMap[str, _Value]
    ) -> dict[int | str, _Value]:
        """The values that a node uses, by the index of the input or the name of the attribute."""
        operands: dict[int | str, _Value] = {}
        for index, name in enumerate(node.inputs()):
            if name in known:
                operands[index] = known[name]
        if node.operator == "Identity" and 0 in operands and is_path(output):
            self._keep_alias(operands[0], output, scope)
        classical = node.domain() == _CLASSICAL
        for attribute in node.attributes():
            key = attribute_name(self.file, attribute)
            value = self._attribute(attribute, f"{output}/{key}", scope, known, classical=classical)
            if value:
                operands[key] = value
        return operands

    def _keep_alias(self, source: _Value, name: str, scope: str) -> None:
        """torch stores equal weights once, and gives the others their names by an Identity."""
        if len(source.parts) == 1:
            self._keep(_Value(scope, [replace(source.parts[0], name=name)]))

    def _attribute(
        self,
        attribute: Message,
        name: str,
        scope: str,
        known: ChainMap[str, _Value],
        *,
        classical: bool = False,
    ) -> _Value | None:
        """Its value, unless that only sets up its operator, as an axis or a mode does."""
        graphs = subgraphs(attribute)
        for span, inner in zip(graphs, _numbered(name, len(graphs))):
            self.graph(message(self.file, span), f"{scope}{inner}/", known)
        if spans_of(attribute, _INT, _INTS, _STRING, _STRINGS) and not classical:
            return None
        parts = self._held(attribute, name)
        if not parts:
            return None
        is_weight = isinstance(parts[0], Entry) and parts[0].size > 1
        return self._keep(_Value(scope, parts, is_weight))

    def _held(self, attribute: Message, name: str) -> list[Entry | Unread]:
        if spans := spans_of(attribute, _FLOAT, _FLOATS):
            floats = np.frombuffer(content(self.file, spans), "<f4")
            return [held(name, floats.reshape(-1 if attribute[_FLOATS] else ()), "float32")]
        if spans := spans_of(attribute, _INT, _INTS):
            ints = np.fromiter(numbers(self.file, spans), np.uint64).view(np.int64)
            return [held(name, ints.reshape(-1 if attribute[_INTS] else ()), "int64")]
        if spans := spans_of(attribute, _STRING, _STRINGS):
            return [self.tensors.strings(spans, name)]
        if spans := spans_of(attribute, *_TENSORS):
            return list(map(self.tensors.dense, spans, _numbered(name, len(spans))))
        spans = spans_of(attribute, *_SPARSE_TENSORS)
        sparse = map(self.tensors.sparse, spans, _numbered(name, len(spans)))
        return [part for parts in sparse for part in parts]

    def _keep(self, value: _Value) -> _Value:
        self.values.append(value)
        return value

    def _count(self, spans: list[ByteSpan]) -> None:
        self.visited += len(spans)
        if self.visited > GRAPH_NODES:
            raise Damaged(f"it holds more than {GRAPH_NODES:,} objects")


def _numbered(name: str, count: int) -> list[str]:
    return [name] if count == 1 else [f"{name}.{index}" for index in range(count)]
