"""Two models with one input that both take, and their outputs paired."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from ... import backends
from ...backends import conventions
from ...backends.conventions import Slot, TensorRoute, TensorRoutes
from ...backends.outputs import opaque_type
from ...core.roles import Role
from ...core.settings import SettingDifference, differences, lone_fields
from ...core.tensors import Tensor
from ...core.trees import leaves
from ...errors import UsageError
from ...inputs.declared import GIVE_INPUTS
from ...inputs.fields import Given
from ...inputs.files import read_inputs
from ...inputs.first import First, as_prepared, first_input, with_routes
from ...inputs.padded_outputs import real_positions
from ...inputs.prompts import OCCASIONS, Occasion, Prompt, media_of, prompts_for
from ...inputs.shipped import ShippedModel
from ...phrases import INPUTS, OUTPUTS, listed
from ...sides.inputs import Inputs
from ...sides.recordings.scopes import Unavailable
from ...sides.runs import Run, RunError, RunSpec
from ...sides.side import Side, leaving_no_trace
from ...verdict.gaps import Gap
from ...verdict.kinds import GapKind
from .lone_encoder import with_lone_encoder
from .output_pairs import SYNONYMS, pair_outputs

Models = tuple[ShippedModel, ShippedModel]
# All that a model returns, under its own names. Each is a `Tensor`, or a plain value.
NamedOutputs = Mapping[str, Any]
# A recording holds them all, whichever the reference takes.
MAX_FIRST_PROMPTS = 3


@dataclass(frozen=True)
class Pair:
    """Each tuple has the reference's first, and then the candidate's."""

    models: Models
    sides: tuple[Side, Side]  # on the first input, giving the outputs that the two share
    first: First
    gives: tuple[TensorRoutes, TensorRoutes]  # from a model's outputs to the shared ones
    # The outputs with no partner, each with the name of its type if that is why.
    unpaired_outputs: tuple[dict[str, str | None], dict[str, str | None]]
    mask: Any  # of the real positions in the first input's outputs
    gaps: tuple[Gap, ...]

    @property
    def notes(self) -> tuple[str, str]:
        return f"{INPUTS}{self.first}", f"{OUTPUTS}{_names_of(self.gives)}"

    @property
    def has_one_program(self) -> bool:
        """Whether both sides have the same functions, however their layers were set up."""
        reference, candidate = self.models
        if reference.interface.library != candidate.interface.library:
            return False
        return bool(reference.code.program) and reference.code.program == candidate.code.program

    @property
    def other_settings(self) -> list[SettingDifference]:
        """The fields of the configs that may change a value, and differ or are one side's alone."""
        ref, cand = (model.interface.settings for model in self.models)
        return [*differences(ref, cand), *lone_fields(ref, cand)]

    @property
    def inputs_by_role(self) -> dict[Role, str]:
        """The name that both sides share for each input of the reference's."""
        slots, takes = self.models[0].interface.slots, self.first.routes[0]
        return {slot.role: takes[slot.name][0] for slot in slots if slot.name in takes}

    def seeded(self, seed: int) -> Pair:
        reference, candidate = self.sides
        return replace(self, sides=(reference.seeded(seed), candidate.seeded(seed)))

    def refreshed(self) -> Pair:
        """After a change to the weights."""
        reference, candidate = self.sides
        return replace(self, sides=(reference.refreshed(), candidate.refreshed()))

    def given_also(self, more: Mapping[str, Any]) -> Pair:
        """With further inputs. Raises `UsageError` if a model does not take them."""
        return self._given(first_input(self.models, {**self.first.inputs, **more}))

    def given_instead(self, prompt: Prompt) -> Pair:
        """With no mask. Raises `UsageError` if a model does not take these inputs."""
        first = as_prepared(prompt.inputs, prompt.origin, self.models)
        return replace(self._given(first), mask=None, gaps=())

    def _given(self, first: First) -> Pair:
        reference, candidate = (
            computing_like(side, _side(model, first.inputs, takes, gives))
            for side, model, takes, gives in zip(self.sides, self.models, first.routes, self.gives)
        )
        return replace(self, first=first, sides=(reference, candidate))

    def weights_read(self, index: int, label: Any = "weights read") -> set[str]:
        """Those that one side computes with on this input, if its backend can tell."""
        model, takes, gives = self.models[index], self.first.routes[index], self.gives[index]

        def names() -> list[str]:
            noting = _side(model, self.first.inputs, takes, gives, conventions.weights_read)
            side = noting.seeded(self.sides[index].seed)
            with suppress(RunError), leaving_no_trace(side):
                return list(side.run(RunSpec("to see which weights it reads")).output)
            return []

        return set(model.archive.recall(label, names))


def pair_up(reference: ShippedModel, candidate: ShippedModel, given: Any) -> Pair:
    """`given` is tensors, texts, a file of either, or None. Each model is run once."""
    (reference, candidate), gaps = with_lone_encoder(reference, candidate)
    models, given = (reference, candidate), _by_name(given)
    seed = 0 if reference.interface.samples or candidate.interface.samples else None
    first, ref_side, ref = _accepted_input(models, given, seed)
    cand_side = _side(candidate, first.inputs, first.routes[1], None).seeded(seed)
    try:
        cand = _outputs_of(cand_side)
    except RunError as error:
        _require_fair_inputs(error, candidate, first, given)
        # The search will place it, and needs only the main output for that.
        cand = {name: ref[name] for name in list(ref)[:1]}
    gives = _as_recorded(_paired_outputs(models, ref, cand), reference)
    sides = (
        _routed(ref_side, reference, first.routes[0], gives[0]),
        _routed(cand_side, candidate, first.routes[1], gives[1]),
    )
    unpaired = _unpaired(ref, gives[0]), _unpaired(cand, gives[1])
    if _in_another_order(ref, cand, gives):
        gaps.append(Gap(GapKind.OUTPUT_ORDER, facts=(_names_of(gives),)))
    return Pair(models, sides, first, gives, unpaired, _mask(first, ref, gives[0]), tuple(gaps))


def _by_name(given: Any) -> Any:
    if isinstance(given, (str, os.PathLike)):
        return read_inputs(given)
    if given is None or isinstance(given, (Mapping, list)):
        return given
    return {f"input{number}": value for number, value in enumerate(Inputs.of(given).args)}


def _side(
    model: ShippedModel,
    inputs: Mapping[str, Any],
    takes: TensorRoutes,
    gives: TensorRoutes | None,
    convention: Any = conventions.call,
) -> Side:
    """With no `gives`, its output is all the model's, under their own names."""
    function = model.function(convention)

    def call(native: Any, /, **given: Any) -> Any:
        return function(native, given, takes, gives)

    return Side.calling(model.label, model.model, call, Inputs.of(inputs))


def computing_like(known: Side, side: Side) -> Side:
    """Another way to call the same model, which computes as it did."""
    return replace(side.set_up_like(known), arithmetic=known.arithmetic)


def _routed(unrouted: Side, model: ShippedModel, takes: TensorRoutes, gives: TensorRoutes) -> Side:
    """The side that gives the shared outputs. They are among those that the model just gave."""
    side = computing_like(unrouted, _side(model, unrouted.inputs.kwargs, takes, gives))
    if model.archive.is_transcript:  # which has a second run, and what follows hangs on that
        return side
    try:
        run = unrouted.run()
        return side.having_run(Run(conventions.routed(run.output, gives), run.log))
    except (RunError, KeyError, IndexError, ValueError):  # its own run will show what is wrong
        return side


def _outputs_of(side: Side) -> NamedOutputs:
    with leaving_no_trace(side):
        outputs = side.run().output
    return {
        name: backends.export(value) if backends.is_tensor(value) else value
        for name, value in outputs.items()
    }


def _accepted_input(
    models: Models, given: Any, seed: int | None
) -> tuple[First, Side, NamedOutputs]:
    """The first input that the reference takes, with its side and its outputs."""
    refusals: list[str] = []
    for first in _inputs_to_try(models, given, refusals):
        side = _side(models[0], first.inputs, first.routes[0], None).seeded(seed)
        try:
            return first, side, _outputs_of(side)
        except RunError as error:
            refusals.append(_refusal(error, first, given))
    raise UsageError(refusals[0])


def _inputs_to_try(models: Models, given: Any, refusals: list[str]) -> Iterator[First]:
    if given is not None:
        yield _first_input(models, given, every=False)
        return
    try:
        yield _first_input(models, given, every=False)
        # A model with two towers needs its optional inputs as well.
        yield _first_input(models, given, every=True)
    except UsageError as error:
        refusals.append(str(error))
    # Only its processor may know what else goes with the text, and in what form.
    media = media_of(models[0])
    for occasion in OCCASIONS:
        if occasion.is_first and occasion.medium in media:
            yield from _first_prompts(models, occasion)


def _first_prompts(models: Models, occasion: Occasion) -> Iterator[First]:
    def make() -> list[Prompt]:
        return list(islice(prompts_for(occasion, models), MAX_FIRST_PROMPTS))

    for inputs, origin in models[0].archive.recall(("first prompts", occasion.name), make):
        with suppress(UsageError):
            yield as_prepared(inputs, origin, models)


def _first_input(models: Models, given: Any, every: bool) -> First:
    """It is made from what both declare, so a recording keeps it against a change in the port."""
    archive = models[0].archive

    def make() -> tuple[dict[str, Any], str]:
        first = first_input(models, given, every=every, positions=not archive.is_transcript)
        return first.inputs, first.origin

    inputs, origin = archive.recall(("first input", given, every), make)
    return with_routes(dict(inputs), origin, models)


def _require_fair_inputs(
    error: RunError, candidate: ShippedModel, first: First, given: Any
) -> None:
    """A candidate that raises differs only if it was given just what the reference took."""
    if error.out_of_memory:
        raise UsageError(_refusal(error, first, given)) from None
    slots, takes = candidate.interface.slots, first.routes[1]
    guessed = []
    if candidate.interface.rigid:  # a graph needs them all, so we made up the others
        guessed += [slot.name for slot in slots if slot.name not in takes]
    guessed += [slot.name for slot in slots if _is_renamed(slot, takes)]
    if guessed:
        raise UsageError(
            f"{_refusal(error, first, given)}. Its {listed(guessed)} had to be guessed, "
            "so that says nothing of the port"
        ) from None


def _is_renamed(slot: Slot, takes: TensorRoutes) -> bool:
    """One of several inputs that has another name and no role, so its meaning is a guess."""
    if slot.name not in takes or slot.role != "other":
        return False
    return len(takes) > 1 and takes[slot.name][0] != slot.name


def _refusal(error: RunError, first: First, given: Any) -> str:
    if error.out_of_memory:
        return f"the {error.label} ran out of memory on {first}; free some, or give smaller inputs"
    remedy = GIVE_INPUTS if given is None else "check them"
    last_line = str(error).splitlines()[-1].strip()
    return f"the {error.label} refuses the inputs {first}: {last_line}; {remedy}"


def _paired_outputs(
    models: Models, ref: NamedOutputs, cand: NamedOutputs
) -> tuple[TensorRoutes, TensorRoutes]:
    ref_task, cand_task = (model.interface.task for model in models)
    same_task = not (ref_task and cand_task) or ref_task == cand_task
    spare = {name for model in models for name in model.interface.spare}
    by_shape = _may_pair_by_shape(models)
    gives = pair_outputs(_tensors(ref), _tensors(cand), same_task, spare, by_shape=by_shape)
    for name in _plain_namesakes(ref, cand):
        if not any(name in _sources(routes) for routes in gives):
            gives[0][name or "output"] = gives[1][name or "output"] = TensorRoute(name)
    if not gives[0]:
        raise UsageError(
            "the two have no output in common, so they are models for different tasks: "
            f"{_what_it_gives(models[0], ref)}, while {_what_it_gives(models[1], cand)}. "
            "Name two with the same head, or compare a part with parity.bisect"
        )
    return gives


def _may_pair_by_shape(models: Models) -> bool:
    """Whether two outputs that are left over, and have one shape, are meant to be the same."""
    try:
        # A pooling stage gives an output that the model itself does not.
        return not any("pooling" in model.shipment.deployed for model in models)
    except Unavailable:
        return False


def _plain_namesakes(ref: NamedOutputs, cand: NamedOutputs) -> list[str]:
    """The outputs of one name that can be compared, but are no tensor on some side."""
    names = []
    for name in ref:
        if name not in cand or opaque_type(ref[name]) or opaque_type(cand[name]):
            continue
        if not (isinstance(ref[name], Tensor) and isinstance(cand[name], Tensor)):
            names.append(name)
    return names


def _what_it_gives(model: ShippedModel, outputs: NamedOutputs) -> str:
    shapes = [f"{name} {tensor.shape}".strip() for name, tensor in _tensors(outputs).items()]
    task = f" is for {model.interface.task}, and" if model.interface.task else ""
    return f"the {model.label}{task} gives {listed(shapes, 3) or 'no tensor'}"


def _as_recorded(
    gives: tuple[TensorRoutes, TensorRoutes], reference: ShippedModel
) -> tuple[TensorRoutes, TensorRoutes]:
    """A port that has since lost an output, or raises, is held to those that were recorded."""
    ref_gives, cand_gives = reference.archive.recall("outputs", lambda: gives)
    return gives if ref_gives == gives[0] else (ref_gives, cand_gives)


def _tensors(outputs: NamedOutputs) -> dict[str, Tensor]:
    return {name: value for name, value in outputs.items() if isinstance(value, Tensor)}


def _sources(gives: TensorRoutes) -> list[str]:
    """The model's own names for the shared outputs."""
    return [route[0] for route in gives.values()]


def _names_of(gives: tuple[TensorRoutes, TensorRoutes]) -> str:
    names = []
    for shared, ref, cand in zip(gives[0], *map(_sources, gives)):
        is_renamed = ref and cand and ref != cand
        names.append(f"{ref} = {cand}" if is_renamed else shared)
    return ", ".join(names)


def _unpaired(outputs: NamedOutputs, gives: TensorRoutes) -> dict[str, str | None]:
    paired = _sources(gives)
    return {name: opaque_type(value) for name, value in outputs.items() if name not in paired}


def _in_another_order(
    ref: NamedOutputs, cand: NamedOutputs, gives: tuple[TensorRoutes, TensorRoutes]
) -> bool:
    ref_names, cand_names = map(_sources, gives)
    partner = dict(zip(ref_names, cand_names))
    # With the same names on both sides, their order does not matter.
    if all(names[0] == names[1] or names in SYNONYMS for names in partner.items()):
        return False
    in_ref_order = [partner[name] for name in ref if partner.get(name) in cand]
    return in_ref_order != [name for name in cand if name in in_ref_order]


def _mask(first: First, ref: NamedOutputs, gives: TensorRoutes) -> Any:
    axes = Given.of(Inputs.of(first.inputs)).axes
    real = next((axis.real for axis in axes if axis.real is not None), None)
    if real is None:
        return None
    tensors = _tensors(ref)
    paths = list(gives) if len(gives) > 1 else [""]  # a single output has no name
    shapes = {
        path: tensors[source].shape
        for path, source in zip(paths, _sources(gives))
        if source in tensors
    }
    masks = real_positions(shapes, real, None)
    return masks.get("", masks) if masks else None


def mask_of(inputs: Mapping[str, Any], output: Any) -> Any:
    """Of the real positions in the output for a prompt. Its other masks are of its pictures."""
    real = np.asarray(inputs.get("attention_mask", True), bool)
    if real.all() or real.ndim != 2:
        return None
    masks = {}
    for path, leaf in leaves(output).items():
        shape = tuple(leaf.shape) if backends.is_tensor(leaf) else ()
        # A model may put the picture's own positions in front of the text's.
        if len(shape) > 2 and shape[0] == len(real) and shape[1] >= real.shape[1]:
            in_front = np.ones((len(real), shape[1] - real.shape[1]), bool)
            masks[path] = np.concatenate([in_front, real], axis=1)
    return masks.get("", masks) if masks else None
