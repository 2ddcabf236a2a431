"""The attention in a segment, fused or written out, and the changes that can be made to it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from functools import cached_property

import numpy as np

from ..backends.programs import Edits, Op, Program
from ..core.tensors import Array
from ..core.thresholds import SENTINEL
from .calls import is_float, shape_of, size_of

FUSED = "scaled_dot_product_attention"
MULTI_HEAD = "multi_head_attention_forward"  # with its projections, so it is no `Attention`
# What a hidden score is set to: finite in float16, and far under any real one.
HIDDEN = -6e4
_PRODUCTS = ("matmul", "bmm", "einsum", "baddbmm")

TimeAndChannels = tuple[int, int]  # two axes


def last_attention(program: Program | None) -> Attention | None:
    ops = program.named(FUSED, "softmax") if program else []
    if program is None or not ops:
        return None
    kind = FusedAttention if ops[-1].name == FUSED else WrittenAttention
    attention = kind(program, ops[-1])
    return attention if len(attention.shape) > 1 else None


class Attention(ABC):
    """What both kinds have. `op` is the fused call, or the softmax."""

    def __init__(self, program: Program, op: Op) -> None:
        self.program, self.op = program, op

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]:
        """That of the scores, which ends in queries and keys."""

    @property
    @abstractmethod
    def product(self) -> Op | None:
        """The call that multiplies the queries with the keys, if that is in the segment."""

    @abstractmethod
    def scaled(self, factor: float) -> Edits: ...

    @abstractmethod
    def _scores(self) -> Array:
        """The scores, or in a fused call what is added to them, since no edit reaches more."""

    @abstractmethod
    def _scores_without_mask(self) -> Array: ...

    @abstractmethod
    def _with_scores(self, scores: Array) -> Edits: ...

    def operands(self) -> dict[Op, TimeAndChannels]:
        """The queries and the keys, each with its axes."""
        product = self.product
        if product is None or product.name == "baddbmm" or len(product.inputs) < 2:
            return {}
        queries, keys = product.inputs[:2]
        if product.name not in (FUSED, "einsum"):  # the keys come transposed
            return {queries: (-2, -1), keys: (-1, -2)}
        heads_come_first = shape_of(queries)[-2:-1] == self.shape[-2:-1]
        axes = (-2, -1) if heads_come_first else (-3, -1)
        return {queries: axes, keys: axes}

    @cached_property
    def visible(self) -> Array:
        return np.broadcast_to(self._scores() > -SENTINEL, self.shape)

    @property
    def is_causal(self) -> bool:
        return not np.triu(self.visible, 1).any()

    def masked(self, visible: Array) -> Edits:
        """With this mask in the place of its own."""
        return self._with_scores(self._whole(np.where(visible, self._unmasked, HIDDEN)))

    def biased(self, bias: Array) -> Edits:
        return self._with_scores(self._whole(self._scores() + bias))

    @cached_property
    def _unmasked(self) -> Array:
        return self._scores_without_mask()

    def _whole(self, scores: Array) -> Array:
        return np.broadcast_to(scores, self.shape).astype(np.float64)


class FusedAttention(Attention):
    """Its scores can be changed only through its arguments."""

    @property
    def shape(self) -> tuple[int, ...]:
        queries, keys = self.op.inputs[:2]
        return (*shape_of(queries)[:-1], shape_of(keys)[-2])

    @property
    def product(self) -> Op:
        return self.op

    def scaled(self, factor: float) -> Edits:
        width = shape_of(self.op.inputs[0])[-1]
        now = self.op.arguments.get("scale") or width**-0.5
        return {self.op: {"scale": now * factor}}

    def _scores(self) -> Array:
        mask = self.op.argument("attn_mask")
        bias = np.zeros(self.shape[-2:]) if mask is None else self.program.value(mask)
        if bias.dtype == bool:
            bias = np.where(bias, 0, HIDDEN)
        if self.op.argument("is_causal"):
            bias = np.where(np.tri(*self.shape[-2:], dtype=np.bool_), bias, HIDDEN)
        return bias

    def _scores_without_mask(self) -> Array:
        return _without_mask(self._scores())

    def _with_scores(self, scores: Array) -> Edits:
        return {self.op: {self.op.key("attn_mask"): scores, self.op.key("is_causal"): False}}


class WrittenAttention(Attention):
    """A softmax, and the calls before it that make its scores."""

    @property
    def shape(self) -> tuple[int, ...]:
        return shape_of(self.op.inputs[0])

    @property
    def product(self) -> Op | None:
        start = self._path[-1]
        return start if start.name in _PRODUCTS else None

    def scaled(self, factor: float) -> Edits:
        """At the product, so that a bias which is added later stays as it is."""
        return {self.product or self.op.inputs[0]: lambda scores: scores * factor}

    def _scores(self) -> Array:
        return self.program.value(self.op.inputs[0])

    def _scores_without_mask(self) -> Array:
        edits: Edits = {}
        for op, scores in zip(self._path, self._path[1:]):
            if op.name in ("masked_fill", "where"):
                edits[op] = scores
            elif op.name in ("add", "sub"):
                for added in op.inputs:
                    if added is not scores:
                        edits[added] = _without_mask(self.program.value(added))
        return self.program.run(edits, self.op.inputs[0])

    def _with_scores(self, scores: Array) -> Edits:
        return {self.op.inputs[0]: scores}

    @cached_property
    def _path(self) -> list[Op]:
        """From the softmax's input back to the product of queries and keys, if there is one."""
        path = [self.op.inputs[0]]
        while path[-1].name not in _PRODUCTS:
            floats = [op for op in path[-1].inputs if is_float(op)]
            if not floats:
                break
            # The scores are the operand that comes from a product, and no mask is larger.
            from_a_product = [op for op in floats if _comes_from_a_product(op)]
            path.append(max(from_a_product or floats, key=size_of))
        return path


def _comes_from_a_product(op: Op) -> bool:
    return any(earlier.name in _PRODUCTS for earlier in op.ancestry())


def _without_mask(added: Array) -> Array:
    """A mask of ones and zeros may have been added by mistake, and is no bias."""
    if np.isin(added, (0, 1)).all():
        return np.zeros_like(added)
    return np.where(np.abs(added) < SENTINEL, added, 0)
