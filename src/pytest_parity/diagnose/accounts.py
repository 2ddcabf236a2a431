"""How a wrong weight differs from the values that repaired it, as a cause and in words."""

from __future__ import annotations

import itertools
import math
import operator
from typing import NamedTuple

import numpy as np

from ..backends.programs import Op
from ..core.fingerprints import fingerprint
from ..core.tensors import Array, Tensor
from ..verdict.causes import Cause
from ..weights.repairs import account, where
from .counterparts import equal
from .site import Site

# A change to most values, such as a rounding or a factor, shows on about this many.
_SAMPLE = 4096


class WeightAccount(NamedTuple):
    cause: Cause
    message: str


def account_for(site: Site, op: Op, right: Array, held: Array) -> WeightAccount:
    name = op.weight
    right = Tensor.of(right, op.dtype).values().astype(held.dtype)  # as the candidate would hold it
    differs = ~np.isclose(right, held, rtol=1e-6, atol=0)
    mostly_differs = differs.mean() > 0.5
    cause = _cause_of_other_values(site, name)
    if mostly_differs and (message := never_loaded(name, held)):
        return WeightAccount(cause, message)

    if is_negated(right, held):
        message = f"{name} is the negative of the reference's; the code after it may expect that"
        return WeightAccount(cause, message)

    change = other_arrangement(right, held)
    if change and change.cause.startswith("weight"):  # transposed or permuted
        return WeightAccount(change.cause, f"{name}: {change.message}")
    sample = slice(None, None, max(1, held.size // _SAMPLE) | 1)
    if differs.flat[sample].mean() > 0.5:
        change = _account(right.flat[sample], held.flat[sample])
    if change and change.cause == "precision":
        return WeightAccount(change.cause, f"{name}: {change.message}")

    # A fingerprint is a sum, which a change of sign can leave as it was. So most must differ.
    if mostly_differs and (source := _only_source(site, name)):
        message = f"{name} has the values of another weight, the reference's {source}"
        is_an_exchange = _is_held_elsewhere(site, right, op.dtype) and _holds_it_alone(site, name)
        return WeightAccount("weight-permuted" if is_an_exchange else cause, message)
    how = change.message if change else where(differs, held)
    return WeightAccount(cause, f"{name} is not the reference's: {how}")


def is_negated(right: Array, held: Array) -> bool:
    return bool(held.any()) and np.allclose(right, -held, rtol=1e-6, atol=0)


def _is_held_elsewhere(site: Site, right: Array, dtype: str) -> bool:
    prints = {fingerprint(Tensor.of(right), held_as) for held_as in (dtype, "float32")}
    return not prints.isdisjoint(site.modules.cand.fingerprints.values())


def _holds_it_alone(site: Site, name: str | None) -> bool:
    """If another weight has the same values, one was copied and none exchanged."""
    equals = site.modules.equals
    return list(equals.values()).count(equals[name or ""]) == 1


def _cause_of_other_values(site: Site, name: str | None) -> Cause:
    is_buffer = any(weight.buffer for weight in site.modules.cand.weights if weight.name == name)
    return "buffer-differs" if is_buffer else "weight-differs"


def _only_source(site: Site, name: str | None) -> str | None:
    """The reference's weight that has the same fingerprint, if there is just one."""
    sources = site.modules.equals.get(name or "", ())
    return min(sources) if len(sources) == 1 else None


def other_arrangement(right: Array, held: Array) -> WeightAccount | None:
    """The search for an order is costly, so it is made only if the values may be the same."""
    if not math.isclose(_absolute_sum(right), _absolute_sum(held), rel_tol=1e-7):
        return None
    side = side_as_a_square(held)
    as_a_square = _account(right.reshape(side, side), held.reshape(side, side)) if side else None
    return as_a_square or _account(right, held)


def _account(right: Array, held: Array) -> WeightAccount | None:
    change = account(Tensor.of(right), Tensor.of(held), equal)
    return WeightAccount(*change) if change else None


def _absolute_sum(values: Array) -> float:
    return float(np.abs(values).sum(dtype=float))


def side_as_a_square(weight: Array) -> int | None:
    """For a square matrix that is kept with an axis split, as (width, heads, head size) is."""
    side = math.isqrt(weight.size)
    if weight.squeeze().ndim <= 2 or side**2 != weight.size:
        return None
    return side if side in itertools.accumulate(weight.shape, operator.mul) else None


def never_loaded(name: str | None, held: Array) -> str | None:
    """The words for a weight that has one value throughout, as many start out."""
    if held.size > 1 and held.flat[0] == held.flat[-1] and held.min() == held.max():
        return f"{name} is all {held.flat[0]:g}, as if it was never loaded"
    return None
