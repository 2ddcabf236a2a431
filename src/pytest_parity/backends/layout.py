"""One form for the weights of each kind of layer, which every framework's layout maps to.

| Kind           | Roles, with their axes                                                    |
|----------------|---------------------------------------------------------------------------|
| dense          | kernel (out, in), bias                                                    |
| conv           | kernel (out, in / groups, *space), bias                                   |
| conv-transpose | kernel (in, out / groups, *space), bias                                   |
| embedding      | kernel (rows, width)                                                      |
| norm           | scale, bias; batch-norm also has mean, variance and count                 |
| lstm, rnn      | kernel, recurrent (gates * units, in), bias, recurrent_bias; gates i f g o |
| gru            | the same for each gate apart: kernel.reset, kernel.update, kernel.new     |

Under weight norm the kernel is the direction, and `gain` stands beside it. A weight that no
layout claims is a unit of its own, of kind "other".
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from ..core.modules import Layer, Weight, join
from ..core.tensors import Array
from .protocol import Backend

View = Callable[[Array], Array]

_NORM_ROLES = {
    "scale": ("weight", "gamma", "scale", "gain", "g", "w", "alpha"),
    "bias": ("bias", "beta", "offset", "shift", "b"),
    "mean": ("running_mean", "moving_mean", "mean"),
    "variance": ("running_var", "moving_variance", "var"),
    "count": ("num_batches_tracked",),
}


def as_stored(array: Array) -> Array:
    return array


@dataclass(frozen=True, eq=False)
class Slot:
    """A weight, or a block of one. `view` only picks and reorders, so it also says how to write."""

    weight: Weight
    view: View = as_stored
    layout: str = ""
    """Says how `view` reorders, for people. Slots with the same text are laid out alike."""

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.view(np.broadcast_to(np.uint8(0), self.weight.shape)).shape)

    def put(self, whole: Array, values: Array) -> None:
        if np.may_share_memory(window := self.view(whole), whole):
            window[...] = values
        else:  # a reshape after a transpose is a copy
            whole.flat[self.view(np.arange(whole.size).reshape(whole.shape))] = values


@dataclass(eq=False)
class Unit:
    """The least that is paired as a whole: a layer, or one direction of one level of an LSTM."""

    layer: Layer
    kind: str
    slots: dict[str, Slot]
    """By role. The first is the one whose shape must agree."""
    part: str = ""
    stage: int = 0
    """Within its layer, a unit is fed by those of the stage before."""
    traits: dict[str, Any] = field(default_factory=dict)
    """What a faithful port is likely to keep, such as a stride or a direction."""
    flattens: int = 0
    """For a dense layer whose input is a flattened channels-last map: the number of channels."""

    @property
    def name(self) -> str:
        return join(self.layer.path, self.part)

    @property
    def alias(self) -> str:
        return self.name if self.layer.alias is None else join(self.layer.alias, self.part)

    @property
    def main(self) -> Slot:
        return next(iter(self.slots.values()))

    @property
    def signature(self) -> tuple[str, tuple[int, ...]]:
        return self.kind, self.main.shape


def slots(layer: Layer, **roles: tuple[str, View, str] | str) -> dict[str, Slot]:
    """From canonical roles to the layer's own, with a view and its text if the layout differs."""
    own = {weight.role: weight for weight in layer.weights}
    found = {}
    for role, how in roles.items():
        if isinstance(how, str) and how in own:
            found[role] = Slot(own[how])
        elif not isinstance(how, str) and how[0] in own:
            found[role] = Slot(own[how[0]], *how[1:])
    return found


def then(slot: Slot, view: View, layout: str = "") -> Slot:
    text = ", ".join(filter(None, (slot.layout, layout)))
    return Slot(slot.weight, lambda array: view(slot.view(array)), text)


def block(slot: Slot, index: int, count: int, layout: str = "") -> Slot:
    size = slot.shape[0] // count
    return then(slot, lambda array: array[index * size : (index + 1) * size], layout)


def gates(whole: Mapping[str, Slot], order: Sequence[str], layout: str = "") -> dict[str, Slot]:
    return {
        f"{role}.{gate}": block(slot, order.index(gate), len(order), layout)
        for role, slot in whole.items()
        for gate in sorted(order)
    }


def channels_first(kernel: Array) -> Array:
    return np.moveaxis(kernel, (-1, -2), (0, 1))


def convolution(layer: Layer, found: dict[str, Slot], **more: Any) -> Unit:
    """A kernel of size 1 makes a dense layer, and ports write it either way."""
    kernel = found["kernel"]
    if set(kernel.shape[2:]) == {1} and "gain" not in found:
        pointwise = then(kernel, lambda array: array.reshape(array.shape[:2]))
        return Unit(layer, "dense", {**found, "kernel": pointwise}, **more)
    return Unit(layer, "conv", found, **more)


def norm(layer: Layer) -> list[Unit]:
    """A framework's own norm, or one written by hand, such as most RMS norms."""
    if "norm" not in f"{layer.kind} {layer.type}".lower():
        return []
    found = {
        role: Slot(weight, np.squeeze if len(weight.shape) > 1 else as_stored)
        for role, names in _NORM_ROLES.items()
        for weight in layer.weights
        if weight.role in names
    }
    if not found or len(found) < len(layer.weights):
        return []
    return [Unit(layer, "batch-norm" if "mean" in found else "norm", found)]


def loose(layer: Layer, weight: Weight) -> Unit:
    return Unit(layer, "other", {"value": Slot(weight, np.squeeze)}, part=weight.role)


def units_of(backend: Backend, layers: Sequence[Layer]) -> list[Unit]:
    """Every weight of the model is in a unit. A backend with no layout has only loose ones."""
    layout = importlib.import_module(backend.layout) if backend.layout else None
    units: list[Unit] = []
    for index, layer in enumerate(layers):
        found = layout.units(layer, layers[:index][::-1]) if layout and layer.weights else []
        claimed = {slot.weight.name for unit in found for slot in unit.slots.values()}
        units += [unit for unit in found if unit.slots]
        units += [loose(layer, weight) for weight in layer.weights if weight.name not in claimed]
    return units
