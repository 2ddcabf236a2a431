"""Every check that applies to two models, with inputs and calls that nobody had to write."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from .. import backends
from ..backends import conventions
from ..backends.conventions import Routes
from ..core.settings import differences, lengths_named
from ..core.tensors import Tensor
from ..errors import UsageError
from ..inputs.fields import FLOATS, Given
from ..inputs.files import read_inputs
from ..inputs.first import GIVE_INPUTS, First, Side, first_input
from ..inputs.padded_outputs import real_positions
from ..inputs.variations import FIRST_PLAIN_ID, Variation
from ..phrases import listed
from ..progress import Progress
from ..results import Check
from ..runners.runner import Inputs, RunError, Runner, leaving_no_trace
from .batches import require_side
from .bisect import bisect
from .compare import Criteria, judge
from .decode import decode
from .output_pairs import Outputs, pair_outputs
from .probe import probe
from .tokenizers import tokenizers
from .unreached import in_words
from .weights_in_use import weights_in_use

STEPS = 6
PROMPT = 8
# Decoding is made to cross the end of a window up to this long.
MAX_WINDOW = 512
STAGES = 6


def whole(
    reference: Any,
    candidate: Any,
    given: Any,
    criteria: Criteria,
    budget: int,
    padding_side: str | None,
) -> list[Check]:
    """The search comes first in the list, as its report says most."""
    require_side(padding_side)
    if isinstance(given, (str, os.PathLike)):
        given = read_inputs(given)
    elif given is not None and not isinstance(given, (Mapping, list)):
        given = {f"input{n}": each for n, each in enumerate(Inputs.of(given).args)}
    with Progress("checking", STAGES, logs=True) as bar:
        bar.advance(note="making inputs")
        pair = _Pair(Side("reference", reference), Side("candidate", candidate), given)
        criteria = replace(criteria, mask=pair.mask)
        bar.advance(note="tokenizers")
        beside = [*pair.tokenizers(), *pair.processors()]
        bar.advance(note="bisect")
        search = bisect(*pair.runners(), criteria, None)
        if any(row.cause == "sampling" for row in search.rows):
            pair.seed = 0
            search = bisect(*pair.runners(), criteria, None)
        bar.advance(note="weights")
        weights = weights_in_use(*pair.runners(), search)
        bar.advance(note="probe")
        checks = [search, *(pair.probe(criteria, budget, padding_side) if search.ok else ())]
        bar.advance(note="decode")
        checks += pair.decode(replace(criteria, mask=None)) if all(checks) else ()
    if isinstance(weights, str):
        pair.notes.append(weights)
    # What probe goes on to try is no gap.
    own = [note for note in search.notes if len(checks) == 1 or note != search._unreached]
    notes = (*pair.notes, *own, *(note for side in pair.sides for note in side.notes))
    settings = in_words(differences(*(side.interface.settings for side in pair.sides)))
    if not search.ok:
        notes, settings = (*settings, *notes), []
    caveats = dict.fromkeys((*search.caveats, *settings, *pair.caveats))
    checks[0] = replace(search, notes=notes, caveats=tuple(caveats), inputs=pair.first.inputs)
    checks[1:] = [
        replace(each, caveats=tuple(c for c in each.caveats if c not in caveats))
        for each in checks[1:]
    ]
    return [*checks, *([] if isinstance(weights, str) else [weights]), *beside]


class _Pair:
    def __init__(self, reference: Side, candidate: Side, given: Any) -> None:
        self.sides = reference, candidate
        self.seed = 0 if any(side.interface.samples for side in self.sides) else None
        self.caveats: list[str] = []
        self.gives: tuple[Routes | None, Routes | None] = None, None
        self.first, ref = self._accepted(given)
        try:
            cand = self._outputs(1)
        except RunError as error:  # bisect will place it
            if error.out_of_memory:
                raise UsageError(_refusal(error, self.first)) from None
            cand = {name: ref[name] for name in [*ref][:1]}
        self.gives = self._paired(ref, cand)
        names = [
            f"{a[0]} = {b[0]}" if a[0] != b[0] and a[0] and b[0] else name
            for (name, a), b in zip(self.gives[0].items(), self.gives[1].values())
        ]
        self.notes = [f"inputs: {self.first}", f"outputs: {', '.join(names)}"]
        self.notes += ["both sides sample from one seed"] * (self.seed is not None)
        for side, own, routes in zip(self.sides, (ref, cand), self.gives):
            if rest := [name for name in own if name not in (r[0] for r in routes.values())]:
                said = self.caveats if rest[0] == next(iter(own)) else self.notes
                said.append(f"the {side.label}'s {listed(rest)} had no counterpart")
        axes = Given.of(Inputs.of(self.first.inputs)).axes
        real = next((axis.real for axis in axes if axis.real is not None), None)
        shapes = {
            n if len(self.gives[0]) > 1 else "": ref[r[0]].shape for n, r in self.gives[0].items()
        }
        masks = {} if real is None else real_positions(shapes, real, None)
        self.mask = masks.get("", masks) if masks else None

    def _accepted(self, given: Any) -> tuple[First, Outputs]:
        """A model with two towers needs its optional inputs as well."""
        errors = []
        for every in (False, True)[: 1 + (given is None)]:
            self.first = first_input(self.sides, given, every=every)
            try:
                return self.first, self._outputs(0)
            except RunError as error:
                errors.append(_refusal(error, self.first))
        raise UsageError(errors[0])

    def _outputs(self, index: int) -> Outputs:
        def kept(outputs: Mapping[str, Any]) -> dict[str, Tensor]:
            return {name: backends.export(each).copy() for name, each in outputs.items()}

        side = self.runners()[index]
        with leaving_no_trace(side):
            return dict(side.run(keep=kept))

    def _paired(self, ref: Outputs, cand: Outputs) -> tuple[Routes, Routes]:
        tasks = [side.interface.task for side in self.sides]
        routes = pair_outputs(ref, cand, same_task=not all(tasks) or tasks[0] == tasks[1])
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

    def runners(self) -> tuple[Runner, Runner]:
        def runner(side: Side, takes: Routes, gives: Routes | None) -> Runner:
            function, inputs = side.function(conventions.call), Inputs.of(self.first.inputs)

            def call(model: Any, /, **inputs: Any) -> Any:
                return function(model, inputs, takes, gives)

            return Runner.calling(side.label, side.model, call, inputs).seeded(self.seed)

        reference, candidate = map(runner, self.sides, self.first.routes, self.gives)
        return reference, candidate

    def tokenizers(self) -> Iterator[Check]:
        ref, cand = (side.tokenizers for side in self.sides)
        for name in ref.keys() & cand.keys():
            check = tokenizers(ref[name], cand[name], None)
            yield check if name == "tokenizer" else replace(check, name=name)
        for side, own, other in zip(self.sides, (ref, cand), (cand, ref)):
            if own.keys() - other.keys():
                self.notes.append(f"only the {side.label} has a tokenizer, so it was not checked")

    def processors(self) -> Iterator[Check]:
        slots = (s for s in self.sides[0].interface.slots if s.required and s.role in FLOATS)
        for slot in [*slots][:1]:
            ref, cand = (side.preprocess(slot) for side in self.sides)
            if ref and cand:
                yield judge("processor", "compare", ref, cand, Criteria())

    def probe(self, criteria: Criteria, budget: int, side: str | None) -> Iterator[Check]:
        """A graph for images is often made for one size, and says so."""
        reference, candidate = self.runners()
        interface = self.sides[1].interface
        sized = [s for s in interface.slots if s.role == "image" and all(s.shape[1:])]
        fixed = interface.rigid and bool(sized)

        def wanted(variation: Variation) -> bool:
            if variation.padding and side not in (None, variation.padding.side):
                return False
            return not (fixed and any(axis.main.role == "image" for axis, _ in variation.sizes))

        if fixed:
            self.notes.append("the candidate declares one size of image, so no other was tried")
        if budget and Given.of(reference.inputs).axes:
            yield probe(reference, candidate, criteria, budget, wanted)

    def decode(self, criteria: Criteria) -> Iterator[Check]:
        faces, inputs = [side.interface for side in self.sides], self.first.inputs
        roles = {
            slot.role: route[0]
            for slot in faces[0].slots
            if (route := self.first.routes[0].get(slot.name))
        }
        name = roles.get("target") or roles.get("tokens")
        logits = "logits" in (self.gives[0] or ()) or "logits" in (
            r[0] for r in (self.gives[1] or {}).values()
        )
        if not (name and logits and any(face.decodes for face in faces)):
            return
        if not all(face.decodes or face.rigid or not face.task for face in faces):
            return
        others = {key: each for key, each in inputs.items() if key != name and "target" in roles}
        pads = [face.ids["pad"] for face in faces if "pad" in face.ids]

        def stepper(side: Side, takes: Routes) -> Any:
            function, model, state = side.function(conventions.step), side.model, dict[str, Any]()

            def step(tokens: Any) -> Any:
                # A model may choose the padding's id, which only some libraries hide.
                ids = backends.export(tokens).values().copy()
                ids[:, 1:][np.isin(ids[:, 1:], pads)] = FIRST_PLAIN_ID
                return function(model, {**others, name: ids}, takes, name, state)

            return step

        tokens = backends.export(inputs[name]).values()
        length = 1 if "target" in roles else self._prompt_length()
        prompt = tokens[:, np.arange(length) % max(tokens.shape[1] - 1, 1)]
        reference, candidate = map(stepper, self.sides, self.first.routes)
        check = decode(reference, candidate, prompt, STEPS, criteria)
        if failure := next((f for f in check.findings if "reference" in f._raised), None):
            self.caveats.append(f"decoding was not checked, as {failure.message}")
        else:
            yield check

    def _prompt_length(self) -> int:
        faces = [side.interface for side in self.sides]
        named = (each for face in faces for each in lengths_named(face.settings, ()))
        windows = [each.value for each in named if each.window and each.value <= MAX_WINDOW]
        limits = [face.longest - STEPS - 2 for face in faces if face.longest]
        return max(1, min([max(PROMPT, min(windows, default=0) - STEPS // 2), *limits]))


def _refusal(error: RunError, first: First) -> str:
    if error.out_of_memory:
        return f"the {error.label} ran out of memory on {first}; free some, or {GIVE_INPUTS}"
    last = str(error).splitlines()[-1].strip()
    return f"the {error.label} refuses the inputs {first}: {last}; {GIVE_INPUTS}"
