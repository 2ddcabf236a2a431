"""The second verdict on a side with 16 bits' digits, whose noise would hide a fault: in float64."""

from __future__ import annotations

from dataclasses import replace

from ..core.relative_error import RelativeError
from ..core.tensors import HALF, Tensor, roundoff
from ..core.thresholds import (
    EXTRA_RUNS,
    FACTOR,
    ROUNDING_FACTOR,
    SINGLE,
    ULP_FACTOR,
    perturbed_factor,
)
from ..core.tolerances import Measured
from ..phrases import count, listed
from ..sides.arithmetic import TF32_DIGITS
from ..sides.runs import RunSpec
from ..sides.side import Side
from ..verdict.gaps import Gap, GapKind
from .precision import Rounding
from .reruns import FOR_NOISE, View

REMAINS = "the difference remains when both sides run in float64"
UNSEEN = "a fault below {} noise is unseen"


def unseen_below(dtype: str, why: str) -> Gap:
    return Gap(GapKind.HALF_PRECISION, dtype, facts=(why,))


def beneath_half_precision(
    coarse: View,
    fine: View,
    plan: Rounding | None,
    measured: Measured,
    error: RelativeError,
    noise: RelativeError,
) -> Measured:
    """16-bit noise hides real faults, so compare both sides in float64 as well."""
    dtype = coarse.precision
    of_coarse = coarse.in_float64()
    of_fine = None
    upcast = fine.in_float64() is not None
    # Where the finer side cannot be upcast, its float32 is still far under the other's noise.
    if plan is not None and of_coarse is not None and (upcast or fine.digits not in HALF):
        inputs = coarse.reruns.side.precision or fine.precision
        spec = RunSpec(
            f"with the other side's {dtype} weights",
            ("rounded", dtype),
            upcast_from=dtype if upcast else None,
            round_inputs=inputs,
            round_weights=(tuple(plan.shared), dtype),
        )
        of_fine = fine.pick(fine.reruns.outputs(spec))
    if plan is None or of_fine is None or of_coarse is None:
        why = "each side must run one model" if plan is None else "a side cannot be upcast"
        if error / measured.limit > 1 and not upcast:
            measured = _with_responses(measured, coarse, fine)
        basis = f"{measured.basis}; {UNSEEN.format(dtype)}"
        return replace(measured, basis=basis, gap=unseen_below(dtype, f": {why}"))
    single = noise * (SINGLE / roundoff(dtype))
    own = None if fine.digits in HALF else fine.noise()
    limit = (single | (own or single)) * FACTOR
    if not upcast and (response := fine.sensitivity()):
        limit |= response * perturbed_factor(response)
    logic = fine.between(of_fine, of_coarse)
    agreed, gap = "in which the two also agree", None
    if logic / limit > 1:
        limit |= (coarse.fallback_noise() | fine.fallback_noise()) * ULP_FACTOR
        gap = fallback_gap(fine.reruns.side, coarse.reruns.side)
    if logic / limit > 1 and (plan.unshared or plan.tables):
        limit |= _unshared_noise(coarse, of_coarse, plan)
        gap = _unshared_gap(coarse.label, plan, dtype)
    if gap:
        agreed = f"in which the two agree to {dtype}'s digits alone"
    if logic / limit <= 1:
        return replace(measured, basis=f"{measured.basis}, {agreed}", gap=gap)
    detail = (
        f"rerun in float64 with the same {dtype} weights, the two still differ by "
        f"{logic.whole:.1e} relative, where rounding explains {limit.whole:.1e}"
    )
    return replace(measured, hidden=logic / limit, detail=detail)


def _with_responses(measured: Measured, coarse: View, fine: View) -> Measured:
    """The other side was not upcast, so its own noise and its ties in routing are not known."""
    routed = [coarse] * coarse.reruns.side.arithmetic.routed
    for view in [*routed, *[fine] * (fine.digits in HALF)]:
        if response := view.sensitivity():
            basis = f"{ULP_FACTOR} times the {view.label}'s response to a change of one ulp"
            measured = Measured(measured.limit | response * ULP_FACTOR, basis)
    return measured


def _unshared_noise(view: View, upcast: Tensor, plan: Rounding) -> RelativeError:
    """The response to one ulp in the rounded weights that the other side could not be given.

    That is 3.5 times what their rounding did, so no factor is added. The largest of a few draws
    is not small by luck.
    """
    names, noise = (*plan.unshared, *plan.tables), RelativeError.even(0.0)
    draws = 0
    for seed in range(EXTRA_RUNS):
        key = ("unshared", seed) if seed else "unshared"
        spec = RunSpec(FOR_NOISE, key, upcast_from=view.precision, perturb_weights=(names, seed))
        if moved := view.pick(view.reruns.outputs(spec)):
            noise, draws = noise | view.between(upcast, moved), draws + 1
    return noise * ULP_FACTOR if view.is_small() or draws < EXTRA_RUNS else noise


def _unshared_gap(label: str, plan: Rounding, dtype: str) -> Gap:
    names = [*plan.unshared, *plan.tables]
    weights = f"{count(len(names), 'weight')} of the {label}"
    return unseen_below(dtype, f" in {weights} with no equal on the other side ({listed(names)})")


def fallback_gap(*sides: Side) -> Gap | None:
    for side in sides:
        if side.arithmetic.fallback is not None and side.arithmetic.fallback in HALF:
            names = [name for name, dtype in side.arithmetic.fallbacks.items() if dtype in HALF]
            where = f" in the {side.label}'s {listed(names)}, which takes no wider type"
            return unseen_below(side.arithmetic.fallback, where)
    return None


def beneath_tf32(view: View, other: View, measured: Measured, noise: RelativeError) -> Measured:
    """TF32 hides faults as 16 bits do. It rounds no weight for good, and float64 is free of it."""
    basis = f"{measured.basis}, with TF32 on"
    of_fine, of_coarse = view.in_float64(), other.in_float64()
    if of_fine is None or of_coarse is None:
        unseen = UNSEEN.format("TF32")
        gap = unseen_below("TF32", ": a side cannot be upcast")
        return replace(measured, basis=f"{basis}; {unseen}", gap=gap)
    # Where few operations take TF32, scaling its noise down leaves less than float32's own.
    single = noise * (SINGLE / roundoff(TF32_DIGITS)) | view.floor
    own = (other.sensitivity() if other.tf32 else other.noise()) or single
    limit = (single | (own & single * ROUNDING_FACTOR)) * FACTOR
    limit |= (view.fallback_noise() | other.fallback_noise()) * ULP_FACTOR
    logic = view.between(of_fine, of_coarse) / limit
    if logic > 1:
        return replace(measured, basis=basis, hidden=logic, detail=REMAINS)
    return replace(measured, basis=f"{basis}; in float64 the two also agree")
