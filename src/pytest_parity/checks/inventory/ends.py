"""The inputs and outputs that only one side has."""

from __future__ import annotations

from collections.abc import Iterator

from ...core.names import named_by
from ...inputs.first import Side
from ...phrases import listed
from ...verdict.gaps import Gap, GapKind
from ..pair import Pair

_UNTRIED = {"mask": "padding", "types": "a second segment"}


def lone_inputs(pair: Pair) -> Iterator[Gap]:
    for side, other in (pair.sides, pair.sides[::-1]):
        for role, untried in _UNTRIED.items():
            name = side.takes(role)
            if name is None or other.takes(role):
                continue
            if role in other.shipment.no_place_for or _is_never_given(side, name):
                yield Gap(GapKind.NO_SUCH_THING, name, side.label, (name,))
            elif not _is_taken_otherwise(other, name):
                yield Gap(GapKind.INPUT, name, other.label, (untried,))


def _is_never_given(side: Side, name: str) -> bool:
    """A model of sound may take a mask that it was trained without. Its processor gives none."""
    made = (side.preprocess(slot) for slot in side.interface.slots if slot.role == "waveform")
    return any(inputs and name not in inputs for inputs in made)


def _is_taken_otherwise(side: Side, name: str) -> bool:
    """As a model with one kind of segment takes their ids, which can only be zeros."""
    return any(slot.name == name for slot in side.interface.slots)


def lone_outputs(pair: Pair) -> Iterator[Gap]:
    for side, unpaired in zip(pair.sides, pair.unpaired_outputs):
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
