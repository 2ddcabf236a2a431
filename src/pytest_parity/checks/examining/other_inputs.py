"""The step of `parity check` that probes a pair, with the inputs that both are meant to take."""

from __future__ import annotations

from dataclasses import replace

from ...inputs.fields import Given
from ...inputs.shipped import ShippedModel
from ...inputs.variations import Variation
from ...verdict.gaps import Gap
from ...verdict.kinds import GapKind
from ..probe import probe
from .examination import Examination

ONE_IMAGE_SIZE = "the candidate declares one size of image, so no other was tried"


def with_other_inputs(examination: Examination) -> Examination:
    pair, request = examination.pair, examination.request
    if not request.budget:
        return examination.with_gaps(Gap(GapKind.BUDGET, facts=("0 runs", "every other input")))
    if not Given.of(pair.sides[0].inputs).axes:
        return examination
    has_one_size = _has_one_image_size(pair.models[1])
    # Without a mask, the padding's id is only a token, which one side may know to hide.
    can_be_padded = all(model.takes("mask") for model in pair.models)

    def is_wanted(variation: Variation) -> bool:
        if variation.padding:
            is_on_its_side = request.padding_side in (None, variation.padding.side)
            if not (can_be_padded and is_on_its_side):
                return False
        resizes_an_image = any(axis.main.role == "image" for axis, _ in variation.sizes)
        return not (has_one_size and resizes_an_image)

    check = probe(*pair.sides, request.criteria, request.budget, is_wanted, request.padding_side)
    if has_one_size:
        check = replace(check, notes=(*check.notes, ONE_IMAGE_SIZE))
    return examination.with_check(check)


def _has_one_image_size(model: ShippedModel) -> bool:
    """A graph for images is often made for one size, and says so."""
    images = [slot for slot in model.interface.slots if slot.role == "image"]
    return model.interface.rigid and any(all(slot.shape[1:]) for slot in images)
