"""The runs that the search and its rules may ask for."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Set
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

from ..backends.protocol import Capability
from ..core.matches import Errors, Match, largest
from ..core.modules import Layer
from ..core.relative_error import RelativeError
from ..core.store import Kept, Store
from ..core.taps import END, RESULT, Calls, Event, Finished, Hook, Tap
from ..core.tensors import HALF, Array, Tensor, roundoff
from ..core.thresholds import (
    CLOSE,
    CLOSE_IN_HALF,
    ROUGH_TIE,
    TIGHT_TIE,
    WORTH_KEEPING,
)
from ..core.trace import Trace, floats_of
from ..limits.noise_floor import NoiseFloor
from ..limits.precision import Regime, digits_of
from ..progress import Progress
from ..sides.runs import RunError, RunSpec
from ..sides.side import Side
from ..weights.layers.module_map import ModuleMap
from .comparison import ComparedOutputs, Comparison, Hints
from .matcher import Matcher
from .reference import Reference, exported
from .shortcuts import due, skipped

logger = logging.getLogger(__name__)

# Given a match and the candidate's tensor: what to put in its place, if not the usual.
Patch = Callable[[Match, Array], Tensor | None]
_WORTH_KEEPING = RelativeError(*WORTH_KEEPING)


class Trials:
    """In a run of the candidate, each matched tensor is judged, then patched."""

    def __init__(
        self,
        reference: Reference,
        candidate: Side,
        trace: Trace,
        modules: ModuleMap,
        regime: Regime,
        outputs: ComparedOutputs,
        store: Store,
    ) -> None:
        self.reference, self.trace, self.modules = reference, trace, modules
        self.regime, self.outputs, self.store = regime, outputs, store
        self.can = candidate.can
        if Capability.PATCH not in reference.side.can:  # patching takes both sides
            self.can &= ~Capability.PATCH
        self.digits = digits_of(reference.side, reference.upcast, candidate, regime, outputs.dtype)
        rough = self.digits.rough
        # Within this, two tensors are one quantity.
        self.close = CLOSE_IN_HALF if regime.dtype or rough in HALF else CLOSE
        if candidate.arithmetic.routed or reference.routes:
            slack = max(TIGHT_TIE, ROUGH_TIE * roundoff(rough))
            candidate = candidate.following(reference.routes, slack)
        self.candidate = candidate
        self._latest: Comparison | None = None
        self._noise: dict[object, NoiseFloor] = {}

    @property
    def patched(self) -> bool:
        return Capability.PATCH in self.can

    def on_equal_weights(self) -> AbstractContextManager[None]:
        """Rounds those of the candidate that the reference holds in 16 bits."""
        if not (self.regime.unrounded and self.regime.dtype):
            return nullcontext()
        return self.candidate.models[0].rounded(list(self.regime.unrounded), self.regime.dtype)

    def first_hints(self) -> Hints:
        ends, masks = self.trace.ends, self.outputs.masks
        return Hints({ends[path].index: mask for path, mask in masks.items() if path in ends})

    def spec(self, why: str, **changes: Any) -> RunSpec:
        """A run in the precision of the search, with any changes."""
        usual = RunSpec(why, upcast_from=self.digits.upcast_from, round_inputs=self.regime.dtype)
        return replace(usual, **changes)

    def match(self, hints: Hints) -> Comparison:
        """The candidate is not run again for hints that would change nothing."""
        if self._latest is None or _changes(self._latest, hints):
            self._latest = self._match(hints)
        else:
            self._latest = replace(self._latest, hints=hints)
        counts = len(self._latest.errors), len(self.trace.activations)
        logger.debug("%d tensors match; the reference has %d", *counts)
        return self._latest

    def _match(self, hints: Hints) -> Comparison:
        """Match and patch in one run: behind a gross fault, nothing would match afterwards."""
        matcher, calls = Matcher(self.trace, self.modules, hints, self.close), Calls()
        errors: dict[Match, tuple[RelativeError, ...]] = {}
        actual: dict[Match, Kept] = {}

        def judge(match: Match, cand: Array) -> None:
            errors[match] = match.errors(cand, hints.masks)
            if any(error / _WORTH_KEEPING > 1 for error in errors[match]):
                actual[match] = self.store.keep(cand)
            bar.advance()

        def hook(event: Event) -> dict[str, Tensor]:
            patches = {}
            for arg, match in matcher.match(event, calls.number(event)).items():
                cand = event.tensors[arg].values()
                judge(match, cand)
                # In float64, a tensor may hold more digits than its error shows.
                if largest(errors[match]) or self.digits.upcast_from:
                    patches[arg] = Tensor.of(match.patch(cand, hints.masks))
            return patches

        with Progress("bisect", len(self.trace.activations)) as bar:
            try:
                outputs = self._run(self.candidate, self.spec("to match its tensors"), hook)
                raised = None
            except RunError as error:
                outputs, raised = {}, error
            for path, cand in outputs.items():
                if match := matcher.match_output(path, cand):
                    judge(match, cand)
        return Comparison(
            trace=self.trace,
            modules=self.modules,
            hints=hints,
            errors=errors,
            actual=actual,
            calls=calls.counts,
            seen=matcher.seen,
            raised=raised,
            noise=self.least_noise,
        )

    @property
    def least_noise(self) -> NoiseFloor:
        return NoiseFloor(roundoff(self.digits.floor))

    def noise(self, comparison: Comparison, wanted: Set[int], patched: Set[int]) -> NoiseFloor:
        """The reference's, at the `wanted` activations, from exact copies of the `patched` ones."""
        key = frozenset(patched), frozenset(comparison.masks)
        if key not in self._noise or not wanted <= self._noise[key].tried:
            measured = self.reference.noise(set(wanted), set(patched), comparison.masks)
            self._noise[key] = replace(self.least_noise, measured=measured, tried=frozenset(wanted))
        return self._noise[key]

    def dependents(self, comparison: Comparison, match: Match) -> set[Match]:
        """The matches that change with this one. None does, where each is patched."""
        return set()

    def replay(
        self,
        comparison: Comparison,
        spec: RunSpec,
        judged: Collection[Match] | None = None,
        *,
        free: Collection[Match] = (),
        patch: Patch | None = None,
        skip: bool = False,
        side: Side | None = None,
        seen: Callable[[Match, Array], None] = lambda match, cand: None,
    ) -> Errors:
        """The errors of `judged`, or of all, in another run that stops at the last of them.

        The matches in `free` are not patched, and `patch` may give others something else than the
        reference's values. With `skip`, a module whose result would only be patched is not called.
        `seen` is shown each judged tensor.
        """
        side = side or self.candidate
        hook = _Replay(
            comparison, set(comparison.errors if judged is None else judged), free, patch, seen
        )
        if skip:
            hook.skip_what_is_patched(self.modules.cand.layers)
        try:
            outputs = self._run(side, spec, hook)
        except RunError:
            if not hook.skipping:
                return hook.errors
            # A result that was put in may be laid out otherwise than the code after it expects.
            rest = self.replay(
                comparison, spec, hook.waiting, free=free, patch=patch, side=side, seen=seen
            )
            return {**hook.errors, **rest}
        hook.see_outputs(outputs)
        return hook.errors

    def _run(self, side: Side, spec: RunSpec, hook: Hook) -> dict[str, Array]:
        """The float outputs."""
        self.store.make_room()
        tensors = side.watch(spec, hook, keep=exported(self.outputs.of_candidate)).output or {}
        arrays = {path: floats_of(tensor) for path, tensor in tensors.items()}
        return {path: array for path, array in arrays.items() if array is not None}


class _Replay:
    """The hook for `Trials.replay`."""

    def __init__(
        self,
        comparison: Comparison,
        judged: set[Match],
        free: Collection[Match],
        patch: Patch | None,
        seen: Callable[[Match, Array], None],
    ) -> None:
        self.errors: dict[Match, tuple[RelativeError, ...]] = {}
        self.waiting = judged
        self.skipping: set[str] = set()
        self._comparison, self._masks = comparison, comparison.masks
        self._free, self._patch, self._seen = free, patch, seen
        self._by_tap = {match.tap: match for match in comparison.errors}
        self._calls = Calls()

    def skip_what_is_patched(self, layers: list[Layer]) -> None:
        unjudged = (match for match in self._comparison.errors if match not in self.waiting)
        known = {match.tap for match in unjudged if match.is_settled(self._masks)}
        self.skipping = skipped(layers, self._comparison.calls, known)

    def __call__(self, event: Event) -> dict[str, Tensor]:
        patches = {}
        for arg, tap in self._calls.taps(event).items():
            match = self._by_tap.get(tap)
            if match is None or event.tensors[arg].shape != match.shape:
                continue
            cand = event.tensors[arg].values()
            self._judge(match, cand)
            if match not in self._free:
                patches[arg] = self._patch_for(match, cand)
        if not self.waiting:
            raise Finished
        if result := due(event, self._calls, self.skipping):
            patches[RESULT] = Tensor.of(self._by_tap[result].settled())
        return patches

    def see_outputs(self, outputs: dict[str, Array]) -> None:
        for path, cand in outputs.items():
            match = self._by_tap.get(Tap("", 0, END, path))
            if match and cand.shape == match.shape:
                self._judge(match, cand)

    def _judge(self, match: Match, cand: Array) -> None:
        if match in self.waiting:
            self.waiting.remove(match)
            self.errors[match] = match.errors(cand, self._masks)
            self._seen(match, cand)

    def _patch_for(self, match: Match, cand: Array) -> Tensor:
        unusual = self._patch(match, cand) if self._patch else None
        return unusual or Tensor.of(match.patch(cand, self._masks))


def _changes(latest: Comparison, hints: Hints) -> bool:
    """Whether another run, with these hints, could match or judge anything otherwise."""
    before = latest.hints
    if len(hints.distinct) > len(before.distinct) or hints.straight != before.straight:
        return True
    new_masks = {index: mask for index, mask in hints.masks.items() if index not in before.masks}
    links = (link for match in latest.errors for link in match.links)
    return any(link.has_padding(new_masks) for link in links)
