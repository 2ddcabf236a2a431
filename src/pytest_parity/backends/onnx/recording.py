"""Records the nodes of a graph as they run. A node stands in the place of a line."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Any, Iterator

import numpy as np

from ...core.tensors import Array
from ...formats.onnx_names import origin_of
from ..programs import SourceLine
from ..recording import BaseOpRecorder
from .runtime import Runtime

_SYNONYMS = {"Concat": "cat", "Cast": "to", "ReduceMean": "mean", "ReduceSum": "sum"}


class OnnxOpRecorder(BaseOpRecorder):
    model: Any

    @contextmanager
    def recording(self) -> Iterator[None]:
        self.model.recording = self
        try:
            yield
        finally:
            self.model.recording = None

    def describe(self, value: Any) -> tuple[tuple[int, ...], str] | None:
        is_tensor = isinstance(value, np.ndarray) and value.dtype.kind in "biufc"
        return (value.shape, value.dtype.name) if is_tensor else None

    def like(self, values: Array, native: Any) -> Any:
        return values.astype(getattr(native, "dtype", values.dtype), order="C")

    def ran(
        self, index: int, runtime: Runtime, given: list[Any], results: list[Any], prefix: str
    ) -> None:
        """`prefix` comes before the names of this graph's weights."""

        def again(*values: Any, **numbers: float) -> Any:
            return _unwrapped(runtime.run_node(index, list(values), **numbers))

        graph = runtime.graph
        node = graph.nodes[index]
        arguments = self.arguments(given, _numbers_of(node))
        for input_name, argument in zip(graph.needs[index], arguments.values()):
            if input_name in graph.stored and _may_be_a_weight(argument):
                argument.weight = prefix + input_name
        op_name = _SYNONYMS.get(node.op_type, node.op_type.lower())
        line = SourceLine(graph.path, index + 1, 0, _as_a_line(node))
        self.note(op_name, again, arguments, _unwrapped(results), stack=(line,))


def _may_be_a_weight(argument: Any) -> bool:
    """A single stored number, such as an epsilon, is part of the code and no weight."""
    shape = getattr(argument, "shape", None)
    is_one_number = shape in ((), (1,))
    return shape is not None and not is_one_number


def _unwrapped(results: list[Any]) -> Any:
    return results[0] if len(results) == 1 else results


def _numbers_of(node: Any) -> dict[str, float]:
    """The attributes that a trial may change."""
    numbers = {}
    for attribute in node.attribute:
        if attribute.type == attribute.FLOAT:
            numbers[attribute.name] = attribute.f
        elif attribute.type == attribute.INT:
            numbers[attribute.name] = attribute.i
    return numbers


def _as_a_line(node: Any) -> str:
    text = f"{', '.join(node.output)} = {node.op_type}({', '.join(node.input)})"
    origin = origin_of(node)
    return f"{text}  # from {origin}" if origin else text
