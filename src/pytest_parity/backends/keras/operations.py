"""Records TensorFlow's eager operations, through the callbacks that its own debugger uses."""

from __future__ import annotations

import importlib
import os
from contextlib import contextmanager
from functools import partial
from typing import Any, Iterator

from ...core.tensors import Array, Tensor
from ..recording import BaseOpRecorder
from .tensors import adopt, dtype_of, export, tensorflow

# In the words that the other frameworks share.
_SYNONYMS = {
    "AddV2": "add", "BiasAdd": "add", "RealDiv": "div", "Cast": "to", "ConcatV2": "cat",
    "SelectV2": "where", "BatchMatMulV2": "matmul", "Identity": "clone",
    "StopGradient": "detach", "ExpandDims": "unsqueeze", "StridedSlice": "getitem", "Pack": "stack",
}  # fmt: skip


def _private(name: str) -> Any:
    return importlib.import_module(f"tensorflow.python.{name}")


class TensorFlowOpRecorder(BaseOpRecorder):
    @contextmanager
    def recording(self) -> Iterator[None]:
        def noting(
            kind: Any, inputs: Any, attributes: Any, outputs: Any, *_: Any, **__: Any
        ) -> None:
            kind = os.fsdecode(kind)
            if kind == "ReadVariableOp":  # its result is the weight, and no step of a program
                self.op_of(outputs[0]).weight = self._handles.get(id(inputs[0]))
            elif outputs and tensorflow().executing_eagerly():
                arguments = self.arguments(inputs, _by_name(attributes))
                again = partial(_execute, kind, len(outputs))
                result = outputs[0] if len(outputs) == 1 else outputs
                self.note(_SYNONYMS.get(kind, kind.lower()), again, arguments, result)

        self._handles = {id(weight.handle): name for name, weight in self.weights.items()}
        callbacks = _private("framework.op_callbacks")
        callbacks.add_op_callback(noting)
        try:
            yield
        finally:
            callbacks.remove_op_callback(noting)

    def describe(self, value: Any) -> tuple[tuple[int, ...], str] | None:
        if type(value).__name__ != "EagerTensor" or not value.dtype.is_numpy_compatible:
            return None
        return tuple(value.shape), value.dtype.name

    def export(self, native: Any) -> Tensor:
        return export(native)

    def like(self, values: Array, native: Any) -> Any:
        dtype = dtype_of(native)
        is_alike = ("float" in dtype) == (values.dtype.kind == "f")
        return adopt(Tensor.of(values, dtype if is_alike else None))


class _TypeCode(int):
    """A dtype, as TensorFlow numbers them. It is no number of the model's, to cite or to edit."""


def _by_name(attributes: Any) -> dict[str, Any]:
    """The names of those that are dtypes begin with a T, as `T` and `Tidx` do."""
    return {
        name: _TypeCode(value) if type(value) is int and name.startswith("T") else value
        for name, value in zip(attributes[::2], attributes[1::2])
    }


def _execute(kind: str, count: int, /, *inputs: Any, **attributes: Any) -> Any:
    flat: tuple[Any, ...] = ()  # names and values in turn
    for name, value in attributes.items():
        if value is not None:
            flat += (name, value)
    context = _private("eager.context").context()
    outputs = _private("eager.execute").execute(kind.encode(), count, [*inputs], flat, context)
    return outputs[0] if count == 1 else outputs
