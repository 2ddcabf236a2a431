"""`scale` inside a segment: a factor on one of its parts."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from ..backends.programs import Edits, Op, Program
from ..core.tensors import Array
from ..core.thresholds import FAINT, LIKELY_GAIN
from .attention import Attention
from .fault import FACTOR_WANTED, MIN_SAMPLE, Fault, Idea, Repair
from .fitting import SAME, at, fit, given, lengths_near, named, numbers
from .site import place_of

MAX_FITS = 8
# Words, positions and segments make three.
MAX_TERMS = 3


def one_plus_gain(fault: Fault) -> Iterator[Idea]:
    program = fault.program
    for op in program.ops if program else ():
        if program and op.weight and len(op.shape or ()) == 1 and not _is_added(program, op):
            for step, cand, ref in ((1, "w", "1 + w"), (-1, "1 + w", "w")):
                message = f"the candidate multiplies by {cand}, the reference by {ref}"
                edits = {op: program.value(op) + np.float64(step)}
                yield Repair(edits, "scale", f"{message}, where w is {op.weight}")


def _is_added(program: Program, op: Op) -> bool:
    return any(each.name == "add" and each.shape != op.shape for each in program.readers(op))


def attention_scale(fault: Fault) -> Iterator[Idea]:
    attention = Attention.last(fault.program)
    product = attention.product if attention else None
    if attention is None or product is None:
        return
    lengths = {n for op in product.inputs for n in (op.shape or ())[-1:]} - {attention.shape[-1], 1}
    # A softmax is too far from linear for a fit to start anywhere but close.
    guesses = [n**power for n in sorted(lengths) for power in (-0.5, 0.5)] + [0.9, 3, 1 / 3]
    distances = {}
    for factor in guesses:
        trial = fault.rerun(attention.scaled(factor))
        yield Repair(
            trial, "scale", _scores(fault, attention, factor), wants=(FACTOR_WANTED, factor)
        )
        distances[factor] = fault.distance(trial)
    start = min(distances, key=distances.__getitem__)
    found = fit(fault, attention.scaled, start, start * 1.05) if distances[start] < 2 else None
    if found and found > 0:
        message = _scores(fault, attention, found)
        yield Repair(attention.scaled(found), "scale", message, wants=(FACTOR_WANTED, found))


def _scores(fault: Fault, attention: Attention, factor: float) -> str:
    words = named(factor, lengths_near(fault))
    return (
        f"the attention scores{at(attention.product or attention.op)} must be multiplied by {words}"
    )


def inner_factor(fault: Fault) -> Iterator[Idea]:
    """One number fitted: a factor on a product with a literal, on an addend, or on an input."""
    program = fault.program
    if program is None:
        return
    for op in program.named("var", "std", "var_mean", "std_mean"):
        key = "unbiased" if "unbiased" in op.arguments else op.key("correction")
        cand = int(op.arguments.get(key, 1))
        sizes = ("n", "n - 1")
        message = f"{op.name}{at(op)} divides by {sizes[cand]}, the reference by {sizes[1 - cand]}"
        other = 1 - cand if key == "correction" else not cand
        yield Repair({op: {key: other}}, "scale", message)
    parts: dict[Op, str] = {}
    for op in reversed(program.ops):
        literals = [value for _, value in numbers(program, op)]
        if op.name in ("mul", "div") and literals and "float" in op.dtype:
            verb = "product with" if op.name == "mul" else "division by"
            parts[op] = f"the {verb} {literals[0]:.6g}{at(op)}"
        elif op.name == "mean" or (op.name == "add" and len(op.inputs) == 2):
            for which, part in zip(("first", "second"), op.inputs if op.name == "add" else [op]):
                what = f"the {which} term of the sum" if op.name == "add" else "the mean"
                parts.setdefault(part, f"{what}{at(op)}")
    for op in given(program):
        parts.setdefault(op, f"the input of shape {op.shape}")
    for op, what in list(parts.items())[:MAX_FITS]:
        if "float" in op.dtype:
            yield from _factor_on(fault, op, what)


def term_factor(fault: Fault) -> Iterator[Idea]:
    """Needs no rerun: the error is a multiple of one term of a sum, such as an embedding."""
    error = fault.residual(fault.actual)
    wanted = fault.expected.flat[fault.sample].astype(np.float64)
    terms = list(fault.site.terms()) if fault.site and len(error) >= MIN_SAMPLE else []
    samples = [term.flat[fault.sample].astype(np.float64) for _, term in terms]
    for (value, term), sample in zip(terms, samples):
        surplus = float(sample @ error / (sample @ sample))
        if not np.linalg.norm(error - surplus * sample) < np.linalg.norm(error) / LIKELY_GAIN:
            continue
        ref = _coefficient(sample, [each for each in samples if each is not sample], wanted)
        if ref and abs(surplus / ref) > FAINT < abs(1 + surplus / ref):
            words = named(ref / (ref + surplus), lengths_near(fault))
            message = f"in its sum, {place_of(value)} must be multiplied by {words}"
            yield Repair(fault.actual - surplus * term, "scale", message)


def _coefficient(term: Array, others: list[Array], total: Array) -> float | None:
    """The term's, in the shortest sum that gives the total."""
    for count in range(1, MAX_TERMS):
        for rest in itertools.combinations(others, count):
            factors, left, *_ = np.linalg.lstsq(np.stack([term, *rest], axis=1), total, rcond=SAME)
            if left.size and left[0] < SAME**2 * (total @ total):
                return float(factors[0]) if abs(factors[0]) > SAME else None
    return None


def _factor_on(fault: Fault, op: Op, what: str) -> Iterator[Idea]:
    def edit(factor: float) -> Edits:
        return {op: lambda values: values * factor}

    factor = fit(fault, edit, 1.0, 0.9)
    if factor is not None and abs(factor) > FAINT**2 and abs(factor - 1) > FAINT:
        message = f"{what} must be multiplied by {named(factor, lengths_near(fault))}"
        yield Repair(edit(factor), "scale", message, wants=(FACTOR_WANTED, factor))
