"""The first input for two models, and how it reaches the inputs of each."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import backends
from ..backends.conventions import Slot, TensorRoute, TensorRoutes
from ..errors import UsageError
from ..phrases import listed
from .declared import USUAL_NAMES, Models, shared_slots
from .given import in_right_kinds
from .making import NEUTRAL_VALUES, make_inputs
from .shipped import ShippedModel
from .slots import layout, matched, slot_for


@dataclass(frozen=True)
class First:
    inputs: dict[str, Any]
    routes: tuple[TensorRoutes, TensorRoutes]  # for each side: from its own names to these
    origin: str

    def __str__(self) -> str:
        shown = (f"{name} {getattr(value, 'shape', '')}" for name, value in self.inputs.items())
        return f"{', '.join(map(str.strip, shown)) or 'none'}, {self.origin}"


def first_input(
    sides: Models, given: Any = None, *, every: bool = False, positions: bool = True
) -> First:
    """`given` is tensors, or texts.

    With `every`, optional images and sounds are given too, in the very sizes that are declared.
    With `positions`, a side that can do without them is given those that the other needs.
    """
    if isinstance(given, list) and not given:
        raise UsageError("inputs= is an empty list; give some texts, or leave it out")
    if given is None or isinstance(given, list):
        slots = shared_slots(sides, every=every, positions=positions)
        inputs, origin = make_inputs(sides, slots, given, declared_sizes=every)
    else:
        inputs = in_right_kinds(given, [model.interface.slots for model in sides])
        inputs |= _neutral_companions(inputs, sides)
        origin = "as given"
    return with_routes(inputs, origin, sides)


def _neutral_companions(inputs: dict[str, Any], models: Models) -> dict[str, Any]:
    """A mask and segments, if both sides take them, so that `probe` can vary those."""
    by_role = {_slot_of(name, value).role: value for name, value in inputs.items()}
    if "tokens" not in by_role:
        return {}
    tokens = backends.export(by_role["tokens"])
    pads = {model.interface.ids.get("pad") for model in models}
    may_be_padded = not pads.isdisjoint(tokens.data.flat)  # then a mask of ones would be wrong
    if may_be_padded or len(tokens.shape) != 2:
        return {}
    companions = {}
    for role, value in NEUTRAL_VALUES.items():
        if role not in by_role and all(model.takes(role) for model in models):
            companions[USUAL_NAMES[role]] = np.full(tokens.shape, value)
    return companions


def with_routes(inputs: dict[str, Any], origin: str, models: Models) -> First:
    slots = [_slot_of(name, value) for name, value in inputs.items()]
    takers = [matched(slots, model.interface.slots) for model in models]
    for model, by_name in zip(models, takers):
        for slot in slots:
            if slot.name in inputs and slot.name not in by_name:
                _require_neutral(slot, inputs.pop(slot.name), model)
        _require_all_given(model, by_name)
    ref, cand = (_routes(model, by_name, inputs) for model, by_name in zip(models, takers))
    return First(inputs, (ref, cand), origin)


def as_prepared(inputs: Mapping[str, Any], origin: str, models: Models) -> First:
    """For inputs that are in the reference's layout already, whatever its config suggests."""
    first = with_routes(dict(inputs), origin, models)
    ref_shapes = {slot.name: slot.shape for slot in models[0].interface.slots}
    for model, routes in zip(models, first.routes):
        for slot in model.interface.slots:
            if slot.name in routes and slot.shape == ref_shapes.get(slot.name):
                routes[slot.name] = TensorRoute(routes[slot.name][0])
    return first


def _require_neutral(slot: Slot, value: Any, model: ShippedModel) -> None:
    """An input that one side does not take may be left out only if it says nothing."""
    neutral = NEUTRAL_VALUES.get(slot.role)
    if neutral is None or np.unique(value).tolist() != [neutral]:
        raise UsageError(f"there is no input {slot.name!r}: {model}; rename it or drop it")


def _require_all_given(model: ShippedModel, takers: Mapping[str, Slot]) -> None:
    taken = {slot.name for slot in takers.values()}
    required = [slot.name for slot in model.interface.slots if slot.required]
    if missing := [name for name in required if name not in taken]:
        raise UsageError(f"nothing is given for {listed(missing)}: {model}; add it to the inputs")


def _slot_of(name: str, value: Any) -> Slot:
    if not backends.is_tensor(value):
        return Slot(name, "text")
    tensor = backends.export(value)
    return slot_for(name, tensor.dtype, tensor.shape)


def _routes(
    model: ShippedModel, takers: Mapping[str, Slot], inputs: Mapping[str, Any]
) -> TensorRoutes:
    """In the order of the model's own inputs."""
    shared_names = {slot.name: name for name, slot in takers.items() if name in inputs}
    routes: TensorRoutes = {}
    for slot in model.interface.slots:
        if name := shared_names.get(slot.name):
            shape = tuple(getattr(inputs[name], "shape", ()))
            routes[slot.name] = TensorRoute(name, layout(shape, slot.shape))
    return routes
