"""The measured tolerance for an output: a multiple of the models' own rounding noise."""

from __future__ import annotations

from dataclasses import replace
from functools import cache

import numpy as np

from ..backends.protocol import Capability
from ..core.relative_error import RelativeError
from ..core.tensors import HALF, Array, Tensor, roundoff
from ..core.thresholds import (
    FACTOR,
    NOT_ROUNDING,
    PERTURBED_FACTOR,
    QUANTISED_CEILING,
    ROUNDING_FACTOR,
    SINGLE,
    ULP_FACTOR,
    perturbed_factor,
)
from ..core.tolerances import Measure, Measured, Part, quiet_parts
from ..phrases import count, listed
from ..sides.side import Side
from ..verdict.causes import Cause
from ..verdict.gaps import Gap, GapKind
from .half_precision import REMAINS, beneath_half_precision, beneath_tf32, unseen_below
from .precision import emulating, plan_between
from .reruns import Reruns, View


class Noise:
    """Measures, for each output that differs, how much of a difference rounding explains."""

    def __init__(self, reference: Reruns, candidate: Reruns) -> None:
        self.reference, self.candidate = reference, candidate
        self._rounding = cache(plan_between)

    def __call__(self, path: str, ref: Tensor, cand: Tensor, mask: Array | None) -> Measured | None:
        views = [View(self.reference, path, ref, mask), View(self.candidate, path, cand, mask)]
        error = views[0].between(ref, cand)
        digits = [view.digits for view in views]
        measured, source = self._measure(views, error)
        if digits != [view.digits for view in views]:  # a rerun showed autocast or TF32
            measured, source = self._measure(views, error)
        if measured is None or error / measured.limit > 1:
            suspects = views
        else:  # a side that is random would pass its randomness off as noise
            suspects = source if measured.limit.whole > PERTURBED_FACTOR * SINGLE else []
        for view in suspects:
            apart = view.instability()
            if apart:
                return _unstable(view, apart)
        if measured is None or measured.hidden or error / measured.limit > 1:
            return measured
        if measured.limit.whole > NOT_ROUNDING and not any(view.digits in HALF for view in views):
            gap = Gap(GapKind.NOISE, facts=(f"{measured.limit.whole:.1%}",))
            measured = replace(measured, gap=gap)
        parts = quiet_parts(views[0].counted(ref))
        failures = (self._in_part(views, part, error) for part in parts)
        return next(filter(None, failures), measured)

    def _in_part(
        self, whole: list[View], part: Part, whole_error: RelativeError
    ) -> Measured | None:
        """A limit that the whole fails, if a part that is too small to show in it differs."""
        views = [replace(view, part=part.flat) for view in whole]
        if any(each.in_float64() for each in whole) and not any(
            view.in_float64() for view in views
        ):
            return None  # it is small since its terms cancel, and is mostly rounding
        error = views[0].between(views[0].plain, views[1].plain)
        measured = self._measure(views, error)[0] if error.whole else None
        if measured is None or measured.cause == "precision":
            return None
        # A part has few elements, so its noise may be small by luck.
        over = max(error / measured.limit, measured.hidden) / FACTOR
        # Many kernels, such as a sigmoid's, are exact to a rounding of 1, not of their result.
        unit = SINGLE if measured.hidden else max(roundoff(view.digits) for view in views)
        size = float(np.abs(views[0].counted(views[0].plain).values()).mean())
        if over <= 1 or error.whole * size <= FACTOR * unit * min(1, size * part.times):
            return None
        detail = (
            f"{count(len(part.slices), 'slice')} of axis {part.axis} "
            f"({listed(list(map(str, part.slices)))}), {part.times:,.0f} times smaller than the "
            f"whole, differ by {error.whole:.1e} relative"
        )
        return Measured(whole_error * (1 / over), measured.basis, detail=detail, of_part=True)

    def _measure(
        self, views: list[View], error: RelativeError
    ) -> tuple[Measured | None, list[View]]:
        """The limit, and the sides whose noise went into it."""
        # The coarser side's noise is what separates the two. In a tie it is the reference's.
        coarse, fine = sorted(views, key=lambda view: -roundoff(view.digits))
        if coarse.digits in HALF and Capability.RERUN not in coarse.reruns.side.can:
            return _emulated(fine, coarse), [fine]
        peers = [coarse, fine] if coarse.digits == fine.digits else [coarse]
        for view in peers:
            noise = view.noise(error)
            if noise is None:
                continue
            other = fine if view is coarse else coarse
            basis = f"{FACTOR} times the {view.label}'s rounding noise, from a rerun in float64"
            measured = Measured(noise * FACTOR, basis)
            if view.tf32:
                return beneath_tf32(view, other, measured, noise), [view]
            if view.precision in HALF:
                plan = self._rounding(other.reruns.side, view.reruns.side, view.precision)
                return beneath_half_precision(view, other, plan, measured, error, noise), [view]
            if error / measured.limit > 1:
                return _second_opinion(view, other, measured, error, noise), [view, other]
            return measured, [view]
        for view in peers:
            noise = view.sensitivity()
            if noise is not None:
                factor = ULP_FACTOR if view.precision in HALF else perturbed_factor(noise)
                basis = f"{factor} times the {view.label}'s response to a change of one ulp"
                return Measured(noise * factor, basis, gap=_not_upcast(view)), [view]
        return None, []


def _not_upcast(view: View) -> Gap | None:
    if view.precision == "float64":
        return None
    if view.digits in HALF:
        return unseen_below(view.digits, f", as the {view.label} cannot be upcast")
    return Gap(GapKind.NOT_UPCAST, side=view.label)


def _emulated(view: View, other: View) -> Measured | None:
    """The other side has 16 bits and cannot be rerun, so this one is made to round as it does."""
    dtype, spec = other.digits, emulating(view.reruns.side, other.digits)
    rounded = spec and view.pick(view.reruns.outputs(replace(spec, name=("emulated", dtype))))
    if not rounded:
        return None
    noise = view.between(view.plain, rounded) | other.floor
    if view.digits in HALF:  # it rounds so already, and the other side adds as much again
        noise |= (view.noise() or view.sensitivity() or noise) * 2
    basis = f"{ULP_FACTOR} times what rounding to {dtype} does to the {view.label}"
    gap = unseen_below(dtype, f", as the {other.label} cannot be upcast")
    return Measured(noise * ULP_FACTOR, basis, gap=gap)


def _second_opinion(
    view: View, other: View, measured: Measured, error: RelativeError, noise: RelativeError
) -> Measured:
    """The error is over one side's noise. It may be the other side's rounding."""
    either = f"{FACTOR} times the rounding noise of the {view.label} or {other.label}"
    first, second = view.in_float64(), other.in_float64()
    if first is None or second is None:
        # Against float64, what the rounding of this side's own inputs does is noise as well.
        moved = (other if other.precision == view.precision else view).sensitivity()
        if moved is None and Capability.RERUN not in other.reruns.side.can:
            basis = f"{PERTURBED_FACTOR} times the {view.label}'s rounding noise"
            return Measured(noise * PERTURBED_FACTOR, basis, gap=Gap(GapKind.NOT_RERUN))
        if moved is None:
            return measured
        return Measured(((noise | moved) * FACTOR) & (noise * ROUNDING_FACTOR), either)
    if view.between(first, second) / measured.limit > 1:
        unseen = view.unseen_noise(first) | other.unseen_noise(second) | other.fallback_noise()
        if unseen.whole > FACTOR * view.floor.whole:
            return Measured((noise | unseen) * FACTOR, either)
        return replace(measured, detail=REMAINS)
    basis = (
        f"{ROUNDING_FACTOR} times the {view.label}'s rounding noise, as the two agree in float64"
    )
    detail = (
        f"the two agree in float64, but the {other.label} loses {error / noise:,.0f} times as "
        "much to rounding; look for an unstable formula, autocast or TF32"
    )
    return Measured(noise * ROUNDING_FACTOR, basis, "precision", True, detail)


def _unstable(view: View, apart: float) -> Measured:
    training = [
        layer.path or layer.type
        for model in view.reruns.side.models
        for layer in model.layers()
        if layer.training
    ]
    cause: Cause = "training-mode"
    side = view.reruns.side
    if training:
        remedy = f"{training[0]} is in training mode, so call .eval()"
    elif side.seed is not None:
        remedy = "seed= does not reach it; look for a generator of its own, or state that it keeps"
    elif side.arithmetic.samples:
        cause, remedy = "sampling", "it draws random numbers, so give both sides one seed: seed=0"
    else:
        remedy = (
            "look for dropout that ignores eval mode, or state kept between calls; if it samples, "
            "give seed=0"
        )
    detail = f"two runs of the {view.label} differ by {apart:.1e} relative; {remedy}"
    basis = f"not measured, since the {view.label} disagrees with itself"
    limit, hidden = view.floor * FACTOR, float("inf")
    return Measured(limit, basis, cause, False, detail, hidden, random_side=view.label)


def unless_quantised(measure: Measure, *sides: Side) -> Measure:
    """One ulp can move a value to the next integer, and 16-bit noise is as large as such a step."""

    def capped(path: str, ref: Tensor, cand: Tensor, mask: Array | None) -> Measured | None:
        measured = measure(path, ref, cand, mask)
        quantised = [side.label for side in sides if side.quantised]
        if not quantised or (measured and measured.random_side):
            return measured
        limit = RelativeError.even(QUANTISED_CEILING)
        if measured is None or measured.limit.whole > QUANTISED_CEILING:
            measured = Measured(limit, "no more than float32 rounding, as a side is quantised")
        detail = (
            f"the {quantised[0]} is quantised, so it is another model; give atol= to say how "
            "much error is acceptable. parity.bisect ranks the layers by the error that each adds"
        )
        return replace(measured, cause="precision", confirmed=False, detail=detail)

    return capped
