"""Makes a full-precision model hold the same values as its 16-bit port."""

from __future__ import annotations

from dataclasses import dataclass

from ..backends.protocol import Model
from ..core.modules import Inventory, is_matrix
from ..core.tensors import HALF
from ..runners.recordings.scopes import Unrecorded, extra
from ..runners.runner import Runner
from ..weights.equal_weights import equal_weights, stacks


@dataclass(frozen=True)
class Rounding:
    shared: list[str]  # the finer model's weights that the coarser one holds rounded
    unshared: list[str]  # the coarser one's parameters that are no such rounding, as when folded
    tables: list[str]  # its buffers that are none, as where the finer one computes them each time


def take_inventory(model: Model, dtype: str) -> Inventory:
    return Inventory(model.layers(), model.fingerprints(dtype))


def plan_rounding(fine: Inventory, coarse: Inventory) -> Rounding:
    equals = equal_weights(fine, coarse)
    for stack in stacks(fine, coarse):
        for name in stack.cand:
            equals.setdefault(name, set(stack.ref))
    halves = [weight for weight in coarse.weights if weight.dtype in HALF]
    # Rounded apart to bfloat16 and to float16, weights differ by an ulp up here and down there,
    # and in a few of them that cancels in the fingerprint.
    two_kinds = {weight.dtype for weight in (*fine.weights, *halves)}.issuperset(HALF)
    if two_kinds and 2 * sum(w.name in equals for w in halves if is_matrix(w)) < sum(
        map(is_matrix, halves)
    ):
        equals = {}
    shared = {name for weight in halves for name in equals.get(weight.name, ())}
    own = [w for w in halves if w.name not in equals and not w.tied_to]
    return Rounding(
        [w.name for w in fine.weights if w.name in shared and not w.tied_to],
        [w.name for w in own if not w.buffer],
        [w.name for w in own if w.buffer],
    )


def plan_between(fine: Runner, coarse: Runner, dtype: str) -> Rounding | None:
    """None unless each side runs one model, and the finer one's weights can be rounded."""
    if len(fine.models) != 1 or len(coarse.models) != 1:
        return None
    try:
        with extra("inventory"):
            finer, coarser = (take_inventory(side.models[0], dtype) for side in (fine, coarse))
    except Unrecorded:
        return None
    return plan_rounding(finer, coarser) if can_round(finer, coarser) else None


def can_round(*inventories: Inventory) -> bool:
    """Offloaded weights cannot be, which matters only if the sides hold coarser in other dtypes."""
    weights = [(each, w) for each in inventories for layer in each.layers for w in layer.weights]
    floats = [(each, w) for each, w in weights if "float" in w.dtype and not w.buffer]
    at_hand = all(w.name in each.fingerprints for each, w in floats)
    return at_hand or len({w.dtype for _, w in floats}) == 1
