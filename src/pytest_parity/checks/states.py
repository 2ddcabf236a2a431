"""A copy of a model's weights, buffers and ties at one moment, and what has changed since."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..backends.protocol import Model
from ..core.leaves import matches
from ..core.modules import Layer, Weight
from ..core.tensors import Tensor
from ..results import Finding, Row
from ..verdict.causes import Cause
from ..weights.repairs import account, where
from .compare import Criteria
from .rows import Leaf, judge_leaf

Result = tuple[Row, Finding | None]


@dataclass(frozen=True)
class State:
    """A model as it was at one moment."""

    network: Any
    model: Model | None
    layers: list[Layer]
    weights: dict[str, Weight]
    values: dict[str, Tensor]
    output: Any

    @classmethod
    def of(cls, network: Any, model: Model | None, output: Any) -> State:
        if model is None:
            return cls(network, None, [], {}, {}, output)
        layers = model.layers()
        weights = {weight.name: weight for layer in layers for weight in layer.weights}
        values: dict[str, Tensor] = {}
        for name, weight in weights.items():
            values[name] = values[weight.tied_to] if weight.tied_to else model.read(name).copy()
        return cls(network, model, layers, weights, values, output)

    @property
    def training(self) -> list[str]:
        return [layer.path or layer.type for layer in self.layers if layer.training]

    @property
    def outline(self) -> list[tuple[str, str]]:
        return [(layer.type, weight.role) for layer in self.layers for weight in layer.weights]


def _is_identical(first: Tensor, second: Tensor) -> bool:
    alike = (first.dtype, first.shape) == (second.dtype, second.shape)
    return alike and first.data.tobytes() == second.data.tobytes()


def put_back(before: State) -> None:
    """Undoes what `save` or `load` wrote over the model's own weights."""
    assert before.model is not None
    for weight in (weight for layer in before.model.layers() for weight in layer.weights):
        old = before.values.get(weight.name)
        fits = old is not None and (old.dtype, old.shape) == (weight.dtype, weight.shape)
        if old is not None and fits and not _is_identical(old, before.model.read(weight.name)):
            before.model.write(weight.name, old)


def compare_states(before: State, after: State, criteria: Criteria) -> Iterator[Result]:
    renamed = {name: name for name in before.weights if name in after.weights}
    # Keras numbers its layers anew when a model is built again.
    if before.outline == after.outline and before.weights.keys() != after.weights.keys():
        renamed = dict(zip(before.weights, after.weights))
    arrived = set(renamed.values())
    for name, weight in before.weights.items():
        if matches(name, criteria.ignore):
            continue
        if name not in renamed:
            yield _fault(weight, name, None, _kind(weight), "it was there, and now is not")
            continue
        other = after.weights[renamed[name]]
        old, new = before.values[name], after.values[other.name]
        if renamed.get(weight.tied_to or "") != other.tied_to:
            was, now = (
                f"tied to {w.tied_to}" if w.tied_to else "not tied" for w in (weight, other)
            )
            yield _fault(weight, name, other.name, "weight-differs", f"it was {was}, and is {now}")
        elif old.size or old.shape != new.shape:
            yield _values(weight, other.name, old, new, criteria)
    for name, weight in after.weights.items():
        if name not in arrived and not matches(name, criteria.ignore):
            yield _fault(weight, None, name, _kind(weight), "it was not there before")


def _kind(weight: Weight) -> Cause:
    return "buffer-differs" if weight.buffer else "weight-differs"


def _fault(weight: Weight, ref: str | None, cand: str | None, cause: Cause, message: str) -> Result:
    row = Row(weight.name, False, weight.shape, weight.dtype, cause=cause, detail=message)
    return row, Finding(ref, cand, cause, True, message)


def _values(weight: Weight, other: str, old: Tensor, new: Tensor, criteria: Criteria) -> Result:
    row = judge_leaf(Leaf(weight.name, old, new), criteria.tolerance, exact=True).row
    if row.ok:
        return row, None
    cause, message = row.cause, row.detail
    if cause is None:
        plain = _kind(weight), where(old.values() != new.values(), new.values())
        explained = None if weight.buffer else account(old, new, np.array_equal)
        cause, message = explained or plain
        if not weight.persistent:
            message += "; it is a non-persistent buffer, which no state dict holds"
    finding = Finding(weight.name, other, cause, True, message)
    return replace(row, cause=cause, detail=message), finding
