"""`shift`: a resize that is told its target in another way than the reference's."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from ..backends.programs import Edits, Op
from .fault import Fault, Idea, Repair
from .fitting import at, fit
from .options import MAX_CALLS

# A factor may aim under one element beyond the size that it gives. Two first guesses at how far.
_MARGINS = (0.05, 0.25)


def other_target(fault: Fault) -> Iterator[Idea]:
    for op in _resizes(fault):
        size, call = (op.shape or ())[2:], f"{op.name}{at(op)}"
        by_factor = op.argument("scale_factor") is not None
        if by_factor:
            message = f"{call} samples other points with scale_factor=, and needs size={size}"
            yield Repair(_aimed(op, size, None), "shift", message)
        if size != size[::-1]:
            message = f"{call} resizes to {size}, and must resize to {size[::-1]}"
            yield Repair(_aimed(op, size[::-1], None), "shift", message)
        if (margin := fit(fault, partial(_beyond, op), *_MARGINS)) is not None:
            lengths = zip(size, (op.inputs[0].shape or ())[2:])
            factors = "".join(f"({new} + {margin:.3g}) / {old}, " for new, old in lengths)
            message = f"{call} needs scale_factor=({factors.removesuffix(', ')})"
            message += "" if by_factor else ", which samples other points than size="
            yield Repair(_beyond(op, margin), "shift", message)


def resizes_in_words(fault: Fault) -> list[str]:
    """For an unknown cause: a resize has many conventions, so it is the first call to check."""
    return [
        f"the value comes through {op.name}{at(op)}, from {(op.inputs[0].shape or ())[2:]} to "
        f"{(op.shape or ())[2:]}; compare its arguments with the reference's"
        for op in _resizes(fault)
    ]


def _resizes(fault: Fault) -> list[Op]:
    return fault.program.named("interpolate")[-MAX_CALLS:] if fault.program else []


def _aimed(op: Op, size: tuple[int, ...] | None, factors: tuple[float, ...] | None) -> Edits:
    target = {op.key("size"): size, op.key("scale_factor"): factors}
    return {op: {**target, op.key("recompute_scale_factor"): None}}


def _beyond(op: Op, margin: float) -> Edits:
    lengths = zip((op.shape or ())[2:], (op.inputs[0].shape or ())[2:])
    return _aimed(op, None, tuple((new + margin) / old for new, old in lengths))
