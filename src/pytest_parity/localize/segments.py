"""The segment of the candidate that ends in a faulty match, as a program that can be run alone."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, NamedTuple

import numpy as np

from ..backends.programs import Edits, Listing, Op, Program
from ..backends.protocol import Capability
from ..core.matches import Match
from ..core.modules import ancestors
from ..core.tensors import Array, Tensor
from .comparison import Comparison
from .operations import recording
from .trials import Trials


class Segment(NamedTuple):
    operations: Listing | None = None  # as the framework ran them
    calls: Program | None = None  # as the named causes know them


def segments(found: Comparison, trials: Trials, matches: Collection[Match]) -> dict[Match, Segment]:
    recorded = _recorded(found, trials, matches) if Capability.RECORD_OPS in trials.can else {}
    by_weights = trials.patched and Capability.WEIGHTS in trials.can

    def segment(match: Match) -> Segment:
        operations, calls = recorded.get(match, Segment())
        return Segment(
            operations, calls or (_through_weights(found, trials, match) if by_weights else None)
        )

    return {match: segment(match) for match in matches}


def _recorded(
    found: Comparison, trials: Trials, matches: Collection[Match]
) -> dict[Match, Segment]:
    """From one run, which stops at the last of `matches`."""
    wanted = {tap for match in matches for tap in (match.tap, match.origin.tap)}
    cuts = {match.tap for match in found.errors if trials.patched or found.kind(match) == "ok"}
    runner, programs = recording(
        trials.candidate, trials.digits.upcast_from, cuts, wanted, trials.outputs.of_candidate
    )
    recorded = {}

    def seen(match: Match, cand: Array) -> None:
        own, earlier = (_calls(programs.get(tap)) for tap in (match.tap, match.origin.tap))
        calls = own or (earlier and _Continued(earlier, cand.copy()))
        recorded[match] = Segment(programs.get(match.tap), calls if trials.patched else None)

    spec = trials.spec("to record the operations before each fault")
    free = () if trials.patched else found.errors
    trials.replay(found, spec, matches, free=free, skip=trials.patched, runner=runner, seen=seen)
    return recorded


def _calls(operations: Listing | None) -> Program | None:
    return operations.calls if isinstance(operations, Program) else None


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

    def parts(self, op: Op, call: Any) -> list[Any]:
        return []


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
