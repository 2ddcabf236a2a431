"""The measured tolerance for an output: a multiple of the models' own rounding noise."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache

from ..models.recordings.scopes import Unrecorded, extra
from ..numerics.masks import select
from ..numerics.spread import Spread, spread
from ..numerics.tensors import HALF, Array, Tensor, coarsest, roundoff
from ..numerics.tolerances import Measured
from .reruns import Outputs, Reruns
from .rounding import Rounding, plan_rounding, take_inventory

# Correct code has reached 5 times the noise, and the faintest fault over 200.
FACTOR = 8
# Moving the inputs by one ulp sees less of the noise than float64 does.
NUDGE_FACTOR = 64
# An honest but careless kernel, such as a DFT by matrix, loses up to this much more.
ROUNDING_FACTOR = 256
# A whole ulp is some 3.5 times a rounding error, so this is near FACTOR times that.
ULP_FACTOR = 3
# With fewer elements, one run's noise may be small by luck.
FEW_ELEMENTS = 16
EXTRA_RUNS = 3
SINGLE = roundoff("float32")
# TF32 multiplies with the digits of float16.
TF32_DIGITS = "float16"
UNSTEADY = "not measured, since the {} disagrees with itself"
REMAINS = "the difference remains when both sides run in float64"


def ceiling(precision: str) -> float:
    """Noise above this is not rounding: the rerun computed something else."""
    return max(1e-3, 32 * roundoff(precision))


@dataclass(frozen=True)
class _View:
    """One side's part in one output."""

    reruns: Reruns
    path: str
    plain: Tensor
    mask: Array | None

    @property
    def label(self) -> str:
        return self.reruns.side.label

    @property
    def precision(self) -> str:
        dtype = coarsest(self.plain.dtype, self.reruns.side.precision)
        return {"complex64": "float32", "complex128": "float64"}.get(dtype, dtype)

    @property
    def tf32(self) -> bool:
        return self.precision == "float32" and self.reruns.side.tf32

    @property
    def digits(self) -> str:
        """The dtype whose rounding the side's arithmetic has."""
        return TF32_DIGITS if self.tf32 else self.precision

    @property
    def floor(self) -> Spread:
        return Spread.even(roundoff(self.precision))

    def pick(self, outputs: Outputs) -> Tensor | None:
        tensor = outputs.get(self.path)
        return tensor if tensor is not None and tensor.shape == self.plain.shape else None

    def between(self, first: Tensor, second: Tensor) -> Spread:
        return spread(select(first, self.mask), select(second, self.mask))

    def wide(self) -> Tensor | None:
        # Keras computes in its own dtype, even where the code around it hands back float64.
        if any(model.framework == "keras" for model in self.reruns.side.models):
            return None
        wide = self.pick(self.reruns.wide(self.precision))
        if wide is None or self.between(wide, self.plain).whole > ceiling(self.digits):
            return None
        return wide

    def noise(self, error: Spread | None = None) -> Spread | None:
        wide = self.wide()
        if wide is None:
            return None
        noise = self.between(wide, self.plain) | self.floor
        if not self.is_small() or (error is not None and error / noise <= FACTOR):
            return noise  # further runs could only raise it
        return noise | (self.sensitivity() or noise)

    def is_small(self) -> bool:
        return select(self.plain, self.mask).size < FEW_ELEMENTS

    def unseen_noise(self, wide: Tensor) -> Spread:
        """The noise of a float32 core that the rerun did not reach, such as a compiled kernel.

        The sign of one is a rerun that changed nothing but the last rounding.
        """
        if self.between(wide, self.plain).whole > self.floor.whole:
            return self.floor
        return self.sensitivity() or self.floor

    def sensitivity(self) -> Spread | None:
        noise = self.floor
        side = self.reruns.side
        if side.precision is None and "float32" in side.inputs.float_dtypes():
            noise |= Spread.even(SINGLE)  # even if the result leaves as a Python float
        for seed in range(EXTRA_RUNS if self.is_small() else 1):
            moved = self.pick(self.reruns.nudged(seed))
            if moved is None:
                return None
            noise |= self.between(self.plain, moved)
        return noise if noise.whole <= ceiling(self.digits) else None

    def instability(self) -> float:
        """How far the side is from itself, beyond what the order of a parallel sum explains."""
        again = self.pick(self.reruns.again())
        apart = self.between(self.plain, again).whole if again is not None else 0.0
        if again is None or apart == 0:
            return 0.0
        first, second = (self.pick(self.reruns.wide(self.precision, n)) for n in (0, 1))
        if first is not None and second is not None:
            random = self.between(first, second).whole > SINGLE
            # State that only the first run met, such as a patch not yet made, shows as well.
            later = (self.between(first, again) | self.floor).whole
            settled = apart > later * (NUDGE_FACTOR if self.is_small() else FACTOR)
            return apart if random or settled else 0.0
        return apart if apart > NUDGE_FACTOR * roundoff(self.digits) else 0.0


class Noise:
    """Measures, for each output that differs, how much of a difference rounding explains."""

    def __init__(self, reference: Reruns, candidate: Reruns) -> None:
        self.reference, self.candidate = reference, candidate
        self._rounding = cache(_plan)

    def __call__(self, path: str, ref: Tensor, cand: Tensor, mask: Array | None) -> Measured | None:
        views = [_View(self.reference, path, ref, mask), _View(self.candidate, path, cand, mask)]
        # The coarser side's noise is what separates the two. In a tie it is the reference's.
        coarse, fine = sorted(views, key=lambda view: -roundoff(view.digits))
        error = views[0].between(ref, cand)
        measured, source = self._measure(coarse, fine, error)
        if measured is None or error / measured.limit > 1:
            suspects = views
        else:  # a side that is random would pass its randomness off as noise
            suspects = source if measured.limit.whole > NUDGE_FACTOR * SINGLE else []
        for view in suspects:
            apart = view.instability()
            if apart:
                return _unstable(view, apart)
        return measured

    def _measure(
        self, coarse: _View, fine: _View, error: Spread
    ) -> tuple[Measured | None, list[_View]]:
        """The limit, and the sides whose noise went into it."""
        peers = [coarse, fine] if coarse.digits == fine.digits else [coarse]
        for view in peers:
            noise = view.noise(error)
            if noise is None:
                continue
            other = fine if view is coarse else coarse
            basis = f"{FACTOR} times the {view.label}'s rounding noise, from a rerun in float64"
            measured = Measured(noise * FACTOR, basis)
            if view.tf32:
                return _beneath_tf32(view, other, measured, noise), [view]
            if view.precision in HALF:
                return self._beneath_half_precision(view, other, measured, noise), [view]
            if error / measured.limit > 1:
                return _second_opinion(view, other, measured, error, noise), [view, other]
            return measured, [view]
        for view in peers:
            noise = view.sensitivity()
            if noise is not None:
                factor = ULP_FACTOR if view.precision in HALF else NUDGE_FACTOR
                basis = f"{factor} times the {view.label}'s response to a change of one ulp"
                return Measured(noise * factor, basis), [view]
        return None, []

    def _beneath_half_precision(
        self, coarse: _View, fine: _View, measured: Measured, noise: Spread
    ) -> Measured:
        """16-bit noise hides real faults, so compare both sides in float64 as well."""
        dtype = coarse.precision
        plan = self._rounding(fine.reruns, coarse.reruns, dtype)
        theirs = coarse.wide()
        ours = None
        if plan is not None and fine.wide() is not None:
            inputs = coarse.reruns.side.precision or fine.precision
            ours = fine.pick(
                fine.reruns.run(
                    ("rounded", dtype),
                    lambda model: model.rounded(plan.shared, dtype),
                    wide=dtype,
                    alter=lambda tensor: tensor.astype(inputs),
                )
            )
        if plan is None or ours is None or theirs is None:
            return replace(
                measured, basis=f"{measured.basis}; a fault below {dtype} noise is unseen"
            )

        single = noise * (SINGLE / roundoff(dtype))
        own = None if fine.digits in HALF else fine.noise()
        limit = (single | (own or single)) * FACTOR
        logic = fine.between(ours, theirs)
        if logic / limit > 1 and plan.unshared:
            moved = coarse.pick(
                coarse.reruns.run("unshared", lambda m: m.nudged(plan.unshared, 0), wide=dtype)
            )
            limit |= limit if moved is None else fine.between(theirs, moved) * ULP_FACTOR
        if logic / limit <= 1:
            return replace(measured, basis=f"{measured.basis}, in which the two also agree")
        detail = (
            f"rerun in float64 with the same {dtype} weights, the two still differ by "
            f"{logic.whole:.1e} relative, where rounding explains {limit.whole:.1e}"
        )
        return replace(measured, hidden=logic / limit, detail=detail)


def _plan(fine: Reruns, coarse: Reruns, dtype: str) -> Rounding | None:
    if len(fine.side.models) != 1 or len(coarse.side.models) != 1:
        return None
    try:
        with extra("inventory"):
            return plan_rounding(*(take_inventory(e.side.models[0], dtype) for e in (fine, coarse)))
    except Unrecorded:
        return None


def _beneath_tf32(view: _View, other: _View, measured: Measured, noise: Spread) -> Measured:
    """TF32 hides faults as 16 bits do. It rounds no weight for good, and float64 is free of it."""
    basis = f"{measured.basis}, with TF32 on"
    ours, theirs = view.wide(), other.wide()
    if ours is None or theirs is None:
        return replace(measured, basis=f"{basis}; a fault below TF32 noise is unseen")
    # Where few operations take TF32, scaling its noise down leaves less than float32's own.
    single = noise * (SINGLE / roundoff(TF32_DIGITS)) | view.floor
    own = (other.sensitivity() if other.tf32 else other.noise()) or single
    limit = (single | (own & single * ROUNDING_FACTOR)) * FACTOR
    logic = view.between(ours, theirs) / limit
    if logic > 1:
        return replace(measured, basis=basis, hidden=logic, detail=REMAINS)
    return replace(measured, basis=f"{basis}; in float64 the two also agree")


def _second_opinion(
    view: _View, other: _View, measured: Measured, error: Spread, noise: Spread
) -> Measured:
    """The error is over one side's noise. It may be the other side's rounding."""
    either = f"{FACTOR} times the rounding noise of the {view.label} or {other.label}"
    ours, theirs = view.wide(), other.wide()
    if ours is None or theirs is None:
        # Against float64, what the rounding of this side's own inputs does is noise as well.
        moved = (other if other.precision == view.precision else view).sensitivity()
        if moved is None:
            return measured
        return Measured(((noise | moved) * FACTOR) & (noise * ROUNDING_FACTOR), either)
    if view.between(ours, theirs) / measured.limit > 1:
        unseen = view.unseen_noise(ours) | other.unseen_noise(theirs)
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


def _unstable(view: _View, apart: float) -> Measured:
    training = [
        layer.path or layer.type
        for model in view.reruns.side.models
        for layer in model.layers()
        if layer.training
    ]
    remedy = (
        f"{training[0]} is in training mode, so call .eval()"
        if training
        else "look for dropout that ignores eval mode, sampling, or state kept between calls"
    )
    detail = f"two runs of the {view.label} differ by {apart:.1e} relative; {remedy}"
    basis = UNSTEADY.format(view.label)
    return Measured(view.floor * FACTOR, basis, "training-mode", False, detail, float("inf"))
