"""Two models with one input that both take, and their outputs paired."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from typing import Any

from .. import backends
from ..backends import conventions
from ..backends.conventions import Routes
from ..backends.protocol import Capability
from ..core.tensors import Tensor
from ..errors import UsageError
from ..inputs.fields import Given
from ..inputs.files import read_inputs
from ..inputs.first import GIVE_INPUTS, First, Side, first_input
from ..inputs.padded_outputs import real_positions
from ..phrases import listed
from ..runners.runner import Inputs, RunError, Runner, leaving_no_trace
from .output_pairs import Outputs, pair_outputs

_UNTRIED = {"mask": "padding", "types": "a second segment"}


class Pair:
    """`given` is tensors, texts, a file of either, or None."""

    def __init__(self, reference: Side, candidate: Side, given: Any) -> None:
        if isinstance(given, (str, os.PathLike)):
            given = read_inputs(given)
        elif given is not None and not isinstance(given, (Mapping, list)):
            given = {f"input{n}": each for n, each in enumerate(Inputs.of(given).args)}
        self.sides = reference, candidate
        self.seed = 0 if any(side.interface.samples for side in self.sides) else None
        self.exact = False  # quantised weights count as the floats that they stand for
        self.gives: tuple[Routes | None, Routes | None] = None, None
        self.first, ref = self._accepted(given)
        try:
            cand = self._outputs(1)
        except RunError as error:  # bisect will place it
            if error.out_of_memory:
                raise UsageError(_refusal(error, self.first, given)) from None
            cand = {name: ref[name] for name in [*ref][:1]}
        self.gives = routes = self._paired(ref, cand)
        both = zip(routes[0].items(), routes[1].values())
        names = [f"{a[0]} = {b[0]}" if a[0] != b[0] and a[0] and b[0] else n for (n, a), b in both]
        self.notes = [f"inputs: {self.first}", f"outputs: {', '.join(names)}"]
        self.caveats = [*self._lacking_inputs()]
        self._note_the_rest((ref, cand), routes)
        self.mask = self._mask(ref, routes[0])

    @property
    def recorded(self) -> bool:
        return bool(self.runners()[0].can & (Capability.KEEP | Capability.REPLAY))

    def runners(self) -> tuple[Runner, Runner]:
        def runner(side: Side, takes: Routes, gives: Routes | None) -> Runner:
            function, inputs = side.function(conventions.call), Inputs.of(self.first.inputs)

            def call(model: Any, /, **inputs: Any) -> Any:
                return function(model, inputs, takes, gives)

            return Runner.calling(side.label, side.model, call, inputs).seeded(self.seed)

        reference, candidate = map(runner, self.sides, self.first.routes, self.gives)
        return reference.refreshed(self.exact), candidate.refreshed(self.exact)

    def _accepted(self, given: Any) -> tuple[First, Outputs]:
        """A model with two towers needs its optional inputs as well."""
        errors = []
        for every in (False, True)[: 1 + (given is None)]:
            self.first = first_input(self.sides, given, every=every)
            try:
                return self.first, self._outputs(0)
            except RunError as error:
                errors.append(_refusal(error, self.first, given))
        raise UsageError(errors[0])

    def _outputs(self, index: int) -> Outputs:
        def kept(outputs: Mapping[str, Any]) -> dict[str, Tensor]:
            return {name: backends.export(each).copy() for name, each in outputs.items()}

        side = self.runners()[index]
        with leaving_no_trace(side):
            return dict(side.run(keep=kept))

    def _paired(self, ref: Outputs, cand: Outputs) -> tuple[Routes, Routes]:
        tasks = [side.interface.task for side in self.sides]
        spare = {name for side in self.sides for name in side.interface.spare}
        routes = pair_outputs(ref, cand, not all(tasks) or tasks[0] == tasks[1], spare)
        if routes[0]:
            return routes
        told = [
            f"the {side.label}{f' is for {task}, and' * bool(task)} gives "
            + (listed([f"{name} {t.shape}".strip() for name, t in own.items()], 3) or "no tensor")
            for side, task, own in zip(self.sides, tasks, (ref, cand))
        ]
        raise UsageError(
            f"the two have no output in common, so they are models for different tasks: {told[0]}, "
            f"while {told[1]}. Name two with the same head, or compare a part with parity.bisect"
        )

    def _lacking_inputs(self) -> Iterator[str]:
        reference, candidate = self.sides
        for role, what in _UNTRIED.items():
            if (name := reference.takes(role)) and not candidate.takes(role):
                yield f"the candidate takes no {name}, so {what} was not tried"

    def _note_the_rest(
        self, outputs: tuple[Outputs, Outputs], routes: tuple[Routes, Routes]
    ) -> None:
        """An output with no counterpart is a caveat if it is the main one, or may have one."""
        paired = [[route[0] for route in each.values()] for each in routes]
        rests = [
            {n: t.shape for n, t in own.items() if n not in (*taken, *side.interface.spare)}
            for side, own, taken in zip(self.sides, outputs, paired)
        ]
        for side, own, rest, other in zip(self.sides, outputs, rests, rests[::-1]):
            grave = next(iter(own), None) in rest or not {*rest.values()}.isdisjoint(other.values())
            said = self.caveats if grave else self.notes
            said += [f"the {side.label}'s {listed([*rest])} had no counterpart"] * bool(rest)
        places = [[[*own].index(n) for n in taken] for own, taken in zip(outputs, paired)]
        order = [b for _, b in sorted(zip(*places))]
        if order != sorted(order) and paired[0] != paired[1]:
            self.caveats.append(f"the outputs come in another order ({self.notes[1]})")

    def _mask(self, ref: Outputs, routes: Routes) -> Any:
        axes = Given.of(Inputs.of(self.first.inputs)).axes
        real = next((axis.real for axis in axes if axis.real is not None), None)
        shapes = {name * (len(routes) > 1): ref[route[0]].shape for name, route in routes.items()}
        masks = {} if real is None else real_positions(shapes, real, None)
        return masks.get("", masks) if masks else None


def _refusal(error: RunError, first: First, given: Any) -> str:
    remedy = GIVE_INPUTS if given is None else "check them"
    if error.out_of_memory:
        return f"the {error.label} ran out of memory on {first}; free some, or give smaller inputs"
    last = str(error).splitlines()[-1].strip()
    return f"the {error.label} refuses the inputs {first}: {last}; {remedy}"
