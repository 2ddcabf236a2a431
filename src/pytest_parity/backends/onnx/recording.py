"""Records the nodes of a graph as they run. A node stands in the place of a line."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Any, Iterator

import numpy as np

from ...core.tensors import Array
from ...formats.onnx_names import origin_of
from .. import recording
from ..programs import Frame
from .runtime import Runtime

_SYNONYMS = {"Concat": "cat", "Cast": "to", "ReduceMean": "mean", "ReduceSum": "sum"}


class Recording(recording.Recording):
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

    def ran(self, index: int, runtime: Runtime, given: list[Any], results: list[Any]) -> None:
        def again(*values: Any, **numbers: float) -> Any:
            made = runtime.run_node(index, list(values), **numbers)
            return made[0] if len(made) == 1 else made

        graph = runtime.graph
        node = graph.nodes[index]
        numbers = {
            a.name: a.f if a.type == a.FLOAT else a.i
            for a in node.attribute
            if a.type in (a.FLOAT, a.INT)
        }
        arguments = self.arguments(given, numbers)
        for name, op in zip(graph.needs[index], arguments.values()):
            if name in graph.stored and getattr(op, "shape", None) not in (None, (), (1,)):
                op.weight = name
        origin = f"  # from {origin_of(node)}" if origin_of(node) else ""
        text = f"{', '.join(node.output)} = {node.op_type}({', '.join(node.input)}){origin}"
        name = _SYNONYMS.get(node.op_type, node.op_type.lower())
        result = results[0] if len(results) == 1 else results
        self.note(name, again, arguments, result, stack=(Frame(graph.path, index + 1, 0, text),))
