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
from .onnx_outline import outline_of
from .onnx_tensors import Tensors
from .protobuf import Message, Span, content, message, numbers, text

GRAPH = "graph"
"""The kind of program that an ONNX file is."""

# The numbers of the fields, from onnx.proto: of a model, graph, function, node and attribute.
_GRAPH, _TRAINING, _FUNCTION = 7, 20, 25
_NODE, _INITIALIZER, _SPARSE_INITIALIZER = 1, 5, 15
_FUNCTION_NAME, _FUNCTION_NODE, _DEFAULT = (10, 1, 13), 7, 11
_INPUT, _OUTPUT, _OPERATOR, _ATTRIBUTE, _DOMAIN = 1, 2, 4, 5, 7
_NAME, _FLOAT, _INT, _STRING, _FLOATS, _INTS, _STRINGS = 1, 2, 3, 4, 7, 8, 9
_TENSORS, _SUBGRAPHS, _SPARSE_TENSORS = (5, 10), (6, 11), (22, 23)
# These keep a whole model, such as a forest, in lists of integers and strings.
_CLASSICAL = "ai.onnx.ml"
# After their first input, these take sizes and factors, which may be several floats.
_RESIZING = ("Resize", "Upsample")
# The most integers that a shape or a padding has. More of them are a table.
_SHAPE_LIKE = 16


def is_onnx(head: bytes) -> bool:
    """It has no magic number, but starts with its small IR version and then another field."""
    return len(head) > 2 and head[0] == 8 and 0 < head[1] < 64 and 2 <= head[2] >> 3 <= _GRAPH


def read_onnx(path: Path) -> Checkpoint:
    with path.open("rb") as file:
        walk = _Walk(file, Tensors(file, path))
        model = walk.model()
        outline = outline_of(file, model)
    skipped = ("training_info",) * bool(model[_TRAINING])
    checkpoint = Checkpoint(str(path), "onnx", {}, skipped=skipped, programs={GRAPH})
    checkpoint.outlines[""] = outline
    checkpoint.data_files = walk.tensors.data_files
    for value in walk.values:
        checkpoint.add(value.classified())
    return checkpoint


def external_data(path: Path) -> set[str]:
    """The files that a graph names for its weights, whether or not they are there."""
    with path.open("rb") as file, suppress(UsageError):  # of a damaged one, those that it gets to
        tensors = Tensors(file, path, checked=False)
        with reading(path):
            _Walk(file, tensors).model()
    return tensors.locations


class _Use(NamedTuple):
    operator: str
    slot: int | str
    """The index of the input, or the name of the attribute."""
    by_output: Hashable
    by_position: Hashable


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
                continue
            # Exporters differ in the axes and shapes that they write, but not in an epsilon.
            needed = "float" in scoped.dtype or scoped.size > _SHAPE_LIKE
            places = [(use.by_output, use.by_position) for use in self.uses]
            yield from (Constant(scoped, each, GRAPH * needed) for each in places)
            if not places:
                yield by_name(scoped, GRAPH * needed)

    def _weighs(self, name: str, entry: Entry) -> bool:
        if self.is_weight is not None:
            return self.is_weight
        if self.uses and all(use.operator in _RESIZING and use.slot != 0 for use in self.uses):
            return False
        narrow = entry.dtype in CODED or entry.dtype.startswith("complex")
        return (narrow and entry.size > 1) or is_data(name, entry.dtype, entry.size)


@dataclass
class _Walk:
    file: BinaryIO
    tensors: Tensors
    values: list[_Value] = field(default_factory=list)
    visited: int = 0

    def model(self) -> Message:
        model = message(self.file, Span(0, self.tensors.path.stat().st_size))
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
        for attribute in (message(self.file, span) for span in function[_DEFAULT]):
            self._attribute(attribute, text(self.file, attribute[_NAME]), scope, ChainMap())
        self._nodes(function[_FUNCTION_NODE], scope, ChainMap())

    def _nodes(self, spans: list[Span], scope: str, known: ChainMap[str, _Value]) -> None:
        file = self.file
        self._count(spans)
        nodes = [message(file, span) for span in spans]
        operators = [text(file, node[_OPERATOR]) for node in nodes]
        # Two graphs with the same operators in order have their constants in the same places.
        outline, position = hash(tuple(op for op in operators if op != "Constant")), 0
        for node, operator in zip(nodes, operators):
            inputs = [text(file, [span]) for span in node[_INPUT]]
            outputs = (text(file, [span]) for span in node[_OUTPUT])
            output = next(filter(None, outputs), f"{operator}_{position}")
            attributes = [message(file, span) for span in node[_ATTRIBUTE]]
            if operator == "Constant":
                for parts in filter(None, (self._held(each, output) for each in attributes)):
                    known[output] = self._keep(_Value(scope, parts))
                continue
            position += 1
            used: dict[int | str, _Value | None] = {n: known.get(i) for n, i in enumerate(inputs)}
            if operator == "Identity" and (source := used.get(0)) and is_path(output):
                # This is how torch stores equal weights once.
                (first, *others) = source.parts
                if not others:
                    self._keep(_Value(scope, [replace(first, name=output)]))
            classical = text(file, node[_DOMAIN]) == _CLASSICAL
            for attribute in attributes:
                key = text(file, attribute[_NAME])
                name = f"{output}/{key}"
                used[key] = self._attribute(attribute, name, scope, known, classical=classical)
            for slot, value in used.items():
                if value:
                    places = (scope, output, operator, slot), (scope, outline, position, slot)
                    value.uses.append(_Use(operator, slot, *places))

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
        graphs = [span for number in _SUBGRAPHS for span in attribute[number]]
        for span, inner in zip(graphs, _numbered(name, len(graphs))):
            self.graph(message(self.file, span), f"{scope}{inner}/", known)
        setting = any(attribute[number] for number in (_INT, _INTS, _STRING, _STRINGS))
        if (setting and not classical) or not (parts := self._held(attribute, name)):
            return None
        first = parts[0]
        return self._keep(_Value(scope, parts, isinstance(first, Entry) and first.size > 1))

    def _held(self, attribute: Message, name: str) -> list[Entry | Unread]:
        if spans := attribute[_FLOAT] + attribute[_FLOATS]:
            floats = np.frombuffer(content(self.file, spans), "<f4")
            return [held(name, floats.reshape(-1 if attribute[_FLOATS] else ()), "float32")]
        if spans := attribute[_INT] + attribute[_INTS]:
            ints = np.fromiter(numbers(self.file, spans), np.uint64).view(np.int64)
            return [held(name, ints.reshape(-1 if attribute[_INTS] else ()), "int64")]
        if spans := attribute[_STRING] + attribute[_STRINGS]:
            return [self.tensors.strings(spans, name)]
        if spans := [span for number in _TENSORS for span in attribute[number]]:
            return list(map(self.tensors.dense, spans, _numbered(name, len(spans))))
        spans = [span for number in _SPARSE_TENSORS for span in attribute[number]]
        sparse = map(self.tensors.sparse, spans, _numbered(name, len(spans)))
        return [part for parts in sparse for part in parts]

    def _keep(self, value: _Value) -> _Value:
        self.values.append(value)
        return value

    def _count(self, spans: list[Span]) -> None:
        self.visited += len(spans)
        if self.visited > GRAPH_NODES:
            raise Damaged(f"it holds more than {GRAPH_NODES:,} objects")


def _numbered(name: str, count: int) -> list[str]:
    return [name] if count == 1 else [f"{name}.{index}" for index in range(count)]
