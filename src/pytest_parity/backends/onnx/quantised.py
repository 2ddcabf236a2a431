"""Weights that a graph stores as 8-bit integers, read and written as the floats they stand for."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...core.tensors import Array
from .graph import OnnxGraph, subgraphs

_SIGNS = (
    *("Quantize", "Dequantize", "Integer", "NBits", "Bnb4"),
    *("QLinear", "QGemm", "QAttention", "QEmbed", "QOrdered"),
)


def is_quantised(graph: OnnxGraph) -> bool:
    return any(map(_has_integers, graph.nodes))


def works_on_integers(node: Any) -> bool:
    return any(sign in node.op_type for sign in _SIGNS)


def _has_integers(node: Any) -> bool:
    """A merged decoder has all its products in the branches of an If."""
    within = (inner for body in subgraphs(node) for inner in body.node)
    return works_on_integers(node) or any(map(_has_integers, within))


@dataclass(frozen=True)
class Grid:
    """The names of a stored tensor's scale and zero point, and the axis that they run along."""

    scale: str
    zero: str | None
    axis: int

    def _parts(self, graph: OnnxGraph, rank: int) -> tuple[Array, Array]:
        shape = [-1 if axis == self.axis % rank else 1 for axis in range(rank)]
        zero = graph.value(self.zero) if self.zero else np.zeros(1)
        scale = graph.value(self.scale)
        return scale.reshape(shape), zero.astype(scale.dtype).reshape(shape)

    def decode(self, graph: OnnxGraph, stored: Array) -> Array:
        scale, zero = self._parts(graph, stored.ndim)
        return np.asarray((stored.astype(scale.dtype) - zero) * scale)

    def encode(self, graph: OnnxGraph, values: Array, dtype: Any) -> Array:
        scale, zero = self._parts(graph, values.ndim)
        limits = np.iinfo(dtype)
        return np.asarray(np.clip(np.rint(values / scale) + zero, limits.min, limits.max), dtype)


def grid_of(graph: OnnxGraph, name: str) -> Grid | None:
    """None for a tensor that is not quantised, or not with one scale for each row or for all."""
    if graph.dtype(name) not in ("int8", "uint8", "int32") or not graph.shape(name):
        return None
    for index in graph.users[name]:
        grid = _implied_grid(graph.nodes[index], name)
        if grid and grid.scale in graph.stored and len(graph.shape(grid.scale)) <= 1:
            return grid if grid.zero in graph.stored else replace(grid, zero=None)
    return None


def _implied_grid(user: Any, name: str) -> Grid | None:
    """By one node that takes the tensor. The names in it need not be those of stored values."""
    if user.op_type == "DequantizeLinear" and user.input[0] == name:
        zero = user.input[2] if len(user.input) > 2 else None
        axis = next((attribute.i for attribute in user.attribute if attribute.name == "axis"), 1)
        return Grid(user.input[1], zero, axis)
    if name.endswith("_quantized"):  # as onnxruntime's quantiser names them
        stem = name[: -len("_quantized")]
        axis = 0 if "Conv" in user.op_type else -1
        return Grid(f"{stem}_scale", f"{stem}_zero_point", axis)
    return None
