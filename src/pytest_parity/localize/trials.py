"""The runs that the search and its rules may ask for."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Set
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

from ..backends.protocol import Capability
from ..core.matches import Errors, Match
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
from ..weights.module_map import ModuleMap
from .comparison import ComparedOutputs, Comparison, Hints
from .matcher import Matcher
from .reference import Reference, exported
from .shortcuts import due, skipped

logger = logging.getLogger(__name__)

# Given a match and the candidate's tensor: what to put in its place, if not the usual.
Patch = Callable[[Match, Array], Tensor | None]
_WORTH_KEEPING = RelativeError(WORTH_KEEPING, 2 * WORTH_KEEPING, 10 * WORTH_KEEPING)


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
        self.can = candidate.can & (reference.side.can | ~Capability.PATCH)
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
        names, dtype = [*self.regime.unrounded], self.regime.dtype
        return self.candidate.models[0].rounded(names, dtype) if names and dtype else nullcontext()

    def first_hints(self) -> Hints:
        ends, masks = self.trace.ends, self.outputs.masks
        return Hints({ends[path].index: mask for path, mask in masks.items() if path in ends})

    def spec(self, why: str, **changes: Any) -> RunSpec:
        """A run in the precision of the search, with any changes."""
        usual = RunSpec(why, upcast_from=self.digits.upcast_from, round_inputs=self.regime.dtype)
        return replace(usual, **changes)

    def match(self, hints: Hints) -> Comparison:
        """The candidate is not run again for hints that would change nothing."""
        latest = self._latest
        same = latest and not _changes(latest, hints)
        self._latest = replace(latest, hints=hints) if latest and same else self._match(hints)
        counts = len(self._latest.errors), len(self.trace.activations)
        logger.debug("%d tensors match; the reference has %d", *counts)
        return self._latest

    def _match(self, hints: Hints) -> Comparison:
        """Match and patch in one run: behind a gross fault, nothing would match afterwards."""
        matcher, calls = Matcher(self.trace, self.modules, hints, self.close), Calls()
        errors: dict[Match, tuple[RelativeError, ...]] = {}
        actual: dict[Match, Kept] = {}

        def judge(match: Match, cand: Array) -> bool:
            errors[match] = match.errors(cand, hints.masks)
            if any(error / _WORTH_KEEPING > 1 for error in errors[match]):
                actual[match] = self.store.keep(cand)
            bar.advance()
            return any(error.whole for error in errors[match])

        def hook(event: Event) -> dict[str, Tensor]:
            patches = {}
            for arg, match in matcher.match(event, calls.number(event)).items():
                cand = event.tensors[arg].values()
                if judge(match, cand) or self.digits.upcast_from:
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
        shown = errors, actual, calls.counts, matcher.seen, raised
        return Comparison(self.trace, self.modules, hints, *shown, self.least_noise)

    @property
    def least_noise(self) -> NoiseFloor:
        return NoiseFloor(roundoff(self.digits.floor))

    def noise(self, found: Comparison, wanted: Set[int], patched: Set[int]) -> NoiseFloor:
        """The reference's, at the `wanted` activations, from exact copies of the `patched` ones."""
        key = frozenset(patched), frozenset(found.masks)
        if key not in self._noise or not wanted <= self._noise[key].tried:
            measured = self.reference.noise(set(wanted), set(patched), found.masks)
            self._noise[key] = replace(self.least_noise, measured=measured, tried=frozenset(wanted))
        return self._noise[key]

    def dependents(self, found: Comparison, match: Match) -> set[Match]:
        """The matches that change with this one. None does, where each is patched."""
        return set()

    def replay(
        self,
        found: Comparison,
        spec: RunSpec,
        judged: Collection[Match] | None = None,
        *,
        free: Collection[Match] = (),
        patch: Patch | None = None,
        skip: bool = False,
        runner: Side | None = None,
        seen: Callable[[Match, Array], None] = lambda match, cand: None,
    ) -> Errors:
        """The errors of `judged`, or of all, in another run that stops at the last of them.

        The matches in `free` are not patched, and `patch` may give others something else than the
        reference's values. With `skip`, a module whose result would only be patched is not called.
        `seen` is shown each judged tensor.
        """
        by_tap = {match.tap: match for match in found.errors}
        waiting = set(found.errors if judged is None else judged)
        others = (match for match in found.errors if skip and match not in waiting)
        known = {match.tap for match in others if match.is_settled(found.masks)}
        skipping = skipped(self.modules.cand.layers, found.calls, known) if skip else set()
        errors: dict[Match, tuple[RelativeError, ...]] = {}
        calls = Calls()

        def judge(match: Match, cand: Array) -> None:
            if match in waiting:
                waiting.remove(match)
                errors[match] = match.errors(cand, found.masks)
                seen(match, cand)

        def hook(event: Event) -> dict[str, Tensor]:
            patches = {}
            for arg, tap in calls.taps(event).items():
                match = by_tap.get(tap)
                if match and event.tensors[arg].shape == match.shape:
                    cand = event.tensors[arg].values()
                    judge(match, cand)
                    if match not in free:
                        other = patch(match, cand) if patch else None
                        patches[arg] = other or Tensor.of(match.patch(cand, found.masks))
            if not waiting:
                raise Finished
            if result := due(event, calls, skipping):
                patches[RESULT] = Tensor.of(by_tap[result].settled())
            return patches

        try:
            outputs = self._run(runner or self.candidate, spec, hook)
        except RunError:
            if not skipping:
                return errors
            # A result that was put in may be laid out otherwise than the code after it expects.
            how: Any = {"free": free, "patch": patch, "runner": runner, "seen": seen}
            return {**errors, **self.replay(found, spec, waiting, **how)}
        for path, cand in outputs.items():
            match = by_tap.get(Tap("", 0, END, path))
            if match and cand.shape == match.shape:
                judge(match, cand)
        return errors

    def _run(self, runner: Side, spec: RunSpec, hook: Hook) -> dict[str, Array]:
        """The float outputs."""
        self.store.make_room()
        tensors = runner.watch(spec, hook, keep=exported(self.outputs.of_candidate)).output or {}
        arrays = {path: floats_of(tensor) for path, tensor in tensors.items()}
        return {path: array for path, array in arrays.items() if array is not None}


def _changes(latest: Comparison, hints: Hints) -> bool:
    before = latest.hints
    if len(hints.distinct) > len(before.distinct) or hints.straight != before.straight:
        return True
    masks = {index: mask for index, mask in hints.masks.items() if index not in before.masks}
    return any(link.has_padding(masks) for match in latest.errors for link in match.links)
