"""Whether a part of the source was given what a run of the target has just arrived with."""

from __future__ import annotations

from typing import NamedTuple

from ..core.tensors import Array
from ..core.trace import Activation
from .likeness import UNLIKE, Likeness, TargetInput
from .parts import LayerPart

# A layer that is hidden in a fused module may read any of that module's first few arguments.
FUSED_ARGUMENTS = 3


class Arrival(NamedTuple):
    """What a run shows as it enters a module."""

    floats: TargetInput | None  # its first input that is of floats
    ids: list[Array]
    waypoints: int  # how many came before
    on_track: bool  # the last of those that had to match did


def has_same_input(part: LayerPart, arrival: Arrival, source: LayerPart) -> bool:
    if part.kind == "embedding" and source.call:
        source_ids = source.call.integers.values()
        return any(set(a.flat) == set(b.flat) for a in arrival.ids for b in source_ids)
    if arrival.floats is None:
        return False
    inputs = _inputs(source)
    # A block's input is also that of its first norm, which says nothing of its bare weights.
    # But that of a leaf, such as a PReLU, says which leaf it is.
    are_leaves = part.alone and source.alone
    if part.kind == "other" and source.kind != "other" and not are_leaves:
        return False
    if part.hidden and not part.alone:
        # All that is known is the input of the module that it is in. So any layer counts that is
        # in a module of the source which was given that input.
        inputs += filter(None, (call.main("in") for call in source.around))
    return any(map(arrival.floats.is_like, inputs))


def _inputs(source: LayerPart) -> list[Activation]:
    arguments = list(source.call.entries.values()) if source.call else []
    if not source.hidden:
        return arguments[:1]
    is_in_the_model_itself = source.module == ""
    return [] if is_in_the_model_itself else arguments[:FUSED_ARGUMENTS]


def likeness_of(source: LayerPart, floats: TargetInput) -> Likeness:
    likenesses = map(floats.likeness_to, _inputs(source))
    return min(likenesses, key=lambda likeness: likeness.error, default=Likeness(UNLIKE))
