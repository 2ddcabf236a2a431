"""Each framework's layout of weights, behind the one form in `canonical`.

A framework is a module here, named after it, with `units(layer, before) -> list[Unit]`.
"""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Sequence

from ...frameworks.protocol import Layer
from .canonical import Slot, Unit, loose

__all__ = ["Slot", "Unit", "loose", "units_of"]


def units_of(framework: str, layers: Sequence[Layer]) -> list[Unit]:
    """Every weight of the model is in a unit. A framework with no layout has only loose ones."""
    module = f"{__name__}.{framework}"
    layout = importlib.import_module(module) if importlib.util.find_spec(module) else None
    units: list[Unit] = []
    for index, layer in enumerate(layers):
        found = layout.units(layer, layers[:index][::-1]) if layout and layer.weights else []
        claimed = {slot.weight.name for unit in found for slot in unit.slots.values()}
        units += [unit for unit in found if unit.slots]
        units += [loose(layer, weight) for weight in layer.weights if weight.name not in claimed]
    return units
