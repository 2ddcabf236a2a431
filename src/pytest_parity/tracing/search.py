"""The search for faulty places: capture, pair and anchor, measure the noise, clear the innocent."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace

from ..models.sides import Side
from ..numerics.spread import Spread
from ..numerics.store import Store
from ..numerics.tensors import HALF, coarsest, roundoff
from ..progress import Progress
from .absorption import absorbed
from .anchoring import Candidate, Errors, Survey
from .dithering import kept_rounding
from .ends import Ends
from .expectations import Setting
from .gauge import Gauge, size
from .limits import ceiling
from .native import NativeFault
from .pairing import Pairer
from .pairs import Pair, wholly_anchored
from .partners import Partnering
from .reference import Reference
from .regime import digits_of, plan_regime
from .rounding import take_inventory
from .shortcuts import skipped
from .ties import TIGHT
from .trace import END

MAX_ROUNDS = 8
# Within this, two tensors are one quantity. It is far over rounding, and far under the distance
# between neighbouring values of a residual stream.
CLOSE = 1e-3
CLOSE_IN_HALF = 2e-2
# An error this large is worth a backward pass, to see whether it lies in padding.
NOTICEABLE = 1e-5
# Only an error this large, or one in a layer with other weights, can be a deliberate rewrite.
GROSS = 1e-3
# An inner difference this many times the error of the outputs has not reached them.
UNFELT = 1000
# Rounded weights are the whole of a folded 16-bit layer's error, and vary little from their mean.
FOLDED_SHARE = 0.5
# On identical inputs, a router with rounded weights of its own is off by this many roundings.
ROUGH_TIE = 2


@dataclass
class Outcome:
    survey: Survey
    pairer: Pairer
    gauge: Gauge
    faults: list[Pair] = field(default_factory=list)
    rounding: list[Pair] = field(default_factory=list)
    inherited: list[Pair] = field(default_factory=list)
    equivalent: Errors = field(default_factory=dict)
    # For a fault that lies in the order of its channels: the later pair at which that showed.
    shown_at: dict[Pair, Pair] = field(default_factory=dict)
    native: dict[Pair, NativeFault] = field(default_factory=dict)
    settings_count: bool = True  # whether another epsilon is a fault even where it does not show


class Search:
    def __init__(self, reference: Reference, side: Side, ends: Ends, store: Store) -> None:
        self.reference, self.ends, self.store = reference, ends, store
        self.differentiable: bool | None = None  # not known until it is needed
        self.precision = coarsest(reference.precision, side.precision)
        if not (reference.precision or side.precision):
            self.precision = "float32"
        self.ours = reference.inventory(self.precision)
        self.theirs = take_inventory(side.models[0], self.precision)
        self.regime = plan_regime(self.ours, self.theirs, self.precision, (reference.side, side))
        trace = reference.capture(self.regime, store)
        self.digits = digits_of(reference.side, reference.upcast, side, self.regime, ends.dtype)
        rough = self.digits.rough
        if side.known.routed or reference.routes:
            side = side.following(reference.routes, max(TIGHT, ROUGH_TIE * roundoff(rough)))
        self.candidate = Candidate(side, ends, store, self.digits.wide, self.regime.dtype)
        self.setting = Setting(
            trace,
            Partnering(self.ours, self.theirs, trace),
            {layer.path: layer for layer in self.ours.layers},
            {layer.path: layer for layer in self.theirs.layers},
            CLOSE_IN_HALF if self.regime.dtype or rough in HALF else CLOSE,
            {
                trace.ends[path].index: mask
                for path, mask in ends.live.items()
                if path in trace.ends
            },
        )
        self._gauges: dict[frozenset[int], Gauge] = {}

    def run(self, *, clear: bool = True) -> Outcome:
        """Without `clear`, only measure each place."""
        equivalent: Errors = {}
        for remaining in reversed(range(MAX_ROUNDS)):
            survey, pairer = self._survey()
            if self._padding_matters(survey, None):
                survey, pairer = self._survey()
            cleared = self._unfelt(survey) if remaining and clear else []
            if not cleared:
                gauge = self._gauge(survey)
                if self._padding_matters(survey, gauge):
                    continue
                outcome = Outcome(survey, pairer, gauge, equivalent=equivalent)
                outcome.faults = [p for p, e in survey.errors.items() if gauge.suspects(p, e)]
                cleared = self._absorbed(outcome) if remaining and clear else []
            if not cleared:
                break
            for pair in cleared:
                equivalent[pair] = survey.errors[pair]
                refuted = self.setting.refuted.setdefault(pair.born, set())
                refuted.update(link.value for link in pair.links)
        return outcome

    def needless(self, survey: Survey, judged: Collection[Pair]) -> set[str]:
        """The candidate's layers that a replay for these pairs may skip."""
        others = set(survey.errors).difference(judged)
        known = {pair.sighting for pair in others if pair.is_settled(self.setting.live)}
        return skipped(self.theirs.layers, survey.calls.counts, known)

    def _survey(self) -> tuple[Survey, Pairer]:
        with Progress("bisect", len(self.setting.trace.values)) as bar:
            return self.candidate.survey(self.setting, bar.advance)

    def _padding_matters(self, survey: Survey, gauge: Gauge | None) -> bool:
        """Find the idle rows, once something differs. True if the run must be made again."""
        differs = any(
            gauge.suspects(pair, errors) if gauge else size(errors) > NOTICEABLE
            for pair, errors in survey.errors.items()
        )
        if self.differentiable is not None or not differs:
            return False
        live = self.reference.live()
        self.differentiable = live is not None
        self.setting.live.update(live or {})
        self._gauges.clear()
        return any(link.has_idle(live or {}) for pair in survey.errors for link in pair.links)

    def _gauge(self, survey: Survey) -> Gauge:
        gauge = Gauge(roundoff(self.digits.floor))
        doubtful = [pair for pair, errors in survey.errors.items() if gauge.suspects(pair, errors)]
        if not doubtful:
            return gauge
        anchored, wanted = wholly_anchored(survey.errors), _indices(survey.errors)
        # A trial that leaves a suspect free moves the places after it, so they need their noise.
        if not any(self._may_be_deliberate(pair, survey) for pair in doubtful):
            wanted = _indices([*doubtful, *(pair for pair in survey.errors if pair.plain)])
        if anchored not in self._gauges or not wanted <= self._gauges[anchored].tried:
            noise = self.reference.noise(set(wanted), set(anchored), self.setting.live)
            self._gauges[anchored] = Gauge(gauge.floor, self._believed(noise), wanted)
        gauge = self._gauges[anchored]
        if not self.candidate.wide:
            return gauge
        suspects = [pair for pair in doubtful if gauge.suspects(pair, survey.errors[pair])]
        live, tables = self.setting.live, [*self.regime.tables]
        own = self._believed(kept_rounding(self.candidate, survey, live, suspects, tables))
        more = {index: noise | gauge.measured.get(index, noise) for index, noise in own.items()}
        return replace(gauge, measured=gauge.measured | more)

    def _believed(self, noises: dict[int, Spread]) -> dict[int, Spread]:
        rough = self.digits.rough

        def adjusted(noise: Spread) -> Spread:
            in_half = rough in HALF and noise.whole > roundoff(rough) / 16
            return noise * FOLDED_SHARE if in_half else noise

        return {i: adjusted(n) for i, n in noises.items() if n.whole <= ceiling(rough)}

    def _unfelt(self, survey: Survey) -> list[Pair]:
        if not self.ends.agree or self.ends.error is None:
            return []
        limit = max(ceiling(self.digits.rough), UNFELT * self.ends.error)
        return [p for p, e in survey.errors.items() if size(e) > limit and p.sighting[2] != END]

    def _may_be_deliberate(self, pair: Pair, survey: Survey) -> bool:
        layer = self.setting.cand_layers[pair.sighting[0]]
        rewritten = self.setting.partnering.weights_differ(layer, pair.partner)
        return pair.sighting[2] != END and (size(survey.errors[pair]) > GROSS or rewritten)

    def _absorbed(self, outcome: Outcome) -> list[Pair]:
        errors = outcome.survey.errors

        def trial(free: Collection[Pair]) -> Errors:
            return self.candidate.replay(errors, self.setting.live, free=free)

        testable = [p for p in outcome.faults if self._may_be_deliberate(p, outcome.survey)]
        cleared = absorbed(errors, outcome.faults, testable, outcome.gauge, trial)
        # In a loop, what holds for most of a layer's calls holds for the rest.
        tried, passed = (Counter(map(_site, pairs)) for pairs in (testable, cleared))
        return [p for p in testable if p in cleared or 2 * passed[_site(p)] > tried[_site(p)]]


def _indices(pairs: Iterable[Pair]) -> frozenset[int]:
    return frozenset(link.value.index for pair in pairs for link in pair.links)


def _site(pair: Pair) -> tuple[str, str, str]:
    layer, _, edge, slot = pair.sighting
    return layer, edge, slot
