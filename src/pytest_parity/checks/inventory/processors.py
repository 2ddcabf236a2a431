"""The processors of two models: what they make of pictures and speech, and how they are set up."""

from __future__ import annotations

from ...backends.conventions import Slot
from ...inputs.fields import FLOATS
from ...inputs.shipped import ShippedModel
from ..compare import Criteria, judge
from ..examining.pair import Models
from .preprocessing import differing_settings, on_one_side
from .tally import Tally


def compare_processors(models: Models, tally: Tally) -> None:
    for slot in _raw_inputs(models[0]):
        _processors(models, slot, tally)


def rehearse_processors(reference: ShippedModel) -> None:
    """What a recording is asked about a port whose processor differs."""
    for slot in _raw_inputs(reference):
        if reference.preprocess(slot):
            reference.preprocessor_settings(slot)


def _raw_inputs(model: ShippedModel) -> list[Slot]:
    """The first that a processor may make of speech, and of a picture, given or not."""
    slots = [slot for slot in model.interface.slots if slot.role in FLOATS]
    return list({slot.role == "image": slot for slot in reversed(slots)}.values())


def _processors(models: Models, slot: Slot, tally: Tally) -> None:
    ref, cand = (model.preprocess(slot) for model in models)
    if not (ref and cand):
        on_one_side(models, "processor", (bool(ref), bool(cand)), tally)
        return
    check = judge("processor", "compare", ref, cand, Criteria())
    tally.checks.append(check)
    settings = [model.preprocessor_settings(slot) for model in models]
    if settings[0].keys() == settings[1].keys():
        tally.compared.add("processor")
    for name in sorted(settings[0].keys() & settings[1].keys()):
        for difference in differing_settings(name, settings[0][name], settings[1][name]):
            # Each side is told that the speech is at its own rate, so no run can show this.
            if difference.name.endswith(".sampling_rate"):
                tally.acting.append(difference)
            else:
                tally.gaps.append(difference.as_gap())
