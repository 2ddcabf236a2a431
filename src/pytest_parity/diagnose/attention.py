"""The attention in a segment, fused or written out, and the changes that can be made to it."""

from __future__ import annotations

import math
from functools import cached_property

import numpy as np

from ..backends.programs import Edits, Op, Program
from ..core.relative_error import SENTINEL
from ..core.tensors import Array

FUSED = "scaled_dot_product_attention"
MULTI_HEAD = "multi_head_attention_forward"  # with its projections, so it is no `Attention`
# What a hidden score is set to: finite in float16, and far under any real one.
HIDDEN = -6e4
_PRODUCTS = ("matmul", "bmm", "einsum", "baddbmm")


class Attention:
    """`shape` is that of the scores, which ends in queries and keys."""

    def __init__(self, program: Program, op: Op) -> None:
        self.program, self.op = program, op
        self.fused = op.name == FUSED
        self._scores: Op = op.inputs[0]
        self.shape = self._scores.shape or ()
        if self.fused:
            self.shape = (*self.shape[:-1], (op.inputs[1].shape or ())[-2])

    @classmethod
    def last(cls, program: Program | None) -> Attention | None:
        ops = program.named(FUSED, "softmax") if program else []
        found = cls(program, ops[-1]) if program and ops else None
        return found if found and len(found.shape) > 1 else None

    @cached_property
    def _path(self) -> list[Op]:
        """From the softmax's input back to the product of queries and keys, if there is one."""
        path = [self._scores]
        while path[-1].name not in _PRODUCTS and path[-1].inputs:
            floats = [op for op in path[-1].inputs if "float" in op.dtype]
            made = [op for op in floats if any(a.name in _PRODUCTS for a in op.ancestry())]
            if not floats:
                break
            path.append(max(made or floats, key=lambda op: math.prod(op.shape or ())))
        return path

    @property
    def product(self) -> Op | None:
        if self.fused:
            return self.op
        return self._path[-1] if self._path[-1].name in _PRODUCTS else None

    def operands(self) -> dict[Op, tuple[int, int]]:
        """The queries and the keys, each with its axes of time and of channels."""
        product = self.product
        if product is None or product.name == "baddbmm" or len(product.inputs) < 2:
            return {}
        queries, keys = product.inputs[:2]
        if product.name not in (FUSED, "einsum"):
            return {queries: (-2, -1), keys: (-1, -2)}
        time = -2 if (queries.shape or ())[-2:-1] == self.shape[-2:-1] else -3
        return dict.fromkeys((queries, keys), (time, -1))

    @property
    def is_causal(self) -> bool:
        return not np.triu(self.visible, 1).any()

    @cached_property
    def _bias(self) -> Array:
        """What a fused call adds to its scores."""
        mask = self.op.argument("attn_mask")
        bias = np.zeros(self.shape[-2:]) if mask is None else self.program.value(mask)
        if bias.dtype == bool:
            bias = np.where(bias, 0, HIDDEN)
        if self.op.argument("is_causal"):
            bias = np.where(np.tri(*self.shape[-2:], dtype=np.bool_), bias, HIDDEN)
        return bias

    @cached_property
    def visible(self) -> Array:
        scores = self._bias if self.fused else self.program.value(self._scores)
        return np.broadcast_to(scores > -SENTINEL, self.shape)

    @cached_property
    def _unmasked(self) -> Array:
        if self.fused:
            return _without_mask(self._bias)
        edits: Edits = {}
        for op, source in zip(self._path, self._path[1:]):
            if op.name in ("masked_fill", "where"):
                edits[op] = source
            elif op.name in ("add", "sub"):
                added = (each for each in op.inputs if each is not source)
                edits.update({each: _without_mask(self.program.value(each)) for each in added})
        return self.program.run(edits, self._scores)

    def masked(self, visible: Array) -> Edits:
        return self._scored(np.where(visible, self._unmasked, HIDDEN))

    def biased(self, bias: Array) -> Edits:
        return self._scored((self._bias if self.fused else self.program.value(self._scores)) + bias)

    def _scored(self, values: Array) -> Edits:
        values = np.broadcast_to(values, self.shape).astype(np.float64)
        if not self.fused:
            return {self._scores: values}
        return {self.op: {self.op.key("attn_mask"): values, self.op.key("is_causal"): False}}

    def scaled(self, factor: float) -> Edits:
        if not self.fused:
            return {self.product or self._scores: lambda scores: scores * factor}
        now = self.op.arguments.get("scale") or (self._scores.shape or (1,))[-1] ** -0.5
        return {self.op: {"scale": now * factor}}


def _without_mask(added: Array) -> Array:
    """A mask of ones and zeros may have been added by mistake, and is no bias."""
    if np.isin(added, (0, 1)).all():
        return np.zeros_like(added)
    return np.where(np.abs(added) < SENTINEL, added, 0)
