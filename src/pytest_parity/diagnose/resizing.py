"""`shift`: a resize that is told its target in another way than the reference's."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from ..backends.programs import Edits, Op
from .calls import shape_of
from .fault import Fault, Idea, Repair
from .fitting import fit
from .options import MAX_CALLS
from .words import at

# A factor may aim under one element beyond the size that it gives. Two first guesses at how far.
_MARGINS = (0.05, 0.25)


def other_target(fault: Fault) -> Iterator[Idea]:
    for op in _resizes(fault):
        size, call = _new_size(op), f"{op.name}{at(op)}"
        by_factor = op.argument("scale_factor") is not None
        if by_factor:
            message = f"{call} samples other points with scale_factor=, and needs size={size}"
            yield Repair(_aimed(op, size=size), "shift", message)
        if size != size[::-1]:  # height and width may be exchanged
            message = f"{call} resizes to {size}, and must resize to {size[::-1]}"
            yield Repair(_aimed(op, size=size[::-1]), "shift", message)
        margin = fit(fault, partial(_beyond, op), *_MARGINS)
        if margin is not None:
            factors = (f"({new} + {margin:.3g}) / {old}" for new, old in zip(size, _old_size(op)))
            message = f"{call} needs scale_factor=({', '.join(factors)})"
            if not by_factor:
                message += ", which samples other points than size="
            yield Repair(_beyond(op, margin), "shift", message)


def resizes_in_words(fault: Fault) -> list[str]:
    """For an unknown cause: a resize has many conventions, so it is the first call to check."""
    return [
        f"the value comes through {op.name}{at(op)}, from {_old_size(op)} to {_new_size(op)}; "
        "compare its arguments with the reference's"
        for op in _resizes(fault)
    ]


def _resizes(fault: Fault) -> list[Op]:
    return fault.calls_named("interpolate")[-MAX_CALLS:]


def _old_size(op: Op) -> tuple[int, ...]:
    return shape_of(op.inputs[0])[2:]


def _new_size(op: Op) -> tuple[int, ...]:
    return shape_of(op)[2:]


def _aimed(
    op: Op, size: tuple[int, ...] | None = None, factors: tuple[float, ...] | None = None
) -> Edits:
    target = {op.key("size"): size, op.key("scale_factor"): factors}
    return {op: {**target, op.key("recompute_scale_factor"): None}}


def _beyond(op: Op, margin: float) -> Edits:
    lengths = zip(_new_size(op), _old_size(op))
    return _aimed(op, factors=tuple((new + margin) / old for new, old in lengths))
