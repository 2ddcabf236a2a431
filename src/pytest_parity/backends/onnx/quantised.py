"""Weights that a graph stores as 8-bit integers, read and written as the floats they stand for."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from ...core.tensors import Array
from .graph import Graph

_SIGNS = ("Quantize", "Integer", "QLinear", "QGemm", "QAttention", "NBits", "Dequantize")


def is_quantised(graph: Graph) -> bool:
    return any(sign in node.op_type for node in graph.nodes for sign in _SIGNS)


@dataclass(frozen=True)
class Grid:
    """The names of a stored tensor's scale and zero point, and the axis that they run along."""

    scale: str
    zero: str | None
    axis: int

    def _parts(self, graph: Graph, rank: int) -> tuple[Array, Array]:
        shape = [-1 if axis == self.axis % rank else 1 for axis in range(rank)]
        zero = graph.value(self.zero) if self.zero else np.zeros(1)
        scale = graph.value(self.scale)
        return scale.reshape(shape), zero.astype(scale.dtype).reshape(shape)

    def decode(self, graph: Graph, stored: Array) -> Array:
        scale, zero = self._parts(graph, stored.ndim)
        return np.asarray((stored.astype(scale.dtype) - zero) * scale)

    def encode(self, graph: Graph, values: Array, dtype: Any) -> Array:
        scale, zero = self._parts(graph, values.ndim)
        limits = np.iinfo(dtype)
        return np.asarray(np.clip(np.rint(values / scale) + zero, limits.min, limits.max), dtype)


def grid_of(graph: Graph, name: str) -> Grid | None:
    if graph.dtype(name) not in ("int8", "uint8", "int32") or not graph.shape(name):
        return None
    for node in (graph.nodes[index] for index in graph.users[name]):
        if node.op_type == "DequantizeLinear" and node.input[0] == name:
            scale, zero = [*node.input[1:], ""][:2]
            axis = next((each.i for each in node.attribute if each.name == "axis"), 1)
        elif name.endswith("_quantized"):  # as onnxruntime's quantiser names them
            scale, zero = (name[: -len("quantized")] + end for end in ("scale", "zero_point"))
            axis = 0 if "Conv" in node.op_type else -1
        else:
            continue
        if scale in graph.stored and len(graph.shape(scale)) <= 1:
            return Grid(scale, zero if zero in graph.stored else None, axis)
    return None
