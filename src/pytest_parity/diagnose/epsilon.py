"""`norm-epsilon`: another small number under the root, or the same one outside it."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ..backends.programs import Edits, Op, Program
from ..core.modules import MAX_EPSILON, epsilon_of
from ..core.tensors import roundoff
from ..core.tolerances import is_same_in_float16
from ..verdict.causes import Cause
from .fault import Fault, Guess, Idea, Repair
from .fitting import at, fit, numbers, same

CAUSE: Cause = "norm-epsilon"
_ROOTS = ("sqrt", "rsqrt", "pow")
_DEVIATIONS = ("sqrt", "std", "norm", "linalg_norm", "linalg_vector_norm")
CUSTOMARY = (1e-5, 1e-6, 1e-12, 1e-3, 1e-8)


def differing(cand: float, ref: float, where: str = "") -> str:
    return f"the candidate's epsilon{where} is {cand:.3g} and the reference's {ref:.3g}"


def other_epsilon(fault: Fault) -> Iterator[Idea]:
    site, program = fault.site, fault.program
    if site is None:
        return
    stated = [value for layer in site.reference_layers() if (value := epsilon_of(layer))][:1]
    for op, key, value in _epsilons(program) if program else ():

        def edit(epsilon: float, op: Op = op, key: int | str = key) -> Edits:
            return {op: {key: epsilon}}

        for ref in stated:
            yield Repair(edit(ref), CAUSE, differing(value, ref, at(op)), wants=("eps", ref))
        found = fit(fault, edit, value, value * 2 + 1e-7)
        if found is not None and found < MAX_EPSILON * 10:
            # An epsilon far under the variance cannot be told from a smaller one.
            near = sorted(CUSTOMARY, key=lambda each: abs(each - found))[0]
            for ref in (near, float(f"{found:.2g}"), found):
                if ref >= 0 and not same(ref, value):
                    yield Repair(
                        edit(ref), CAUSE, differing(value, ref, at(op)), wants=("eps", ref)
                    )
        for ref in dict.fromkeys([value, *stated]):
            yield from _other_side_of_root(fault, op, ref)
    cand = epsilon_of(site.layer)
    if (
        cand
        and stated
        and site.roundoff >= roundoff("float16")
        and is_same_in_float16(cand, stated[0])
    ):
        return  # a graph stores its epsilons as it does its weights
    if cand and stated and not same(cand, stated[0]):
        yield Guess(CAUSE, differing(cand, stated[0]))


def _epsilons(program: Program) -> Iterator[tuple[Op, int | str, float]]:
    for op in program.ops:
        key = op.key("eps")
        if op.name == "rms_norm" and op.arguments.get(key) is None:
            yield op, key, float(np.finfo(np.float32).eps)
        guards = op.name in ("add", "clamp", "clamp_min", "maximum") and _is_divisor(program, op)
        for each, value in numbers(program, op):
            if each == key or "eps" in str(each) or (guards and 0 < value <= MAX_EPSILON * 10):
                yield op, each, value


def _is_divisor(program: Program, op: Op) -> bool:
    return any(each.name in (*_ROOTS, "div", "rdiv", "reciprocal") for each in program.readers(op))


def _other_side_of_root(fault: Fault, op: Op, epsilon: float) -> Iterator[Idea]:
    program = fault.program
    if program is None or op.name != "add":
        return
    source = max(op.inputs, key=lambda each: np.prod(each.shape or ()))
    deviation = program.value(source).astype(np.float64)
    if source.name in _DEVIATIONS:
        values, sides = np.sqrt(deviation**2 + epsilon), ("after", "under")
    else:
        values, sides = (np.sqrt(deviation) + epsilon) ** 2, ("under", "after")
    message = (
        f"the candidate adds its epsilon {sides[0]} the square root{at(op)}, "
        f"and the reference adds {epsilon:.3g} {sides[1]} it"
    )
    yield Repair({op: values}, CAUSE, message)
