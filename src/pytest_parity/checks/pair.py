"""Two models with one input that both take, and their outputs paired."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from .. import backends
from ..backends import conventions
from ..backends.conventions import Route, Routes, Slot
from ..backends.outputs import opaque_type
from ..core.tensors import Tensor
from ..errors import UsageError
from ..inputs.fields import Given
from ..inputs.files import read_inputs
from ..inputs.first import GIVE_INPUTS, First, first_input
from ..inputs.padded_outputs import real_positions
from ..inputs.shipped import ShippedModel
from ..phrases import listed
from ..sides.inputs import Inputs
from ..sides.models import is_recorded
from ..sides.runs import RunError, RunSpec
from ..sides.side import Side, leaving_no_trace
from ..verdict.gaps import Gap, GapKind
from .output_pairs import Outputs, pair_outputs


class Pair:
    """`given` is tensors, texts, a file of either, or None."""

    def __init__(self, reference: ShippedModel, candidate: ShippedModel, given: Any) -> None:
        if isinstance(given, (str, os.PathLike)):
            given = read_inputs(given)
        elif given is not None and not isinstance(given, (Mapping, list)):
            given = {f"input{n}": each for n, each in enumerate(Inputs.of(given).args)}
        self.sides = reference, candidate
        self.seed = 0 if any(side.interface.samples for side in self.sides) else None
        self.exact = False  # quantised weights count as the floats that they stand for
        self.gives: tuple[Routes | None, Routes | None] = None, None
        self.recorded = is_recorded(reference.model)
        self.first, ref = self._accepted(given)
        try:
            cand = self._outputs(1)
        except RunError as error:  # bisect will place it
            self._require_fair_inputs(error, given)
            cand = {name: ref[name] for name in [*ref][:1]}
        self.gives = routes = self._paired(ref, cand)
        self.unpaired_outputs = _unpaired(ref, routes[0]), _unpaired(cand, routes[1])
        both = zip(routes[0].items(), routes[1].values())
        names = [f"{a[0]} = {b[0]}" if a[0] != b[0] and a[0] and b[0] else n for (n, a), b in both]
        self.notes = [f"inputs: {self.first}", f"outputs: {', '.join(names)}"]
        self.gaps: list[Gap] = []
        if _in_another_order((ref, cand), routes):
            self.gaps.append(Gap(GapKind.OUTPUT_ORDER, facts=(", ".join(names),)))
        self.mask = self._mask(ref, routes[0])

    @property
    def has_one_program(self) -> bool:
        """Whether both sides have the same functions, however their layers were set up."""
        reference, candidate = self.sides
        if reference.interface.library != candidate.interface.library:
            return False
        return bool(reference.code.program) and reference.code.program == candidate.code.program

    def runners(self) -> tuple[Side, Side]:
        reference, candidate = (self._runner(index, conventions.call) for index in (0, 1))
        return replace(reference, dequantised=self.exact), replace(
            candidate, dequantised=self.exact
        )

    def _runner(self, index: int, convention: Any) -> Side:
        """`convention` is given one side's model, the first input, and that side's routes."""
        side, takes, gives = self.sides[index], self.first.routes[index], self.gives[index]
        function = side.function(convention)

        def call(model: Any, /, **inputs: Any) -> Any:
            return function(model, inputs, takes, gives)

        inputs = Inputs.of(self.first.inputs)
        return Side.calling(side.label, side.model, call, inputs).seeded(self.seed)

    def _accepted(self, given: Any) -> tuple[First, dict[str, Any]]:
        """A model with two towers needs its optional inputs as well."""
        errors = []
        for every in (False, True)[: 1 + (given is None)]:
            self.first = first_input(self.sides, given, every=every, positions=not self.recorded)
            try:
                return self.first, self._outputs(0)
            except RunError as error:
                errors.append(_refusal(error, self.first, given))
        raise UsageError(errors[0])

    def _require_fair_inputs(self, error: RunError, given: Any) -> None:
        """A candidate that raises differs only if it was given just what the reference took."""
        if error.out_of_memory:
            raise UsageError(_refusal(error, self.first, given)) from None
        candidate, routes = self.sides[1], self.first.routes[1]
        if candidate.interface.rigid:
            guessed = [slot.name for slot in candidate.interface.slots if slot.name not in routes]
        else:
            guessed = []
        # An input of another name, whose meaning we had to guess.
        guessed += [s.name for s in candidate.interface.slots if self._is_renamed(s, routes)]
        if guessed:
            raise UsageError(
                f"{_refusal(error, self.first, given)}. Its {listed(guessed)} had to be guessed, "
                "so that says nothing of the port"
            ) from None

    def _is_renamed(self, slot: Slot, routes: Routes) -> bool:
        if slot.name not in routes or slot.role != "other":
            return False
        is_one_of_several = len(routes) > 1
        return is_one_of_several and routes[slot.name][0] != slot.name

    def weights_read(self, index: int) -> set[str]:
        """Those that one side computes with on the first input, if its backend can tell."""
        runner = self._runner(index, conventions.weights_read)
        with suppress(RunError), leaving_no_trace(runner):
            return set(runner.run(RunSpec("to see which weights it reads")).output)
        return set()

    def _outputs(self, index: int) -> dict[str, Any]:
        """Each is a `Tensor`, or a plain value."""

        def kept(outputs: Mapping[str, Any]) -> dict[str, Any]:
            return {
                name: backends.export(each).copy() if backends.is_tensor(each) else each
                for name, each in outputs.items()
            }

        side = self.runners()[index]
        with leaving_no_trace(side):
            return kept(side.run().output)

    def _paired(self, ref: dict[str, Any], cand: dict[str, Any]) -> tuple[Routes, Routes]:
        tasks = [side.interface.task for side in self.sides]
        same_task = not all(tasks) or tasks[0] == tasks[1]
        spare = {name for side in self.sides for name in side.interface.spare}
        tensors = _tensors(ref), _tensors(cand)
        routes = pair_outputs(*tensors, same_task, spare, by_shape=self._may_guess())
        for name in (name for name in ref if name in cand):
            is_plain = name not in tensors[0] or name not in tensors[1]
            is_taken = any(route[0] == name for own in routes for route in own.values())
            if is_plain and not (is_taken or opaque_type(ref[name]) or opaque_type(cand[name])):
                routes[0][name or "output"] = routes[1][name or "output"] = Route(name)
        if routes[0]:
            return routes
        told = [
            f"the {side.label}{f' is for {task}, and' * bool(task)} gives "
            + (listed([f"{name} {t.shape}".strip() for name, t in own.items()], 3) or "no tensor")
            for side, task, own in zip(self.sides, tasks, tensors)
        ]
        raise UsageError(
            f"the two have no output in common, so they are models for different tasks: {told[0]}, "
            f"while {told[1]}. Name two with the same head, or compare a part with parity.bisect"
        )

    def _may_guess(self) -> bool:
        """Whether two outputs that are left over, and have one shape, are meant to be the same."""
        if self.recorded:  # it holds the pairs that it was made with
            return False
        # A pooling stage gives an output that the model itself does not.
        return not any("pooling" in side.shipment.deployed for side in self.sides)

    def _mask(self, ref: dict[str, Any], routes: Routes) -> Any:
        axes = Given.of(Inputs.of(self.first.inputs)).axes
        real = next((axis.real for axis in axes if axis.real is not None), None)
        tensors = _tensors(ref)
        shapes = {
            name if len(routes) > 1 else "": tensors[route[0]].shape
            for name, route in routes.items()
            if route[0] in tensors
        }
        masks = {} if real is None else real_positions(shapes, real, None)
        return masks.get("", masks) if masks else None


def _tensors(outputs: Mapping[str, Any]) -> Outputs:
    return {name: each for name, each in outputs.items() if isinstance(each, Tensor)}


def _unpaired(outputs: Mapping[str, Any], routes: Routes) -> dict[str, str | None]:
    """Each with the name of its type, if that is why."""
    paired = {route[0] for route in routes.values()}
    return {name: opaque_type(each) for name, each in outputs.items() if name not in paired}


def _in_another_order(
    outputs: tuple[Mapping[str, Any], ...], routes: tuple[Routes, Routes]
) -> bool:
    """With the same names on both sides, their order does not matter."""
    paired = [[route[0] for route in each.values()] for each in routes]
    places = [[[*own].index(name) for name in names] for own, names in zip(outputs, paired)]
    order = [cand for _, cand in sorted(zip(*places))]
    return order != sorted(order) and paired[0] != paired[1]


def _refusal(error: RunError, first: First, given: Any) -> str:
    remedy = GIVE_INPUTS if given is None else "check them"
    if error.out_of_memory:
        return f"the {error.label} ran out of memory on {first}; free some, or give smaller inputs"
    last = str(error).splitlines()[-1].strip()
    return f"the {error.label} refuses the inputs {first}: {last}; {remedy}"
