"""Makes a full-precision model hold the same values as its 16-bit port."""

from __future__ import annotations

from dataclasses import dataclass

from ..frameworks.protocol import Model
from ..numerics.tensors import HALF
from .twins import Inventory, twins


@dataclass(frozen=True)
class Rounding:
    shared: list[str]  # the finer model's weights that the coarser one holds rounded
    unshared: list[str]  # the coarser one's parameters that are no such rounding, as when folded


def take_inventory(model: Model, dtype: str) -> Inventory:
    return Inventory(model.layers(), model.fingerprints(dtype))


def plan_rounding(fine: Inventory, coarse: Inventory) -> Rounding:
    partners = twins(fine, coarse)
    halves = [weight for weight in coarse.weights if weight.dtype in HALF]
    shared = {name for weight in halves for name in partners.get(weight.name, ())}
    return Rounding(
        [w.name for w in fine.weights if w.name in shared and not w.tied_to],
        [w.name for w in halves if w.name not in partners and not w.buffer and not w.tied_to],
    )
