"""One run of the target, in which each layer is given its weights just as the run reaches it.

A layer's input shows which of the source's layers it may be, and whether all before it was right.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Container, Hashable, Mapping
from typing import NamedTuple

from ..core.taps import Event, Finished
from ..core.tensors import Array, Tensor
from ..core.trace import floats_of
from ..sides.runs import RunError
from .arrivals import Arrival
from .decisions import Decider, InputEvidence, Key, Pick
from .likeness import DRIFT, Likeness, TargetInput
from .parts import LayerPart
from .plan import Plan

OUTPUTS = "the outputs"
# A run goes on past so many inputs that match nothing, since a later one may match again.
PATIENCE = 4
# The limit drifts up by this factor at most.
MAX_DRIFT = 50
# An input that is further from the source's than this is not the same quantity.
PATCHED_WITHIN = 0.8


class Waypoint(NamedTuple):
    """A layer's input, or the outputs, held against the source's."""

    name: str
    pattern: Hashable  # equal for the same place in every block
    likeness: Likeness
    matched: bool
    decided: int  # so many decisions came before it
    sure: bool = True  # it must match, as the input of a layer that is hidden in another need not


class Attempt:
    """At a waypoint whose pattern is `excused`, the source's tensor is patched in."""

    def __init__(
        self,
        plan: Plan,
        forced: Mapping[Key, Pick],
        excused: Container[Hashable],
        patience: float = PATIENCE,
    ) -> None:
        self.plan, self.forced, self._excused, self._patience = plan, forced, excused, patience
        self._run()
        while self._decider.must_start_again:
            self._run()

    @property
    def agrees(self) -> bool:
        if not self.waypoints:
            return False
        return self.waypoints[-1].name == OUTPUTS and self.waypoints[-1].matched

    @property
    def progress(self) -> float:
        """A block that does nothing hands on a tensor that matched before, which is no progress."""
        if self.agrees:
            return math.inf
        return len({point.likeness.activation for point in self.waypoints if point.matched})

    def _run(self) -> None:
        self._decider: Decider = Decider(self.plan, self.forced)
        self.decisions = self._decider.decisions
        self.terms = self._decider.terms
        self.waypoints: list[Waypoint] = []
        self._calls: Counter[str] = Counter()
        self._misses = 0  # in a row
        self._limit = self.plan.limit
        if not self.plan.enters_the_model:
            self._on_event(Event("", "in", {}, {}))
        try:
            run = self.plan.target.watch(self.plan.spec, self._on_event, keep=self.plan.error_of)
        except RunError:
            return  # the waypoints show how far it came
        finally:
            self.plan.writer.refresh()
        error = run.output
        if error is not None:  # it ran to its end
            matched = error <= self._limit
            outputs = Waypoint(OUTPUTS, OUTPUTS, Likeness(error), matched, len(self.decisions))
            self.waypoints.append(outputs)

    def _on_event(self, event: Event) -> dict[str, Tensor] | None:
        if event.edge == "out":
            self._on_exit(event.layer)
            return None
        self._calls[event.layer] += 1
        parts = self.plan.at_entry.get(event.layer)
        return self._on_entry(event, parts) if parts else None

    def _on_exit(self, module: str) -> None:
        for decision in self.decisions:
            if decision.until is None and decision.part.module == module:
                decision.until = len(self.waypoints)

    def _on_entry(self, event: Event, parts: list[LayerPart]) -> dict[str, Tensor] | None:
        argument, floats = self._first_floats(event)
        ids = [tensor.data for tensor in event.tensors.values() if "int" in tensor.dtype]
        arrival = Arrival(floats, ids, len(self.waypoints), on_track=not self._misses)
        call, decided = self._calls[event.layer], len(self.decisions)
        decide = self._decider.first_call if call == 1 else self._decider.later_call
        evidence = {part: decide(part, arrival) for part in parts}
        if self._decider.must_start_again:
            raise Finished
        best = _best(evidence)
        if floats is None or best is None:
            return None
        part, likeness, sure = best
        matched = likeness.error <= self._limit
        point = Waypoint(f"{part.name}#{call}", part.pattern, likeness, matched, decided, sure)
        self._pass(point)
        patch = self._patch(point, floats.values.shape)
        return None if patch is None else {argument: Tensor.of(patch)}

    def _first_floats(self, event: Event) -> tuple[str, TargetInput | None]:
        for argument, tensor in event.tensors.items():
            values = floats_of(tensor)
            if values is not None:
                return argument, TargetInput(values, self._limit, self.plan.padded)
        return "", None

    def _pass(self, point: Waypoint) -> None:
        """Ends the run if too many in a row have not matched."""
        self.waypoints.append(point)
        if point.matched:
            drifted = max(self._limit, DRIFT * point.likeness.error)
            self._limit = min(drifted, MAX_DRIFT * self.plan.limit)
        if point.matched or point.pattern in self._excused:
            self._misses = 0
        elif point.sure:
            self._misses += 1
        if self._misses >= self._patience:
            raise Finished

    def _patch(self, point: Waypoint, shape: tuple[int, ...]) -> Array | None:
        error, activation, layout, _ = point.likeness
        is_wanted = not point.matched and point.pattern in self._excused and error < PATCHED_WITHIN
        if is_wanted and layout and activation:
            return layout.whole(activation.kept.get(), shape)
        return None


def _best(
    evidence: Mapping[LayerPart, InputEvidence | None],
) -> tuple[LayerPart, Likeness, bool] | None:
    """The part whose input is likest its source's, and whether the module's input must match."""
    likenesses = {}
    sure = True
    for part, shown in evidence.items():
        if shown is not None:
            sure = shown.sure
            if shown.likeness is not None:
                likenesses[part] = shown.likeness
    if not likenesses:
        return None
    part = min(likenesses, key=lambda part: likenesses[part].error)
    return part, likenesses[part], sure
