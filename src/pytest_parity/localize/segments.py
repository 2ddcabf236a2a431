"""The segment of the candidate that ends in a faulty match, as a program that can be run alone."""

from __future__ import annotations

import copy
from collections.abc import Collection
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import numpy as np

from ..backends.programs import Edits, Op, Program
from ..backends.protocol import Capability
from ..core.matches import Match
from ..core.modules import ancestors
from ..core.taps import END, Calls, Event, Hook, Tap
from ..core.tensors import Array, Tensor
from .comparison import Comparison
from .trials import Trials


def segments(found: Comparison, trials: Trials, matches: Collection[Match]) -> dict[Match, Program]:
    if not matches or not trials.patched:
        return {}
    if Capability.RECORD_OPS in trials.can:
        return _recorded(found, trials, matches)
    able = Capability.WEIGHTS in trials.can
    return {match: _through_weights(found, trials, match) for match in matches if able}


def _recorded(
    found: Comparison, trials: Trials, matches: Collection[Match]
) -> dict[Match, Program]:
    """From one patched run, which stops at the last of `matches`."""
    recorder = trials.candidate.models[0].recorder(trials.digits.upcast_from)
    origins: dict[Tap, Program | None] = {match.origin.tap: None for match in matches}
    outputs, programs = [], {}

    def function(*args: Any, **kwargs: Any) -> Any:
        with recorder.recording():
            outputs.append(trials.candidate.function(*args, **kwargs))
        return outputs[-1]

    def intercept(hook: Hook, reading: object) -> AbstractContextManager[None]:
        calls = Calls()

        def at_origins(event: Event) -> dict[str, Tensor] | None:
            for arg, tap in calls.taps(event).items():
                if tap in origins:
                    origins[tap] = recorder.passing(arg)
            return hook(event)

        return recorder.intercept(at_origins)

    def seen(match: Match, cand: Array) -> None:
        if match.tap.edge == END:
            program = recorder.program(trials.outputs.of_candidate(outputs[-1])[match.tap.arg])
        else:
            program = recorder.passing(match.tap.arg)
        earlier = origins[match.origin.tap]
        programs[match] = program or (earlier and _Continued(earlier, cand.copy()))

    runner = copy.copy(trials.candidate)
    vars(runner).update(function=function, intercept=intercept)
    spec = trials.spec("to record the operations before each fault")
    trials.replay(found, spec, matches, skip=True, runner=runner, seen=seen)
    return {match: program for match, program in programs.items() if program}


class _Continued(Program):
    """An earlier layer's program, on the guess that what follows only adds to its result."""

    def __init__(self, earlier: Program, later: Array) -> None:
        super().__init__(earlier.result, earlier.natives)
        self._later = later

    def run(self, edits: Edits, until: Op | None = None) -> Array:
        if until:
            return super().run(edits, until)
        plain, edited = (super(_Continued, self).run(each).astype(float) for each in ({}, edits))
        return np.asarray(self._later + (edited - plain).reshape(self._later.shape))


class _Arrays:
    def export(self, native: Any) -> Tensor:
        return Tensor.of(native)

    def like(self, values: Array, native: Any) -> Any:
        return values

    def running(self) -> AbstractContextManager[None]:
        return nullcontext()


def _through_weights(found: Comparison, trials: Trials, match: Match) -> Program:
    """Where calls cannot be kept: one step, a rerun of the model with the module's weights set."""
    model, owner = trials.candidate.models[0], match.origin.enclosing
    inside = match.origin.tap.edge == "out" and match.ref_module is not None
    layers = (
        layer
        for layer in found.modules.cand.layers
        if layer.path == owner or (inside and owner in ancestors(layer.path))
    )
    held = {w.name: model.read(w.name).copy() for layer in layers for w in layer.weights}
    given = [
        Op("given", tensor.shape, tensor.dtype, native=tensor.values(), weight=name)
        for name, tensor in held.items()
    ]

    def again(*values: Array) -> Array:
        changed = {op.weight: new for op, new in zip(given, values) if new is not op.native}
        if not changed and match in found.actual:
            return found.actual[match].get()
        results = []
        with ExitStack() as undo:
            for name, tensor in held.items():
                if name in changed:
                    undo.callback(model.write, name, tensor)
                    model.write(name, Tensor.of(changed[name], tensor.dtype))
            spec = trials.spec("with a trial repair of its weights")
            trials.replay(found, spec, [match], seen=lambda _, cand: results.append(cand.copy()))
        return results[0]

    whole = Op("model", match.shape, "", again, dict(enumerate(given)))
    return Program(whole, _Arrays(), costly=True)
