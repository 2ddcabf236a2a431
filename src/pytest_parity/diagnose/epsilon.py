"""`norm-epsilon`: another small number under the root, or the same one outside it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..backends.programs import Edits, Op, Program
from ..core.modules import MAX_EPSILON, epsilon_of
from ..core.tensors import roundoff
from ..core.tolerances import is_same_in_float16
from ..verdict.causes import Cause
from .calls import ArgumentKey, numbers, size_of
from .fault import Fault, FieldNamed, Guess, Idea, Repair
from .fitting import fit, rounded, same
from .words import at

CAUSE: Cause = "norm-epsilon"
CUSTOMARY = (1e-5, 1e-6, 1e-12, 1e-3, 1e-8)
# A wrong epsilon may be larger than any that a layer is taken to state.
LARGEST = MAX_EPSILON * 10
_GUARDS = ("add", "clamp", "clamp_min", "maximum")
_DIVISIONS = ("sqrt", "rsqrt", "pow", "div", "rdiv", "reciprocal")
_DEVIATIONS = ("sqrt", "std", "norm", "linalg_norm", "linalg_vector_norm")


class EpsilonArgument(NamedTuple):
    op: Op
    key: ArgumentKey
    value: float

    def set_to(self, epsilon: float) -> Edits:
        return {self.op: {self.key: epsilon}}

    def repair(self, ref: float) -> Repair:
        message = differing(self.value, ref, at(self.op))
        return Repair(self.set_to(ref), CAUSE, message, wants=FieldNamed("eps", ref))


def differing(cand: float, ref: float, where: str = "") -> str:
    return f"the candidate's epsilon{where} is {cand:.3g} and the reference's {ref:.3g}"


def other_epsilon(fault: Fault) -> Iterator[Idea]:
    site = fault.site
    ref_layers = site.reference_layers() if site else []
    stated = next(filter(None, map(epsilon_of, ref_layers)), None)
    # A graph's epsilon is in its own operations, and in 16 bits a wrong one passes for a scale.
    for program in filter(None, dict.fromkeys([fault.program, fault.operations])):
        for argument in _epsilons(program):
            if stated:
                yield argument.repair(stated)
            yield from _other_side_of_root(program, argument, stated)
            # Last, since where all rows have much the same spread, some number mends that too.
            yield from _fitted(fault, argument)
    if site is None:
        return
    cand = epsilon_of(site.layer)
    if not cand or not stated or same(cand, stated):
        return
    # A graph stores its epsilons as it does its weights.
    is_converted = site.roundoff >= roundoff("float16") and is_same_in_float16(cand, stated)
    if not is_converted:
        yield Guess(CAUSE, differing(cand, stated))


def _epsilons(program: Program) -> Iterator[EpsilonArgument]:
    """Each argument of that name, and each small number that keeps a divisor from zero."""
    for op in program.ops:
        eps_key = op.key("eps")
        if op.name == "rms_norm" and op.arguments.get(eps_key) is None:  # torch's default
            yield EpsilonArgument(op, eps_key, float(np.finfo(np.float32).eps))
        guards = _guards_a_division(program, op)
        for key, value in numbers(program, op):
            is_named = key == eps_key or "eps" in str(key)
            if is_named or (guards and 0 < value <= LARGEST):
                yield EpsilonArgument(op, key, value)


def _guards_a_division(program: Program, op: Op) -> bool:
    return op.name in _GUARDS and any(reader.name in _DIVISIONS for reader in program.readers(op))


def _fitted(fault: Fault, argument: EpsilonArgument) -> Iterator[Idea]:
    fitted = fit(fault, argument.set_to, argument.value, argument.value * 2 + 1e-7)
    if fitted is None or not fitted < LARGEST:
        # With no site the error is only a sample's, to which a number may not fit.
        others = [] if fault.site else [ref for ref in CUSTOMARY if not same(ref, argument.value)]
        yield from map(argument.repair, others)
        return
    # An epsilon far under the variance cannot be told from a smaller one, so the usual comes first.
    customary = min(CUSTOMARY, key=lambda epsilon: abs(epsilon - fitted))
    for ref in (customary, rounded(fitted, 2), fitted):
        if ref >= 0 and not same(ref, argument.value):
            yield argument.repair(ref)


def _other_side_of_root(
    program: Program, argument: EpsilonArgument, stated: float | None
) -> Iterator[Idea]:
    """`sqrt(variance) + epsilon` for `sqrt(variance + epsilon)`, or the reverse."""
    op = argument.op
    if op.name != "add":
        return
    source = max(op.inputs, key=size_of)
    spread = program.value(source).astype(np.float64)
    for epsilon in dict.fromkeys([argument.value, stated or argument.value]):
        if source.name in _DEVIATIONS:
            cand, ref, right = "after", "under", np.sqrt(spread**2 + epsilon)
        else:
            cand, ref, right = "under", "after", (np.sqrt(spread) + epsilon) ** 2
        message = (
            f"the candidate adds its epsilon {cand} the square root{at(op)}, "
            f"and the reference adds {epsilon:.3g} {ref} it"
        )
        yield Repair({op: right}, CAUSE, message)
