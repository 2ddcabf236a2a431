"""The trials for two sides of which one can be read but not patched, as a dump of tensors.

Both are traced as they are, and matched by value. An error then reaches every later place, so the
noise that it is held against is all that has built up since the inputs.
"""

from __future__ import annotations

import bisect
from collections import Counter
from collections.abc import Iterable, Iterator, Set
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..backends.protocol import Capability
from ..core.alignment import alignments
from ..core.matches import Link, Match, Origin
from ..core.names import pattern
from ..core.taps import END, Tap
from ..core.thresholds import ALIKE, CERTAIN, NOTICEABLE, RELATED
from ..core.trace import Activation, Call, PaddingMasks, Trace
from ..limits.noise_floor import NoiseByPlace, NoiseFloor, larger_of
from ..limits.precision import emulating, plan_regime
from ..sides.runs import RunError, RunSpec
from .comparison import CallsSeen, Comparison, Hints
from .reference import LiveReference, Reference
from .sampling import BEHIND, Sampler
from .trials import Trials

# The activations of a fitting shape that are tried for one tensor, since a dump may be sparse.
AHEAD = 128


class _Fit(NamedTuple):
    link: Link
    cand: Activation
    partner: Activation  # whichever of the two is in the longer trace
    distance: float


class _Rerunnable(NamedTuple):
    """A traced side that can be run again."""

    tracer: Reference
    masks: PaddingMasks
    indices: dict[Match, int]  # of each match's activation in this side's trace


class UnpatchedTrials(Trials):
    @cached_property
    def _traced(self) -> tuple[LiveReference, Trace]:
        """The candidate, traced as a reference is."""
        outputs = replace(self.outputs, of_reference=self.outputs.of_candidate)
        tracer = LiveReference(self.candidate, outputs)
        sides = self.candidate, self.reference.side
        precision = self.regime.dtype or "float32"
        regime = plan_regime(self.modules.cand, self.modules.ref, precision, sides)
        return tracer, tracer.capture(regime, self.store)

    def _match(self, hints: Hints) -> Comparison:
        raised = None
        try:
            _, trace = self._traced
        except RunError as error:
            trace, raised = Trace.of((), ()), error
        errors, actual = {}, {}
        for link, cand in _ByValue(self.trace, trace, hints.masks, self.close).links():
            enclosing = cand.enclosing if cand.tap.edge == "in" else cand.tap.module
            match = Match(cand.tap, cand.tap, Origin(cand.tap, enclosing), cand.shape, (link,))
            errors[match] = match.errors(cand.kept.get(), hints.masks)
            actual[match] = cand.kept
        return Comparison(
            trace=self.trace,
            modules=self.modules,
            hints=hints,
            errors=errors,
            actual=actual,
            calls=Counter({module: len(calls) for module, calls in trace.calls.items()}),
            seen=_seen(trace, errors),
            raised=raised,
            noise=self.least_noise,
        )

    def noise(self, comparison: Comparison, wanted: Set[int], patched: Set[int]) -> NoiseFloor:
        """The larger of each side's own, and of what the 16 bits of the other would cost it."""
        measured: NoiseByPlace = {}
        for side in self._rerunnable(comparison):
            noise = self._built_up_in(side)
            for match, index in side.indices.items():
                if index in noise:
                    place = match.activation.index
                    measured[place] = noise[index] | measured.get(place, noise[index])
        return replace(self.least_noise, measured=measured, tried=frozenset(wanted))

    def _built_up_in(self, side: _Rerunnable) -> NoiseByPlace:
        """By the indices of that side's own trace."""
        wanted = set(side.indices.values())
        noise = side.tracer.noise(wanted, set(), side.masks) if wanted else {}
        if not self.digits.coarse:
            return noise
        # Inside, a tiny term may underflow at no cost to the output, which is judged apart.
        spec = emulating(side.tracer.side, self.digits.floor, in_its_range=True)
        if spec is None:
            return noise
        return larger_of(noise, side.tracer.response(spec, side.masks))

    def dependents(self, comparison: Comparison, match: Match) -> set[Match]:
        """As far as either side can be patched to show that."""
        for tracer, masks, indices in self._rerunnable(comparison):
            if Capability.PATCH not in tracer.side.can:
                continue
            tap = match.activation.tap if tracer is self.reference else match.tap
            moved = tracer.response(RunSpec("to see what depends on one tensor"), masks, tap)
            if moved:
                changed = {index for index, error in moved.items() if error.whole > NOTICEABLE}
                return {dependent for dependent, index in indices.items() if index in changed}
        return set()

    def _rerunnable(self, comparison: Comparison) -> Iterator[_Rerunnable]:
        matches = comparison.errors
        if Capability.RERUN in self.reference.side.can:
            indices = {match: match.activation.index for match in matches}
            yield _Rerunnable(self.reference, comparison.masks, indices)
        if Capability.RERUN in self.candidate.can and not comparison.raised:
            tracer, trace = self._traced
            by_tap = {activation.tap: activation.index for activation in trace.activations}
            yield _Rerunnable(tracer, {}, {match: by_tap[match.tap] for match in matches})


def _seen(trace: Trace, matches: Iterable[Match]) -> CallsSeen:
    taps = {match.tap for match in matches if match.tap.edge != END}
    judged = _judged_calls(trace, taps)
    if taps:
        judged += trace.calls[""]
    return CallsSeen(len(judged), {call.layer for call in judged}, trace.calls.keys())


def _judged_calls(trace: Trace, matched: set[Tap]) -> list[Call]:
    """A call is judged if its result is, or a later tensor, since that holds its error too."""
    calls = [call for of_layer in trace.calls.values() for call in of_layer if call.layer]
    last = -1
    if any(call.entries for call in calls):  # in a dump, no tensor is known to feed another
        indices = (
            activation.index for activation in trace.activations if activation.tap in matched
        )
        last = max(indices, default=-1)

    def is_judged(call: Call) -> bool:
        result = call.main("out")
        return result is not None and (result.tap in matched or result.index <= last)

    return list(filter(is_judged, calls))


def _inner(trace: Trace) -> list[Activation]:
    return [activation for activation in trace.activations if activation.tap.edge != END]


class _ByValue:
    """Goes through the shorter trace, and finds each of its tensors in the longer."""

    def __init__(self, ref: Trace, cand: Trace, masks: PaddingMasks, close: float) -> None:
        self._ref, self._cand, self._close = ref, cand, close
        self._sampler = Sampler(ref, masks)
        of_ref, of_cand = _inner(ref), _inner(cand)
        self._by_candidate = len(of_cand) <= len(of_ref)
        shorter, self._longer = (of_cand, of_ref) if self._by_candidate else (of_ref, of_cand)
        # A constant tensor would match any other of its value.
        self._sought = [tensor for tensor in shorter if np.ptp(tensor.kept.get()) != 0]
        self._fitting: dict[tuple[int, ...], list[Activation]] = {}

    def links(self) -> Iterator[tuple[Link, Activation]]:
        """Each with the candidate's activation, in the order of the shorter trace."""
        for fit in self._with_the_wrong_ones(self._agreeing()):
            yield fit.link, fit.cand
        for path, cand in self._cand.ends.items():
            ref = self._ref.ends.get(path)
            if ref and ref.shape == cand.shape:
                yield self._sampler.links(ref, cand.shape)[0], cand

    def _agreeing(self) -> dict[Activation, _Fit]:
        agreeing = {}
        cursor = 0
        for sought in self._sought:
            fit = _nearest(self._fits(sought, cursor))
            if fit and fit.distance <= self._close:
                agreeing[sought] = fit
                cursor = fit.partner.index
        return agreeing

    def _with_the_wrong_ones(self, agreeing: dict[Activation, _Fit]) -> Iterator[_Fit]:
        """The tensors that agree with none are placed among those that do."""
        taken = {fit.partner for fit in agreeing.values()}
        agreeing_names = {pattern(sought.tap.module) for sought in agreeing}
        tried_names = set()
        cursor = 0
        for position, sought in enumerate(self._sought):
            fit = agreeing.get(sought)
            name = pattern(sought.tap.module)
            # A name that agrees in no layer, as the scores' may not, is tried in the first alone.
            if fit is None and (name in agreeing_names or name not in tried_names):
                tried_names.add(name)
                free = [fit for fit in self._fits(sought, cursor) if fit.partner not in taken]
                stop = self._next_agreeing(position, agreeing)
                fit = self._likeliest(free, cursor, stop, may_guess=bool(agreeing))
            if fit is None:
                continue
            taken.add(fit.partner)
            if fit.distance < RELATED:
                cursor = fit.partner.index
            yield fit

    def _next_agreeing(self, position: int, agreeing: dict[Activation, _Fit]) -> int | None:
        """Its index in the longer trace."""
        for sought in self._sought[position:]:
            if sought in agreeing:
                return agreeing[sought].partner.index
        return None

    def _fits(self, sought: Activation, cursor: int) -> Iterator[_Fit]:
        """From `cursor` on, then just before it."""
        shape = sought.shape
        if shape not in self._fitting:
            self._fitting[shape] = [
                tensor for tensor in self._longer if alignments(tensor.shape, shape)
            ]
        fitting = self._fitting[shape]
        split = bisect.bisect_left(fitting, cursor, key=lambda tensor: tensor.index)
        ahead = fitting[split : split + AHEAD]
        behind = fitting[max(0, split - BEHIND) : split]
        for partner in (*ahead, *reversed(behind)):
            ref, cand = (partner, sought) if self._by_candidate else (sought, partner)
            values = cand.kept.get()
            for link in self._sampler.links(ref, cand.shape):
                yield _Fit(link, cand, partner, self._sampler.distance(link, values))

    def _likeliest(
        self, fits: list[_Fit], start: int, stop: int | None, *, may_guess: bool
    ) -> _Fit | None:
        """For a tensor that agrees with none: one like it, or else the next that is due."""
        nearest = _nearest(fits)
        if nearest is None or nearest.distance < ALIKE:
            return nearest
        due = [fit for fit in fits if _is_due(fit, start, stop)]
        if rescaled := self._in_other_units(due):
            return rescaled
        if nearest.distance < RELATED:
            return nearest
        return due[0] if due and may_guess else None

    def _in_other_units(self, fits: list[_Fit]) -> _Fit | None:
        unlikeness = {fit: self._sampler.unlikeness(fit.link, fit.cand.kept.get()) for fit in fits}
        best = min(fits, key=unlikeness.__getitem__, default=None)
        return best if best and unlikeness[best] < ALIKE else None


def _is_due(fit: _Fit, start: int, stop: int | None) -> bool:
    """Whether it is a whole tensor between the last that was placed and the next that agrees."""
    index = fit.partner.index
    return start <= index <= (stop or index) and not fit.link.alignment.crops


def _nearest(fits: Iterable[_Fit]) -> _Fit | None:
    best = None
    for fit in fits:
        if best is None or fit.distance < best.distance:
            best = fit
        if best.distance <= CERTAIN:
            break
    return best
