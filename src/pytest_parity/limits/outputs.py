"""The limit for an output, from reruns of the two sides."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np

from ..core.relative_error import RelativeError
from ..core.tensors import HALF, Array, Tensor, roundoff
from ..core.thresholds import (
    BOTH_ROUND,
    FACTOR,
    NOT_ROUNDING,
    PERTURBED_FACTOR,
    QUANTISED_CEILING,
    SINGLE,
)
from ..core.tolerances import QuietSlices, quiet_slices
from ..phrases import count, listed
from ..sides.side import Side
from ..verdict.causes import Cause
from ..verdict.gaps import Gap
from ..verdict.kinds import GapKind
from .cancelling import where_terms_cancel
from .chaos import where_chaotic
from .half_precision import beneath_half_precision, beneath_tf32
from .ladder import (
    EITHER_SIDE,
    EMULATED,
    FLOAT64,
    ONE_SIDE_ONLY,
    ONE_ULP,
    SAME_LOGIC,
    Limit,
    Noise,
    Rung,
    allowing_for_luck,
    climb,
    is_few,
    limit_from,
)
from .measured import REMAINS, Measure, Measured
from .precision import emulating, plan_between
from .reruns import Reruns
from .side_output import Observed, SideOutput


@dataclass(frozen=True)
class _BothOutputs:
    """One output of both sides, and the ways to observe its noise."""

    ref: SideOutput
    cand: SideOutput

    @cached_property
    def error(self) -> RelativeError:
        return self.ref.between(self.ref.plain, self.cand.plain)

    @property
    def digits(self) -> tuple[str, str]:
        return self.ref.digits, self.cand.digits

    @property
    def coarse_and_fine(self) -> tuple[SideOutput, SideOutput]:
        """The coarser side's noise is what separates the two. In a tie it is the reference's."""
        if roundoff(self.cand.digits) > roundoff(self.ref.digits):
            return self.cand, self.ref
        return self.ref, self.cand

    def within(self, part: Array) -> _BothOutputs:
        return _BothOutputs(replace(self.ref, part=part), replace(self.cand, part=part))

    def can_be_upcast(self) -> bool:
        return self.ref.in_float64() is not None or self.cand.in_float64() is not None

    def observe(self) -> Observed | None:
        coarse, fine = self.coarse_and_fine
        if coarse.is_lossy and not coarse.can_be_rerun:
            return climb({EMULATED: lambda: _emulated(fine, coarse)})
        # A side with more digits says nothing of the other's noise.
        sources = [(coarse, fine)]
        if fine.digits == coarse.digits:
            sources.append((fine, coarse))

        def against_float64() -> Observed | None:
            for source, other in sources:
                if size := source.rounding_noise(self.error):
                    return Observed(source.as_noise(size, FLOAT64, other.label), source, other)
            return None

        def one_ulp_away() -> Observed | None:
            for source, other in sources:
                if size := source.response():
                    return Observed(source.as_noise(size, ONE_ULP, other.label), source, other)
            return None

        return climb({FLOAT64: against_float64, ONE_ULP: one_ulp_away})


def _emulated(source: SideOutput, dump: SideOutput) -> Observed | None:
    """The `dump` has 16 bits and cannot be upcast, so the `source` is made to round as it does."""
    dtype = dump.digits
    spec = emulating(source.side, dtype)
    if spec is None:
        return None
    rounded = source.rerun(replace(spec, name=("emulated", dtype)))
    if rounded is None:
        return None
    size = source.between(source.plain, rounded) | dump.floor
    if source.is_lossy:  # it rounds so already, and the rerun changed little
        size |= (source.rounding_noise() or source.response() or size) * BOTH_ROUND
    return Observed(Noise(size, EMULATED, source.label, dump.label, dtype), source, dump)


def _with_emulated_rounding(limit: Limit, both: _BothOutputs) -> Limit:
    """A response to the inputs misses the rounding of 16-bit weights, which no mean averages out.

    With no float input, it was the weights that were moved.
    """
    coarse, fine = both.coarse_and_fine
    if coarse.precision not in HALF or fine.is_lossy or not coarse.side.inputs.has_floats():
        return limit
    emulated = _emulated(fine, coarse)
    return limit_from(emulated.noise).raised_to(limit) if emulated else limit


class OutputLimits:
    """A `Measure`: for each output that differs, how much of a difference rounding explains."""

    def __init__(self, reference: Reruns, candidate: Reruns) -> None:
        self._reference, self._candidate = reference, candidate
        self._plan_between = cache(plan_between)

    def __call__(self, path: str, ref: Tensor, cand: Tensor, mask: Array | None) -> Measured | None:
        both = _BothOutputs(
            SideOutput(self._reference, path, ref, mask),
            SideOutput(self._candidate, path, cand, mask),
        )
        measured, sources = self._measure_whole(both)
        for output in _may_be_random(both, measured, sources):
            if apart := output.instability():
                return _of_random_side(output, apart)
        if measured is None or not measured.passes(both.error):
            return measured
        for slices in quiet_slices(both.ref.counted(ref)):
            if failure := self._failure_in(slices, both):
                return failure
        return _noting_large_noise(measured, both)

    def _measure_whole(self, both: _BothOutputs) -> tuple[Measured | None, list[SideOutput]]:
        digits = both.digits
        measured, sources = self._measure(both)
        if both.digits != digits:  # a rerun showed autocast or TF32
            measured, sources = self._measure(both)
        if not _fails_in_16_bits_alone(both, measured):
            return measured, sources
        coarse, fine = both.coarse_and_fine
        plan = self._plan_between(fine.side, coarse.side, coarse.precision)
        limit = where_terms_cancel(coarse, fine, plan) if _may_cancel(coarse, fine) else None
        if not (limit and limit.allows(both.error)) and not is_few(coarse.elements):
            limit = where_chaotic(coarse, fine, plan, both.error)
        if limit and limit.allows(both.error):
            return Measured(limit), [coarse, fine]
        return measured, sources

    def _measure(self, both: _BothOutputs) -> tuple[Measured | None, list[SideOutput]]:
        """With the sides whose noise went into the limit."""
        observed = both.observe()
        if observed is None:
            return None, []
        source, other = observed.source, observed.other
        limit = limit_from(observed.noise)
        if observed.noise.rung is ONE_ULP and not limit.allows(both.error):
            limit = _with_emulated_rounding(limit, both)
        if observed.noise.rung is not FLOAT64:
            return Measured(limit), [source]
        if source.has_tf32:
            return beneath_tf32(observed), [source]
        if source.precision in HALF:
            plan = self._plan_between(other.side, source.side, source.precision)
            return beneath_half_precision(observed, plan, both.error), [source]
        if limit.allows(both.error):
            return Measured(limit), [source]
        return _second_opinion(observed, both.error), [source, other]

    def _failure_in(self, slices: QuietSlices, whole: _BothOutputs) -> Measured | None:
        """A limit that the whole fails, if slices that are too small to show in it differ."""
        part = whole.within(slices.flat)
        if whole.can_be_upcast() and not part.can_be_upcast():
            return None  # it is small since its terms cancel, and is mostly rounding
        if not part.error.whole:
            return None
        measured, _ = self._measure(part)
        if measured is None or measured.cause == "precision":
            return None
        used = allowing_for_luck(_times_the_limit(part, slices, measured))
        if used <= 1:
            return None
        detail = (
            f"{count(len(slices.indices), 'slice')} of axis {slices.axis} "
            f"({listed(list(map(str, slices.indices)))}), {slices.times:,.0f} times smaller than "
            f"the whole, differ by {part.error.whole:.1e} relative"
        )
        limit = Limit(whole.error * (1 / used), measured.limit.basis)
        return Measured(limit, detail=detail, of_part=True)


def _fails_in_16_bits_alone(both: _BothOutputs, measured: Measured | None) -> bool:
    """Whether a 16-bit output is about to fail, with no fault shown in float64."""
    coarse, _ = both.coarse_and_fine
    if coarse.precision not in HALF:
        return False
    return measured is None or not (measured.hidden or measured.limit.allows(both.error))


def _may_cancel(coarse: SideOutput, fine: SideOutput) -> bool:
    """Among many elements, only if the noise is over the ceiling and a finer side can say why."""
    if is_few(coarse.elements):
        return True
    return not fine.is_lossy and coarse.in_float64() is None


def _times_the_limit(part: _BothOutputs, slices: QuietSlices, measured: Measured) -> float:
    """The worse of the part's errors, as it ran and in float64, each against its own limit."""
    size = _mean_size(part.ref, part.ref.plain)
    # Many kernels, such as a sigmoid's, are exact to a rounding of 1, not of their result.
    excused = FACTOR * min(1, size * slices.times)
    times = 0.0
    if part.error.whole * size > excused * max(map(roundoff, part.digits)):
        times = part.error / measured.limit.value
    if measured.in_float64:
        coarse, _ = part.coarse_and_fine
        # Where terms cancel, rounded weights may leave the part many times larger.
        size = _mean_size(coarse, coarse.in_float64() or coarse.plain)
        if measured.in_float64.whole * size > excused * SINGLE:
            times = max(times, measured.hidden)
    return times


def _mean_size(output: SideOutput, tensor: Tensor) -> float:
    return float(np.abs(output.counted(tensor).values()).mean())


def _noting_large_noise(measured: Measured, both: _BothOutputs) -> Measured:
    allowed = measured.limit.value.whole
    if allowed <= NOT_ROUNDING or both.ref.is_lossy or both.cand.is_lossy:
        return measured
    gap = Gap(GapKind.NOISE, facts=(f"{allowed:.1%}",))
    return replace(measured, limit=replace(measured.limit, gap=gap))


def _second_opinion(observed: Observed, error: RelativeError) -> Measured:
    """The error is over one side's noise. It may be the other side's rounding."""
    source, other, noise = observed.source, observed.other, observed.noise
    of_source, of_other = source.in_float64(), other.in_float64()
    if of_source is None or of_other is None:
        return Measured(_without_float64(observed))
    limit = limit_from(noise)
    if limit.allows(source.between(of_source, of_other)):
        detail = (
            f"the two agree in float64, but the {other.label} loses {error / noise.size:,.0f} "
            "times as much to rounding; look for an unstable formula, autocast or TF32"
        )
        return Measured(_limit_on(SAME_LOGIC, noise), "precision", confirmed=True, detail=detail)
    unreached = source.unreached_noise(of_source) | other.unreached_noise(of_other)
    unreached |= other.kernel_noise()
    if unreached.whole > FACTOR * source.floor.whole:
        return Measured(_limit_on(EITHER_SIDE, replace(noise, size=noise.size | unreached)))
    return Measured(limit, detail=REMAINS)


def _without_float64(observed: Observed) -> Limit:
    """The other side cannot be upcast, so its response to one ulp stands for its noise."""
    source, other, noise = observed.source, observed.other, observed.noise
    # Against a float64 side, what the rounding of the source's own inputs does is noise as well.
    responding = other if other.precision == source.precision else source
    response = responding.response()
    if response is None:
        return limit_from(noise) if other.can_be_rerun else _limit_on(ONE_SIDE_ONLY, noise)
    limit = _limit_on(EITHER_SIDE, replace(noise, size=noise.size | response))
    # It gets no more room than it would if it were shown to agree in float64.
    return replace(limit, value=limit.value & _limit_on(SAME_LOGIC, noise).value)


def _limit_on(rung: Rung, noise: Noise) -> Limit:
    return limit_from(replace(noise, rung=rung))


def _may_be_random(
    both: _BothOutputs, measured: Measured | None, sources: list[SideOutput]
) -> list[SideOutput]:
    """Randomness may be the cause of a failure, or may have passed itself off as noise."""
    if measured is None or not measured.limit.allows(both.error):
        return [both.ref, both.cand]
    is_tight = measured.limit.value.whole <= PERTURBED_FACTOR * SINGLE
    return [] if is_tight else sources


def _of_random_side(output: SideOutput, apart: float) -> Measured:
    cause, remedy = _why_random(output.side)
    least = limit_from(Noise(output.floor, FLOAT64))
    return Measured(
        replace(least, basis=f"not measured, since the {output.label} disagrees with itself"),
        cause,
        detail=f"two runs of the {output.label} differ by {apart:.1e} relative; {remedy}",
        hidden=float("inf"),
        random_side=output.label,
    )


def _why_random(side: Side) -> tuple[Cause, str]:
    """The cause, and the remedy."""
    for model in side.models:
        for layer in model.layers():
            if layer.training:
                name = layer.path or layer.type
                return "training-mode", f"{name} is in training mode, so call .eval()"
    if side.seed is not None:
        remedy = "seed= does not reach it; look for a generator of its own, or state that it keeps"
        return "training-mode", remedy
    if side.arithmetic.samples:
        return "sampling", "it draws random numbers, so give both sides one seed: seed=0"
    remedy = (
        "look for dropout that ignores eval mode, or state kept between calls; if it samples, "
        "give seed=0"
    )
    return "training-mode", remedy


def unless_quantised(measure: Measure, *sides: Side) -> Measure:
    """One ulp can move a value to the next integer, and 16-bit noise is as large as such a step."""

    def capped(path: str, ref: Tensor, cand: Tensor, mask: Array | None) -> Measured | None:
        measured = measure(path, ref, cand, mask)
        quantised = [side.label for side in sides if side.quantised]
        if not quantised or (measured and measured.random_side):
            return measured
        if measured is None or measured.limit.value.whole > QUANTISED_CEILING:
            basis = "no more than float32 rounding, as a side is quantised"
            measured = Measured(Limit(RelativeError.even(QUANTISED_CEILING), basis))
        detail = (
            f"the {quantised[0]} is quantised, so it is another model; give atol= to say how "
            "much error is acceptable. parity.bisect ranks the layers by the error that each adds"
        )
        return replace(measured, cause="precision", confirmed=False, detail=detail)

    return capped
