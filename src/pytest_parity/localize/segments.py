"""The segment of the candidate that ends in a faulty match, as a program that can be run alone."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, NamedTuple

import numpy as np

from ..backends.programs import Edits, Op, Program, ProgramListing
from ..backends.protocol import Capability
from ..core.matches import Match
from ..core.modules import Layer, ancestors
from ..core.tensors import Array, Tensor
from .comparison import Comparison
from .operations import recording
from .trials import Trials


class Segment(NamedTuple):
    operations: ProgramListing | None = None  # as the framework ran them
    calls: Program | None = None  # as the named causes know them


def segments(
    comparison: Comparison, trials: Trials, matches: Collection[Match]
) -> dict[Match, Segment]:
    recorded = {}
    if Capability.RECORD_OPS in trials.can:
        recorded = _recorded(comparison, trials, matches)
    can_set_weights = trials.patched and Capability.WEIGHTS in trials.can
    by_match = {}
    for match in matches:
        segment = recorded.get(match, Segment())
        if segment.calls is None and can_set_weights:
            segment = Segment(segment.operations, _through_weights(comparison, trials, match))
        by_match[match] = segment
    return by_match


def segment_starts(comparison: Comparison, trials: Trials) -> list[Match]:
    """The tensors that both sides share: all that are patched, or else those that agree."""
    return list(comparison.errors) if trials.patched else comparison.judged("ok")


def _recorded(
    comparison: Comparison, trials: Trials, matches: Collection[Match]
) -> dict[Match, Segment]:
    """From one run, which stops at the last of `matches`."""
    wanted = {match.tap for match in matches} | {match.origin.tap for match in matches}
    cuts = {match.tap for match in segment_starts(comparison, trials)}
    side, programs = recording(
        trials.candidate, trials.digits.upcast_from, cuts, wanted, trials.outputs.of_candidate
    )
    recorded = {}

    def keep(match: Match, cand: Array) -> None:
        operations = programs.get(match.tap)
        calls = None
        if trials.patched:  # or else its inputs are not the reference's, and no repair could agree
            calls = _calls_before(cand, operations, programs.get(match.origin.tap))
        recorded[match] = Segment(operations, calls)

    spec = trials.spec("to record the operations before each fault")
    free = () if trials.patched else comparison.errors
    trials.replay(comparison, spec, matches, free=free, skip=trials.patched, side=side, seen=keep)
    return recorded


def _calls_before(
    cand: Array, at_tap: ProgramListing | None, at_origin: ProgramListing | None
) -> Program | None:
    """The calls that made the tensor, or else those of the earlier layer where its error began."""
    if isinstance(at_tap, Program) and at_tap.calls:
        return at_tap.calls
    if isinstance(at_origin, Program) and at_origin.calls:
        return _Continued(at_origin.calls, cand.copy())
    return None


class _Continued(Program):
    """An earlier layer's program, on the guess that what follows only adds to its result.

    A Keras layer needs it if its own result had no counterpart, so its error was seen only later.
    """

    def __init__(self, earlier: Program, later: Array) -> None:
        super().__init__(earlier.result, earlier.natives)
        self._later = later

    def run(self, edits: Edits, until: Op | None = None) -> Array:
        if until:
            return super().run(edits, until)
        unedited = super().run({}).astype(float)
        edited = super().run(edits).astype(float)
        return np.asarray(self._later + (edited - unedited).reshape(self._later.shape))


def _through_weights(comparison: Comparison, trials: Trials, match: Match) -> Program:
    """Where calls cannot be kept: one step, a rerun of the model with the module's weights set."""
    model = trials.candidate.models[0]
    originals = {}
    for layer in _layers_at_fault(comparison, match):
        for weight in layer.weights:
            originals[weight.name] = model.read(weight.name).copy()
    given = {
        name: Op("given", tensor.shape, tensor.dtype, native=tensor.values(), weight=name)
        for name, tensor in originals.items()
    }

    def rerun(*weights: Array) -> Array:
        changed = {name: new for name, new in zip(given, weights) if new is not given[name].native}
        if not changed and match in comparison.actual:
            return comparison.actual[match].get()
        with ExitStack() as undo:
            for name, values in changed.items():
                undo.callback(model.write, name, originals[name])
                model.write(name, Tensor.of(values, originals[name].dtype))
            return _tensor_in_another_run(comparison, trials, match)

    whole_model = Op("model", match.shape, "", rerun, dict(enumerate(given.values())))
    return Program(whole_model, _Arrays(), costly=True)


def _layers_at_fault(comparison: Comparison, match: Match) -> list[Layer]:
    """The module that made the tensor. If it is judged as a whole, also the layers inside it."""
    owner, layers = match.origin.enclosing, comparison.modules.cand.layers
    if match.origin.tap.edge == "out" and match.ref_module is not None:
        return [layer for layer in layers if owner in ancestors(layer.path)]
    return [layer for layer in layers if layer.path == owner]


def _tensor_in_another_run(comparison: Comparison, trials: Trials, match: Match) -> Array:
    tensors = []
    spec = trials.spec("with a trial repair of its weights")
    trials.replay(comparison, spec, [match], seen=lambda _, cand: tensors.append(cand.copy()))
    return tensors[0]


class _Arrays:
    """The `Natives` of a program whose tensors are numpy's."""

    def export(self, native: Any) -> Tensor:
        return Tensor.of(native)

    def like(self, values: Array, native: Any) -> Any:
        return values

    def running(self) -> AbstractContextManager[None]:
        return nullcontext()

    def parts(self, op: Op, call: Any) -> list[Any]:
        return []

    finer_parts = parts
