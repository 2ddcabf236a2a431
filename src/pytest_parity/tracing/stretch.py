"""The stretch of the candidate that ends in a faulty pair, as a program that can be run alone."""

from __future__ import annotations

import copy
import importlib
import importlib.util
from collections.abc import Collection
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, cast

import numpy as np

from .. import frameworks
from ..frameworks.local import LocalModel
from ..frameworks.programs import Edits, Op, Program, Recorder
from ..frameworks.protocol import Event, Sighting, Visit
from ..frameworks.sightings import Calls
from ..numerics.tensors import Array, Tensor
from .pairs import Pair
from .partners import ancestors
from .search import Outcome, Search
from .trace import END


def stretches(search: Search, outcome: Outcome, pairs: Collection[Pair]) -> dict[Pair, Program]:
    """From one anchored run, which stops at the last of `pairs`."""
    recorder = _recorder(search)
    if recorder is None:
        return {pair: _through_weights(search, outcome, pair) for pair in pairs}
    candidate, function = copy.copy(search.candidate), search.candidate.side.function
    births = _Births(recorder, {pair.birth.sighting for pair in pairs})
    outputs, found = [], {}

    def recorded(*args: Any, **kwargs: Any) -> Any:
        with recorder.recording():
            outputs.append(function(*args, **kwargs))
        return outputs[0]

    def seen(pair: Pair, cand: Array) -> None:
        _, _, edge, slot = pair.sighting
        if edge == END:
            found[pair] = recorder.program(search.ends.of_candidate(outputs[0])[slot])
        else:
            found[pair] = recorder.passing(slot)
        born = births.programs.get(pair.birth.sighting)
        if found[pair] is None and born:
            found[pair] = _Continued(born, cand.copy())

    candidate.side = copy.copy(candidate.side)
    candidate.side.function, candidate.model = recorded, cast(Any, births)
    errors, skipping = outcome.survey.errors, search.needless(outcome.survey, pairs)
    candidate.replay(errors, search.setting.live, judged=pairs, skipping=skipping, seen=seen)
    return {pair: program for pair, program in found.items() if program}


class _Births:
    """Stands in for the model, and keeps the programs of tensors where they are first seen."""

    def __init__(self, recorder: Recorder, wanted: set[Sighting]) -> None:
        self.programs: dict[Sighting, Program | None] = {}
        self._recorder, self._wanted = recorder, wanted

    def intercept(self, visit: Visit) -> AbstractContextManager[None]:
        calls = Calls()

        def visiting(event: Event) -> dict[str, Tensor] | None:
            for slot, sighting in calls.sightings(event).items():
                if sighting in self._wanted:
                    self.programs[sighting] = self._recorder.passing(slot)
            return visit(event)

        return self._recorder.intercept(visiting)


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


def _recorder(search: Search) -> Recorder | None:
    model = search.candidate.model
    if type(model) is not LocalModel:  # a sharded one must be run whole, in step with its ranks
        return None
    adapter = frameworks.named(model.framework)
    name = f"{adapter.__name__}.recording"  # type: ignore[attr-defined]
    if not hasattr(adapter, "__path__") or not importlib.util.find_spec(name):
        return None
    recorder: Recorder = importlib.import_module(name).Recording(model.model, search.candidate.wide)
    return recorder


class _Arrays:
    def export(self, native: Any) -> Tensor:
        return Tensor.of(native)

    def like(self, values: Array, native: Any) -> Any:
        return values

    def running(self) -> AbstractContextManager[None]:
        return nullcontext()


def _through_weights(search: Search, outcome: Outcome, pair: Pair) -> Program:
    """Where calls cannot be kept: one step, a rerun of the model with the layer's weights set."""
    model, owner = search.candidate.model, pair.birth.enclosing
    inside = pair.birth.sighting[2] == "out" and pair.partner is not None
    layers = [
        layer
        for path, layer in search.setting.cand_layers.items()
        if path == owner or (inside and owner in ancestors(path))
    ]
    held = {
        weight.name: model.read(weight.name).copy() for each in layers for weight in each.weights
    }
    given = [
        Op("given", tensor.shape, tensor.dtype, native=tensor.values(), weight=name)
        for name, tensor in held.items()
    ]

    def again(*values: Array) -> Array:
        changed = {op.weight: new for op, new in zip(given, values) if new is not op.native}
        if not changed and pair in outcome.survey.actual:
            return outcome.survey.actual[pair].get()
        results = []
        with ExitStack() as undo:
            for name, tensor in held.items():
                if name in changed:
                    undo.callback(model.write, name, tensor)
                    model.write(name, Tensor.of(changed[name], tensor.dtype))
            search.candidate.replay(
                outcome.survey.errors,
                search.setting.live,
                judged=[pair],
                seen=lambda _, cand: results.append(cand.copy()),
            )
        return results[0]

    whole = Op("model", pair.shape, "", again, dict(enumerate(given)))
    return Program(whole, _Arrays(), costly=True)
