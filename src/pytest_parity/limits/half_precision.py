"""The second verdict on a side with 16 bits' digits, whose noise would hide a fault.

Both sides are rerun in float64, on the same rounded weights and inputs. What differs then is their
logic, and that must agree to float32's noise.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from ..core.relative_error import RelativeError, error_but_for_one_row
from ..core.tensors import HALF, Tensor, digits_alone, roundoff
from ..core.thresholds import EXTRA_RUNS, NOT_ROUNDING, ROUNDING_FACTOR, SINGLE
from ..phrases import count, listed
from ..sides.arithmetic import TF32_DIGITS
from ..sides.runs import RunSpec
from ..sides.side import Side
from ..verdict.gaps import Gap
from .ladder import (
    FLOAT64,
    NARROW_KERNEL,
    ONE_ULP,
    OWN_WEIGHTS,
    OWN_WEIGHTS_BY_LUCK,
    Limit,
    Noise,
    is_few,
    limit_from,
    unseen_below,
)
from .measured import REMAINS, Measured
from .precision import Rounding
from .reruns import FOR_NOISE
from .side_output import Observed, SideOutput

UNSEEN = "a fault below {} noise is unseen"
OUT_OF_RANGE = (
    "weights or inputs of the {} lie outside the range of float16, which has all its digits only "
    "from 6e-5 to 65,504; keep those in float32, or use bfloat16"
)
ROUNDED_WEIGHTS = (
    "the {} changes in the same way when its weights and buffers are rounded to {}; keep the "
    "sensitive ones, such as rotary frequencies, in float32"
)


@dataclass(frozen=True)
class Logic:
    """How far apart the two sides are in float64, and how far they may be."""

    error: RelativeError
    limit: Limit

    @property
    def agrees(self) -> bool:
        return self.limit.allows(self.error)


def beneath_half_precision(
    observed: Observed, plan: Rounding | None, error: RelativeError
) -> Measured:
    """The observed side has 16 bits. `plan` says which weights of the other it holds rounded."""
    dtype = observed.source.precision
    limit = limit_from(observed.noise)
    logic = compare_logic(observed, plan)
    if logic is None:
        why = "each side must run one model" if plan is None else "a side cannot be upcast"
        if observed.other.in_float64() is None and not limit.allows(error):
            limit = _with_responses(limit, observed)
        basis = f"{limit.basis}; {UNSEEN.format(dtype)}"
        return Measured(Limit(limit.value, basis, unseen_below(dtype, f": {why}")))
    if not logic.agrees:
        detail = (
            f"rerun in float64 with the same {dtype} weights, the two still differ by "
            f"{logic.error.whole:.1e} relative, where rounding explains "
            f"{logic.limit.value.whole:.1e}"
        )
        hidden = logic.error / logic.limit.value
        return Measured(limit, detail=detail, hidden=hidden, in_float64=logic.error)
    limit = _vouched_for(limit, logic, dtype)
    if not limit.allows(error):
        limit = _with_the_inputs_rounding(limit, observed)
    if limit.allows(error):
        return Measured(limit)
    return _given_the_weights_rounding(limit, observed, plan)


def _vouched_for(limit: Limit, logic: Logic, dtype: str) -> Limit:
    gap = logic.limit.gap
    agreed = f"agree to {dtype}'s digits alone" if gap else "also agree"
    return Limit(limit.value, f"{limit.basis}, in which the two {agreed}", gap)


def _with_the_inputs_rounding(limit: Limit, observed: Observed) -> Limit:
    """The 16-bit side was given its inputs in 16 bits, so a timestep of 999 reached it as 1000.

    No rerun of that side shows what this does. It is allowed for, once and with no factor, if the
    side agrees with what the other makes of the same rounded inputs.
    """
    coarse, fine = observed.source, observed.other
    dtype = coarse.side.precision
    if dtype not in HALF or dtype == fine.precision or not fine.side.inputs.has_floats():
        return limit
    on_rounded = _on_rounded_inputs(fine, dtype)
    if on_rounded is None or not limit.allows(fine.between(on_rounded, coarse.plain)):
        return limit
    # Inputs that underflow are a fault. An older recording lacks this run, and judges without it.
    on_digits = _on_rounded_inputs(fine, digits_alone(dtype))
    if on_digits is not None and not limit.allows(fine.between(on_digits, coarse.plain)):
        return limit
    moved = fine.between(fine.plain, on_rounded)
    basis = f"{limit.basis}; and what rounding the inputs to {dtype} does to the {fine.label}"
    where = f" in the inputs, whose rounding moves the output by {moved.whole:.1e}"
    return Limit(limit.value + moved, basis, limit.gap or unseen_below(coarse.precision, where))


def _on_rounded_inputs(fine: SideOutput, dtype: str) -> Tensor | None:
    spec = RunSpec(
        "on the other side's inputs",
        ("rounded inputs", dtype),
        upcast_from=fine.precision if fine.in_float64() else None,
        round_inputs=dtype,
    )
    return fine.rerun(spec)


def _given_the_weights_rounding(
    limit: Limit, observed: Observed, plan: Rounding | None
) -> Measured:
    """The verdict on an error that rounding the weights alone may make.

    One row may be so sensitive that this moves it far, as where a score lies at a threshold. That
    is allowed for, once and with no factor. An underflow is not, nor a move of the whole output.
    """
    coarse, fine = observed.source, observed.other

    def explains_the_error(rounded: Tensor) -> bool:
        return limit.allows(fine.between(rounded, coarse.plain))

    on_rounded = _on_rounded_weights(fine, coarse, plan)
    if on_rounded is None or not explains_the_error(on_rounded):
        return Measured(limit)
    on_digits = _on_rounded_weights(fine, coarse, plan, in_its_range=False)
    if on_digits is None:
        return Measured(limit)
    if not explains_the_error(on_digits):
        detail = OUT_OF_RANGE.format(coarse.label)
        return Measured(limit, "precision", confirmed=True, detail=detail)
    elsewhere = error_but_for_one_row(fine.counted(fine.plain), fine.counted(on_rounded))
    if not elsewhere <= limit.value.whole:
        detail = ROUNDED_WEIGHTS.format(fine.label, coarse.precision)
        return Measured(limit, "precision", confirmed=True, detail=detail)
    moved = fine.between(fine.plain, on_rounded)
    basis = f"{limit.basis}; and what rounding the weights does to the {fine.label}"
    return Measured(Limit(limit.value + moved, basis, limit.gap))


def _with_responses(limit: Limit, observed: Observed) -> Limit:
    """The other side was not upcast, so its own noise and its ties in routing are not known."""
    coarse, fine = observed.source, observed.other
    responding = []
    if coarse.side.arithmetic.routed:
        responding.append(coarse)
    if fine.is_lossy:
        responding.append(fine)
    for output in responding:
        if response := output.response():
            limit = limit_from(output.as_noise(response, ONE_ULP)).raised_to(limit)
    return limit


def compare_logic(observed: Observed, plan: Rounding | None) -> Logic | None:
    """None if the two cannot be run so. Each allowance costs runs, and is made only if needed."""
    coarse, fine = observed.source, observed.other
    of_coarse = coarse.in_float64()
    of_fine = _on_rounded_weights(fine, coarse, plan)
    if plan is None or of_coarse is None or of_fine is None:
        return None
    error = fine.between(of_fine, of_coarse)
    limit = _float32_limit(observed)
    if not limit.allows(error):
        limit = limit.raised_to(_kernels_limit(coarse, fine))
        limit = replace(limit, gap=fallback_gap(fine.side, coarse.side))
    if not limit.allows(error) and error.whole <= NOT_ROUNDING:
        # The other side may keep its sinusoids in a float32 table, which no rerun makes exact.
        angles = Noise(coarse.angle_noise() | fine.angle_noise(), FLOAT64)
        limit = limit.raised_to(limit_from(angles))
    if not limit.allows(error) and plan.own_weights:
        limit = limit.raised_to(_own_weights_limit(coarse, of_coarse, plan))
        limit = replace(limit, gap=_own_weights_gap(coarse, plan))
    return Logic(error, limit)


def _on_rounded_weights(
    fine: SideOutput, coarse: SideOutput, plan: Rounding | None, *, in_its_range: bool = True
) -> Tensor | None:
    """The finer side's output on the weights and inputs that the coarser one has."""
    can_be_upcast = fine.in_float64() is not None
    # Where the finer side cannot be upcast, its float32 is still far under the other's noise.
    if plan is None or (fine.is_lossy and not can_be_upcast):
        return None
    of_weights, of_inputs = coarse.precision, coarse.side.precision or fine.precision
    if not in_its_range:
        of_weights, of_inputs = digits_alone(of_weights), digits_alone(of_inputs)
    spec = RunSpec(
        f"with the other side's {coarse.precision} weights",
        ("rounded", of_weights),
        upcast_from=coarse.precision if can_be_upcast else None,
        round_inputs=of_inputs,
        round_weights=(tuple(plan.shared), of_weights),
    )
    return fine.rerun(spec)


def _float32_limit(observed: Observed) -> Limit:
    """The limit that the two would have if both were in float32."""
    coarse, fine = observed.source, observed.other
    noise = observed.noise.size * (SINGLE / roundoff(coarse.precision))
    if not fine.is_lossy:
        noise |= fine.rounding_noise() or noise
    limit = limit_from(Noise(noise, FLOAT64))
    if fine.in_float64() is None and (response := fine.response()):
        limit = limit.raised_to(limit_from(Noise(response, ONE_ULP)))
    return limit


def _kernels_limit(first: SideOutput, second: SideOutput) -> Limit:
    return limit_from(Noise(first.kernel_noise() | second.kernel_noise(), NARROW_KERNEL))


def fallback_gap(*sides: Side) -> Gap | None:
    """For the first side with a kernel that kept its 16 bits in a rerun in float64."""
    for side in sides:
        dtype = side.arithmetic.fallback
        if dtype is not None and dtype in HALF:
            kernels = [name for name, kept in side.arithmetic.fallbacks.items() if kept in HALF]
            where = f" in the {side.label}'s {listed(kernels)}, which takes no wider type"
            return unseen_below(dtype, where)
    return None


def _own_weights_limit(coarse: SideOutput, upcast: Tensor, plan: Rounding) -> Limit:
    """From the response to one ulp in the rounded weights that the other side does not hold."""
    response = RelativeError.even(0.0)
    runs = 0
    for seed in range(EXTRA_RUNS):
        name = ("unshared", seed) if seed else "unshared"  # as recordings have them
        perturbation = (plan.own_weights, seed)
        spec = RunSpec(FOR_NOISE, name, upcast_from=coarse.precision, perturb_weights=perturbation)
        if moved := coarse.rerun(spec):
            response |= coarse.between(upcast, moved)
            runs += 1
    is_steady = runs == EXTRA_RUNS and not is_few(coarse.elements)
    return limit_from(Noise(response, OWN_WEIGHTS if is_steady else OWN_WEIGHTS_BY_LUCK))


def _own_weights_gap(coarse: SideOutput, plan: Rounding) -> Gap:
    names = list(plan.own_weights)
    weights = f"{count(len(names), 'weight')} of the {coarse.label}"
    where = f" in {weights} with no equal on the other side ({listed(names)})"
    return unseen_below(coarse.precision, where)


def beneath_tf32(observed: Observed) -> Measured:
    """TF32 hides faults as 16 bits do. It rounds no weight for good, and float64 is free of it."""
    source, other = observed.source, observed.other
    limit = limit_from(observed.noise)
    basis = f"{limit.basis}, with TF32 on"
    of_source, of_other = source.in_float64(), other.in_float64()
    if of_source is None or of_other is None:
        gap = unseen_below("TF32", ": a side cannot be upcast")
        return Measured(Limit(limit.value, f"{basis}; {UNSEEN.format('TF32')}", gap))
    logic = Logic(source.between(of_source, of_other), _limit_without_tf32(observed))
    if not logic.agrees:
        hidden = logic.error / logic.limit.value
        return Measured(
            Limit(limit.value, basis), detail=REMAINS, hidden=hidden, in_float64=logic.error
        )
    return Measured(Limit(limit.value, f"{basis}; in float64 the two also agree"))


def _limit_without_tf32(observed: Observed) -> Limit:
    source, other = observed.source, observed.other
    # Where few operations take TF32, scaling its noise down leaves less than float32's own.
    noise = observed.noise.size * (SINGLE / roundoff(TF32_DIGITS)) | source.floor
    of_other = other.response() if other.has_tf32 else other.rounding_noise()
    if of_other:
        noise |= of_other & (noise * ROUNDING_FACTOR)
    return limit_from(Noise(noise, FLOAT64)).raised_to(_kernels_limit(source, other))
