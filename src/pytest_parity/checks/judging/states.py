"""A copy of a model's weights, buffers and ties at one moment, and what has changed since."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ...backends.protocol import Model
from ...core.leaves import matches
from ...core.modules import Layer, Weight
from ...core.tensors import Tensor
from ...results import Finding, Row
from ...verdict.causes import Cause
from ...weights.repairs import account, where
from ..compare import Criteria
from .rows import Leaf, judge_leaf


class WeightComparison(NamedTuple):
    """One weight's row in the report, and its finding if it changed."""

    row: Row
    finding: Finding | None


@dataclass(frozen=True)
class ModelState:
    """A model as it was at one moment."""

    network: Any  # the user's own object
    model: Model | None  # None if no backend knows that object, which then shows no weights
    layers: list[Layer]
    weights: dict[str, Weight]
    values: dict[str, Tensor]
    output: Any

    @classmethod
    def of(cls, network: Any, model: Model | None, output: Any) -> ModelState:
        if model is None:
            return cls(network, None, [], {}, {}, output)
        layers = model.layers()
        weights = {weight.name: weight for weight in _weights_of(layers)}
        values: dict[str, Tensor] = {}
        for name, weight in weights.items():
            if weight.tied_to:
                values[name] = values[weight.tied_to]
            else:
                values[name] = model.read(name).copy()
        return cls(network, model, layers, weights, values, output)

    @property
    def layers_in_training(self) -> list[str]:
        return [layer.path or layer.type for layer in self.layers if layer.training]

    @property
    def outline(self) -> list[tuple[str, str]]:
        """Each weight by its layer's type and its role, without any name."""
        return [(layer.type, weight.role) for layer in self.layers for weight in layer.weights]


def _weights_of(layers: list[Layer]) -> Iterator[Weight]:
    for layer in layers:
        yield from layer.weights


def put_back(before: ModelState) -> None:
    """Undoes what `save` or `load` wrote over the model's own weights."""
    model = before.model
    assert model is not None
    for weight in _weights_of(model.layers()):
        old = before.values.get(weight.name)
        if old is None or (old.dtype, old.shape) != (weight.dtype, weight.shape):
            continue
        if not _is_identical(old, model.read(weight.name)):
            model.write(weight.name, old)


def _is_identical(old: Tensor, new: Tensor) -> bool:
    if (old.dtype, old.shape) != (new.dtype, new.shape):
        return False
    return old.data.tobytes() == new.data.tobytes()


def compare_states(
    before: ModelState, after: ModelState, criteria: Criteria
) -> Iterator[WeightComparison]:
    new_names = _new_names(before, after)
    for name, weight in before.weights.items():
        if matches(name, criteria.ignore):
            continue
        if name not in new_names:
            yield _lost(weight)
            continue
        new_weight = after.weights[new_names[name]]
        old, new = before.values[name], after.values[new_weight.name]
        expected_tie = new_names.get(weight.tied_to) if weight.tied_to else None
        are_both_empty = not old.size and old.shape == new.shape
        if new_weight.tied_to != expected_tie:
            yield _tied_otherwise(weight, new_weight)
        elif not are_both_empty:  # an empty tensor would fail, as nothing was compared
            yield _compare_values(weight, new_weight.name, old, new, criteria)

    matched = set(new_names.values())
    for name, weight in after.weights.items():
        if name not in matched and not matches(name, criteria.ignore):
            yield _added(weight)


def _new_names(before: ModelState, after: ModelState) -> dict[str, str]:
    """For each weight that is still there, the name that it has now."""
    # Keras numbers its layers anew when a model is built again.
    is_renamed = before.outline == after.outline and before.weights.keys() != after.weights.keys()
    if is_renamed:
        return dict(zip(before.weights, after.weights))
    return {name: name for name in before.weights if name in after.weights}


def _lost(weight: Weight) -> WeightComparison:
    return _fault(weight, weight.name, None, _plain_cause(weight), "it was there, and now is not")


def _added(weight: Weight) -> WeightComparison:
    return _fault(weight, None, weight.name, _plain_cause(weight), "it was not there before")


def _tied_otherwise(old: Weight, new: Weight) -> WeightComparison:
    message = f"it was {_tie_in_words(old)}, and is {_tie_in_words(new)}"
    return _fault(old, old.name, new.name, "weight-differs", message)


def _tie_in_words(weight: Weight) -> str:
    return f"tied to {weight.tied_to}" if weight.tied_to else "not tied"


def _plain_cause(weight: Weight) -> Cause:
    return "buffer-differs" if weight.buffer else "weight-differs"


def _fault(
    weight: Weight, old_name: str | None, new_name: str | None, cause: Cause, message: str
) -> WeightComparison:
    row = Row(weight.name, False, weight.shape, weight.dtype, cause=cause, detail=message)
    return WeightComparison(
        row, Finding(old_name, new_name, cause, confirmed=True, message=message)
    )


def _compare_values(
    weight: Weight, new_name: str, old: Tensor, new: Tensor, criteria: Criteria
) -> WeightComparison:
    row = judge_leaf(Leaf(weight.name, old, new), criteria.tolerance, exact=True).row
    if row.ok:
        return WeightComparison(row, None)
    if row.cause is None:
        cause, message = _why_values_differ(weight, old, new)
    else:
        cause, message = row.cause, row.detail
    finding = Finding(weight.name, new_name, cause, confirmed=True, message=message)
    return WeightComparison(replace(row, cause=cause, detail=message), finding)


def _why_values_differ(weight: Weight, old: Tensor, new: Tensor) -> tuple[Cause, str]:
    explanation = None if weight.buffer else account(old, new, np.array_equal)
    if explanation:  # such as a rounding to 16 bits
        cause, message = explanation
    else:
        cause = _plain_cause(weight)
        message = where(old.values() != new.values(), new.values())
    if not weight.persistent:
        message += "; it is a non-persistent buffer, which no state dict holds"
    return cause, message
