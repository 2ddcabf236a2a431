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

A backend's `layout` module has one function, `units(layer, before)`. It says how each role is read
from a stored weight, by numpy's reshapes, transposes, slices and joins. Those are applied to a
`Term`, and never to values, so the same lines also say how the weight is written.
"""

from __future__ import annotations

import importlib
from dataclasses import dataclass, field
from typing import Any, Callable, Mapping, Sequence

from ..core.modules import Layer, Weight, join
from ..core.terms import Term, moveaxis
from ..errors import UsageError
from .protocol import Backend

Rearrange = Callable[[Term], Term]

TRANSPOSED = "transposed"
GATES_REORDERED = "gates reordered"
# It computes another function than torch's GRU, so its kind pairs with no other.
GRU_RESET_BEFORE = "gru with reset_after=False"

_NORM_ROLES = {
    "scale": ("weight", "gamma", "scale", "gain", "g", "w", "alpha"),
    "bias": ("bias", "beta", "offset", "shift", "b"),
    "mean": ("running_mean", "moving_mean", "mean"),
    "variance": ("running_var", "moving_variance", "var"),
    "count": ("num_batches_tracked",),
}


@dataclass(frozen=True, eq=False)
class WeightSlot:
    """A weight, or a block of one, in the form that its role has in the table above."""

    weight: Weight
    term: Term
    """Reads only that weight, and only picks and reorders its values."""
    layout: str = ""
    """Says how `term` reorders, for people. Slots with the same text are laid out alike."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.term.shape


@dataclass(eq=False)
class Unit:
    """The least that is paired as a whole: a layer, or one direction of one level of an LSTM."""

    layer: Layer
    kind: str
    slots: dict[str, WeightSlot]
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
    def main(self) -> WeightSlot:
        return next(iter(self.slots.values()))

    @property
    def weights(self) -> list[Weight]:
        return list(dict.fromkeys(slot.weight for slot in self.slots.values()))

    @property
    def signature(self) -> tuple[str, tuple[int, ...]]:
        return self.kind, self.main.shape


def as_stored(weight: Weight) -> WeightSlot:
    return WeightSlot(weight, Term.read(weight.name, weight.shape))


def slots(layer: Layer, **roles: tuple[str, Rearrange, str] | str) -> dict[str, WeightSlot]:
    """From canonical roles to the layer's own, with a function and its text if the layout differs.

    A role that the layer has no weight for is left out.
    """
    weights = {weight.role: weight for weight in layer.weights}
    by_role = {}
    for role, stored in roles.items():
        if isinstance(stored, str):
            if stored in weights:
                by_role[role] = as_stored(weights[stored])
        elif stored[0] in weights:
            stored_role, rearrange, layout = stored
            by_role[role] = then(as_stored(weights[stored_role]), rearrange, layout)
    return by_role


def then(slot: WeightSlot, rearrange: Rearrange, layout: str = "") -> WeightSlot:
    term: object = rearrange(slot.term)
    if not isinstance(term, Term):
        raise UsageError(f"the layout of {slot.weight.name!r} does more than rearrange its values")
    return WeightSlot(slot.weight, term, ", ".join(filter(None, (slot.layout, layout))))


def block(slot: WeightSlot, index: int, count: int, layout: str = "") -> WeightSlot:
    size = slot.shape[0] // count
    return then(slot, lambda rows: rows[index * size : (index + 1) * size], layout)


def gates(
    whole: Mapping[str, WeightSlot], order: Sequence[str], layout: str = ""
) -> dict[str, WeightSlot]:
    """A slot for each gate of each role. `order` is that in which the gates are stored."""
    by_role = {}
    for role, slot in whole.items():
        for gate in sorted(order):
            by_role[f"{role}.{gate}"] = block(slot, order.index(gate), len(order), layout)
    return by_role


def channels_first(kernel: Term) -> Term:
    return moveaxis(kernel, (-1, -2), (0, 1))


def convolution(layer: Layer, by_role: dict[str, WeightSlot], **more: Any) -> Unit:
    """A kernel of size 1 makes a dense layer, and ports write it either way."""
    kernel = by_role["kernel"]
    if set(kernel.shape[2:]) == {1} and "gain" not in by_role:
        pointwise = then(kernel, lambda term: term.reshape(term.shape[:2]))
        return Unit(layer, "dense", {**by_role, "kernel": pointwise}, **more)
    return Unit(layer, "conv", by_role, **more)


def flattened_channels(channels: int, width: int) -> int:
    """`channels`, if a dense layer's input of this width can be a flattened map with so many."""
    return channels if 1 < channels < width and width % channels == 0 else 0


def norm(layer: Layer) -> list[Unit]:
    """A framework's own norm, or one written by hand, such as most RMS norms."""
    if "norm" not in f"{layer.kind} {layer.type}".lower():
        return []
    by_role = {}
    for role, names in _NORM_ROLES.items():
        for weight in layer.weights:
            if weight.role in names:
                slot = as_stored(weight)
                by_role[role] = then(slot, Term.squeeze) if len(weight.shape) > 1 else slot
    if not by_role or len(by_role) < len(layer.weights):
        return []
    return [Unit(layer, "batch-norm" if "mean" in by_role else "norm", by_role)]


def loose(layer: Layer, weight: Weight) -> Unit:
    return Unit(layer, "other", {"value": then(as_stored(weight), Term.squeeze)}, part=weight.role)


def units_of(backend: Backend, layers: Sequence[Layer]) -> list[Unit]:
    """Every weight of the model is in a unit. A backend with no layout has only loose ones."""
    layout = importlib.import_module(backend.layout) if backend.layout else None
    units: list[Unit] = []
    for index, layer in enumerate(layers):
        claimed: set[str] = set()
        if layout and layer.weights:
            for unit in layout.units(layer, layers[:index][::-1]):
                if unit.slots:
                    units.append(unit)
                    claimed.update(weight.name for weight in unit.weights)
        units += [loose(layer, weight) for weight in layer.weights if weight.name not in claimed]
    return units
