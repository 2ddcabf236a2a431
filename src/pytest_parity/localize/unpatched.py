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
from ..core.taps import END
from ..core.thresholds import CERTAIN, NOTICEABLE, RELATED
from ..core.trace import Activation, PaddingMasks, Trace
from ..limits.noise_floor import NoiseFloor
from ..limits.precision import emulating, plan_regime
from ..sides.runs import RunError, RunSpec
from .comparison import Comparison, Hints, Seen
from .reference import LiveReference, Noise, Reference
from .sampling import BEHIND, Sampler
from .trials import Trials

# The activations of a fitting shape that are tried for one tensor, since a dump may be sparse.
AHEAD = 128


class _Fit(NamedTuple):
    link: Link
    cand: Activation
    other: Activation  # whichever of the two is in the longer trace
    distance: float


class UnpatchedTrials(Trials):
    @cached_property
    def _traced(self) -> tuple[LiveReference, Trace]:
        """The candidate, traced as a reference is."""
        outputs = replace(self.outputs, of_reference=self.outputs.of_candidate)
        tracer, modules = LiveReference(self.candidate, outputs), self.modules
        sides = self.candidate, self.reference.side
        regime = plan_regime(modules.cand, modules.ref, self.regime.dtype or "float32", sides)
        return tracer, tracer.capture(regime, self.store)

    def _match(self, hints: Hints) -> Comparison:
        try:
            trace, raised = self._traced[1], None
        except RunError as error:
            trace, raised = Trace.of((), ()), error
        errors, actual = {}, {}
        for link, cand in _ByValue(self.trace, trace, hints.masks, self.close).links():
            enclosing = cand.enclosing if cand.tap.edge == "in" else cand.tap.module
            match = Match(cand.tap, cand.tap, Origin(cand.tap, enclosing), cand.shape, (link,))
            errors[match], actual[match] = match.errors(cand.kept.get(), hints.masks), cand.kept
        calls = Counter({module: len(each) for module, each in trace.calls.items()})
        shown = errors, actual, calls, _seen(trace, errors), raised
        return Comparison(self.trace, self.modules, hints, *shown, self.least_noise)

    def noise(self, found: Comparison, wanted: Set[int], patched: Set[int]) -> NoiseFloor:
        """The larger of each side's own, and of what the 16 bits of the other would cost it."""
        measured: Noise = {}
        for side, masks, indices in self._sides(found):
            own = side.noise(set(indices.values()), set(), masks) if indices else {}
            spec = emulating(side.side, self.digits.floor) if self.digits.coarse else None
            for noise in (own, side.response(spec, masks) if spec else {}):
                for match, index in indices.items():
                    at = match.activation.index
                    if index in noise:
                        measured[at] = noise[index] | measured.get(at, noise[index])
        return replace(self.least_noise, measured=measured, tried=frozenset(wanted))

    def dependents(self, found: Comparison, match: Match) -> set[Match]:
        """As far as either side can be patched to show that."""
        for side, masks, indices in self._sides(found):
            tap = match.activation.tap if side is self.reference else match.tap
            spec = RunSpec("to see what depends on one tensor")
            moved = side.response(spec, masks, tap) if Capability.PATCH in side.side.can else {}
            if moved:
                return {m for m, i in indices.items() if i in moved and moved[i].whole > NOTICEABLE}
        return set()

    def _sides(
        self, found: Comparison
    ) -> Iterator[tuple[Reference, PaddingMasks, dict[Match, int]]]:
        """Those that can be rerun, with the index of each match in their traces."""
        if Capability.RERUN in self.reference.side.can:
            yield self.reference, found.masks, {m: m.activation.index for m in found.errors}
        if Capability.RERUN in self.candidate.can and not found.raised:
            tracer, trace = self._traced
            by_tap = {each.tap: each.index for each in trace.activations}
            yield tracer, {}, {match: by_tap[match.tap] for match in found.errors}


def _seen(trace: Trace, matches: Iterable[Match]) -> Seen:
    """A call is judged if its result is, or a later tensor, since that holds its error too."""
    taps = {match.tap for match in matches if match.tap.edge != END}
    last = max((each.index for each in trace.activations if each.tap in taps), default=-1)
    calls = [call for each in trace.calls.values() for call in each if call.layer]
    results = ((call, call.main("out")) for call in calls)
    computes = any(call.entries for call in calls)  # in a dump, no tensor is known to feed another
    judged = [
        c for c, out in results if out and (out.tap in taps or (computes and out.index <= last))
    ]
    judged += trace.calls[""] if taps else []
    return Seen(len(judged), {call.layer for call in judged}, trace.calls.keys())


class _ByValue:
    """Goes through the shorter trace, and finds each of its tensors in the longer."""

    def __init__(self, ref: Trace, cand: Trace, masks: PaddingMasks, close: float) -> None:
        self._ref, self._cand, self._close = ref, cand, close
        self._sampler = Sampler(ref, masks)
        inner = [[a for a in each.activations if a.tap.edge != END] for each in (cand, ref)]
        self._by_candidate = len(inner[0]) <= len(inner[1])
        few, self._many = inner if self._by_candidate else inner[::-1]
        self._few = [each for each in few if np.ptp(each.kept.get()) != 0]
        self._fitting: dict[tuple[int, ...], list[Activation]] = {}

    def links(self) -> Iterator[tuple[Link, Activation]]:
        """Each with the candidate's activation, in the order of the shorter trace."""
        agreeing: dict[Activation, _Fit] = {}
        cursor = 0
        for own in self._few:
            fit = self._nearest(self._fits(own, cursor))
            if fit and fit.distance <= self._close:
                agreeing[own], cursor = fit, fit.other.index
        taken, cursor = {fit.other for fit in agreeing.values()}, 0
        # A name that agrees in no layer, as the scores' may not, is tried in the first alone.
        usual, tried = {pattern(each.tap.module) for each in agreeing}, set()
        for position, own in enumerate(self._few):
            fit, kind = agreeing.get(own), pattern(own.tap.module)
            if fit is None and (kind in usual or kind not in tried):
                tried.add(kind)
                later = (
                    agreeing[each].other.index for each in self._few[position:] if each in agreeing
                )
                free = [each for each in self._fits(own, cursor) if each.other not in taken]
                fit = self._likeliest(free, cursor, next(later, None), bool(agreeing))
            if fit:
                taken.add(fit.other)
                cursor = fit.other.index if fit.distance < RELATED else cursor
                yield fit.link, fit.cand
        for path, cand in self._cand.ends.items():
            if path in self._ref.ends and self._ref.ends[path].shape == cand.shape:
                yield self._sampler.links(self._ref.ends[path], cand.shape)[0], cand

    def _fits(self, own: Activation, cursor: int) -> Iterator[_Fit]:
        """From `cursor` on, then just before it."""
        if own.shape not in self._fitting:
            self._fitting[own.shape] = [
                each for each in self._many if alignments(each.shape, own.shape)
            ]
        fitting = self._fitting[own.shape]
        split = bisect.bisect_left(fitting, cursor, key=lambda each: each.index)
        for other in (
            *fitting[split : split + AHEAD],
            *fitting[max(0, split - BEHIND) : split][::-1],
        ):
            ref, cand = (other, own) if self._by_candidate else (own, other)
            values = cand.kept.get()
            for link in self._sampler.links(ref, cand.shape):
                yield _Fit(link, cand, other, self._sampler.distance(link, values))

    @staticmethod
    def _nearest(fits: Iterable[_Fit]) -> _Fit | None:
        best = None
        for fit in fits:
            best = fit if best is None or fit.distance < best.distance else best
            if best.distance <= CERTAIN:
                break
        return best

    def _likeliest(
        self, fits: list[_Fit], start: int, stop: int | None, guess: bool
    ) -> _Fit | None:
        """For a tensor that agrees with none: one like it, or else the next that is due."""
        nearest = self._nearest(fits)
        if nearest is None or nearest.distance < RELATED / 2:
            return nearest
        due = [f for f in fits if start <= f.other.index <= (stop or f.other.index)]
        due = [fit for fit in due if not fit.link.alignment.crops]
        unlike = {fit: self._sampler.unlikeness(fit.link, fit.cand.kept.get()) for fit in due}
        alike = min(due, key=unlike.__getitem__, default=None)
        if alike and unlike[alike] < RELATED / 2:  # the same values in other units
            return alike
        return nearest if nearest.distance < RELATED else due[0] if due and guess else None
