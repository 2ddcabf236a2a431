"""The inputs and outputs that only one side has, and the inputs that no run gave."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ...core.names import named_by
from ...inputs.fields import FLOATS
from ...inputs.shipped import ShippedModel
from ...phrases import listed
from ...verdict.gaps import Gap
from ...verdict.kinds import GapKind
from ..examining.examination import Examination
from ..examining.pair import Pair

_OF_A_PICTURE = re.compile(r"image_sizes|pixel_attention_mask")
_UNTRIED = {"mask": "padding", "types": "a second segment"}


def lone_inputs(pair: Pair) -> Iterator[Gap]:
    for side, other in (pair.models, pair.models[::-1]):
        for role, untried in _UNTRIED.items():
            name = side.takes(role)
            if name is None or other.takes(role):
                continue
            # A sentence embedder is given one text at a time, and so no second segment.
            is_unused = role == "types" and "pooling" in side.shipment.deployed
            if is_unused or role in other.shipment.no_place_for or _is_never_given(side, name):
                yield Gap(GapKind.NO_SUCH_THING, name, side.label, (name,))
            # A model with one kind of segment takes their ids too, which can only be zeros.
            elif not other.has_input(name):
                yield Gap(GapKind.INPUT, name, other.label, (untried,))


def untried_inputs(examination: Examination) -> Iterator[Gap]:
    """The reference's optional ones, and a cache of either side's that no convention can step."""
    pair = examination.pair
    candidate = pair.models[1]
    names = _optional_and_not_given(examination)
    with_a_cache = [model for model in pair.models if model.shipment.own_cache]
    if not (names or with_a_cache) or pair.has_one_program:
        return
    for name in names:
        if candidate.has_input(name):
            yield Gap(GapKind.UNTRIED, name)
        else:
            yield Gap(GapKind.INPUT, name, candidate.label, ("that input of the reference's",))
    for model in with_a_cache:
        why = f"the {model.label} keeps a cache of its own kind, in {model.shipment.own_cache[0]}"
        yield Gap(GapKind.DECODING, facts=(why,))


def _optional_and_not_given(examination: Examination) -> list[str]:
    reference = examination.pair.models[0]
    given = examination.inputs_given
    # Those of a tower that no run reached are in that tower's gap.
    if any(slot.role in FLOATS and slot.name not in given for slot in reference.interface.slots):
        return []
    names = [name for name in reference.shipment.optional_inputs if name not in given]
    if names and examination.further and _prompts_with_pictures(reference):
        # What its own processor does not make of a picture, its users never give.
        return [name for name in names if not _OF_A_PICTURE.fullmatch(name)]
    return names


def _prompts_with_pictures(model: ShippedModel) -> bool:
    pictures = (slot for slot in model.interface.slots if slot.role == "image")
    return any("processor" in model.preprocessor_settings(slot) for slot in pictures)


def _is_never_given(side: ShippedModel, name: str) -> bool:
    """A model of sound may take a mask that it was trained without. Its processor gives none."""
    made = (side.preprocess(slot) for slot in side.interface.slots if slot.role == "waveform")
    return any(inputs and name not in inputs for inputs in made)


def lone_outputs(pair: Pair) -> Iterator[Gap]:
    for side, unpaired in zip(pair.models, pair.unpaired_outputs):
        spare = (*side.interface.spare, *side.shipment.spare_outputs)
        if spared := [name for name in unpaired if name in spare or named_by(name, spare)]:
            yield Gap(GapKind.SPARE, side=side.label, facts=(listed(spared),))
        for name, opaque_type in unpaired.items():
            if name in spared:
                continue
            if opaque_type:
                yield Gap(GapKind.OPAQUE_OUTPUT, name, side.label, (opaque_type,))
            else:
                subject = f"output {name}" if name.isdigit() else name or "an output"
                yield Gap(GapKind.OUTPUT, subject, side.label)
