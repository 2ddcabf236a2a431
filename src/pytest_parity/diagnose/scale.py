"""`scale` inside a segment: a factor on one of its parts."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from ..backends.programs import Edits, Op, Program
from ..core.tensors import Array
from ..core.thresholds import FAINT, LIKELY_GAIN
from .attention import Attention, last_attention
from .calls import GIVEN, first_number, is_float, segment_inputs, shape_of
from .fault import MIN_SAMPLE, Fault, FieldFactor, Idea, Repair
from .fitting import SAME, fit
from .words import at, place_of, ratio_in_words

MAX_FITS = 8
# Words, positions and segments make three.
MAX_TERMS = 3


def one_plus_gain(fault: Fault) -> Iterator[Idea]:
    """Some norms keep their gain less 1, and multiply by 1 + w."""
    program = fault.program
    if program is None:
        return
    for op in program.ops:
        if not op.weight or len(shape_of(op)) != 1 or _is_a_bias(program, op):
            continue
        for change, cand, ref in ((1, "w", "1 + w"), (-1, "1 + w", "w")):
            message = f"the candidate multiplies by {cand}, the reference by {ref}"
            edits = {op: program.value(op) + np.float64(change)}
            yield Repair(edits, "scale", f"{message}, where w is {op.weight}")


def _is_a_bias(program: Program, op: Op) -> bool:
    """Whether it is added to a larger tensor, and not to a number as in 1 + w."""
    return any(reader.name == "add" and reader.shape != op.shape for reader in program.readers(op))


def attention_scale(fault: Fault) -> Iterator[Idea]:
    attention = last_attention(fault.program)
    if attention is None or attention.product is None:
        return
    where = at(attention.product)

    def repair(trial: Array | Edits | None, factor: float) -> Repair:
        words = ratio_in_words(factor, fault.nearby_lengths)
        message = f"the attention scores{where} must be multiplied by {words}"
        edits = attention.scaled(factor)
        return Repair(trial, "scale", message, wants=FieldFactor(factor), edits=edits)

    distances = {}
    for factor in _usual_factors(attention, attention.product):
        trial = fault.rerun(attention.scaled(factor))
        yield repair(trial, factor)
        distances[factor] = fault.distance(trial)
    # A softmax is too far from linear for a fit to start anywhere but close.
    best = min(distances, key=lambda factor: distances[factor])
    fitted = fit(fault, attention.scaled, best, best * 1.05) if distances[best] < 2 else None
    if fitted is not None and fitted > 0:
        yield repair(attention.scaled(fitted), fitted)


def _usual_factors(attention: Attention, product: Op) -> list[float]:
    """A scale by the width of a head that is missing or extra, and some starts for a fit."""
    widths = {shape_of(op)[-1] for op in product.inputs if op.shape}
    factors = []
    for width in sorted(widths - {attention.shape[-1], 1}):
        factors += [width**-0.5, width**0.5]
    return [*factors, 0.9, 3, 1 / 3]


def inner_factor(fault: Fault) -> Iterator[Idea]:
    """One number fitted: a factor on a product with a literal, on an addend, or on an input."""
    program = fault.program
    if program is None:
        return
    for op, words in list(_scalable_parts(program).items())[:MAX_FITS]:
        if is_float(op):
            yield from _factor_on(fault, op, words)


def _scalable_parts(program: Program) -> dict[Op, str]:
    """The results on which a factor may be missing, the latest first, each in words."""
    parts: dict[Op, str] = {}
    for op in reversed(program.ops):
        number = first_number(program, op) if op.name in ("mul", "div") else None
        if number is not None and is_float(op):
            verb = "product with" if op.name == "mul" else "division by"
            parts[op] = f"the {verb} {number:.6g}{at(op)}"
        elif op.name == "mean":
            parts.setdefault(op, f"the mean{at(op)}")
        elif op.name == "add" and len(op.inputs) == 2:
            parts.setdefault(op.inputs[0], f"the first term of the sum{at(op)}")
            parts.setdefault(op.inputs[1], f"the second term of the sum{at(op)}")
    for op in segment_inputs(program):
        parts.setdefault(op, f"the input of shape {op.shape}")
    return parts


def _factor_on(fault: Fault, op: Op, words: str) -> Iterator[Idea]:
    def edit(factor: float) -> Edits:
        return {op: lambda values: values * factor}

    factor = fit(fault, edit, 1.0, 0.9)
    # A factor of 0 would leave the part out, and a wrong epsilon passes for one near 1.
    if factor is None or abs(factor) <= FAINT**2 or abs(factor - 1) <= FAINT:
        return
    message = f"{words} must be multiplied by {ratio_in_words(factor, fault.nearby_lengths)}"
    # A weight that is too large by a factor is made up for by one on the layer's input.
    may_be_a_weight = op.name == GIVEN and fault.site is not None and fault.site.weights_differ
    if may_be_a_weight:
        message += ", or else the layer's weight, which is not the reference's"
    # So is another base by a factor on its exponent, as in a table of rotary rates.
    may_be_a_base = fault.program is not None and _is_an_exponent(fault.program, op)
    if may_be_a_base:
        message += ", or else the base that is raised to it is another"
    ambiguous = may_be_a_weight or may_be_a_base
    yield Repair(edit(factor), "scale", message, ambiguous=ambiguous, wants=FieldFactor(factor))


def _is_an_exponent(program: Program, op: Op) -> bool:
    """Of a table, which is a vector. Scores are raised too, and no base is in doubt there."""
    if op.shape is None or sum(length > 1 for length in op.shape) > 1:
        return False
    later = (call for call in program.named("pow", "rpow", "exp") if op in call.ancestry())
    return any(call.shape == op.shape for call in later)


def term_factor(fault: Fault) -> Iterator[Idea]:
    """Needs no rerun: the error is a multiple of one term of a sum, such as an embedding."""
    if fault.site is None or len(fault.sample) < MIN_SAMPLE:
        return
    error = fault.residual(fault.actual)
    terms = list(fault.site.terms())
    samples = [fault.sample_of(term) for _, term in terms]
    for (activation, term), sample in zip(terms, samples):
        surplus = float(sample @ error / (sample @ sample))
        if not np.linalg.norm(error - surplus * sample) < np.linalg.norm(error) / LIKELY_GAIN:
            continue
        others = [other for other in samples if other is not sample]
        ref = _coefficient(sample, others, fault.expected_sample)
        if ref is None:
            continue
        is_scaled = abs(surplus / ref) > FAINT
        is_there = abs(1 + surplus / ref) > FAINT  # or it is left out, which is another cause
        if is_scaled and is_there:
            words = ratio_in_words(ref / (ref + surplus), fault.nearby_lengths)
            message = f"in its sum, {place_of(activation)} must be multiplied by {words}"
            yield Repair(fault.actual - surplus * term, "scale", message)


def _coefficient(term: Array, others: list[Array], total: Array) -> float | None:
    """The term's, in the shortest sum that gives the total."""
    for count in range(1, MAX_TERMS):
        for rest in itertools.combinations(others, count):
            factors, left, *_ = np.linalg.lstsq(np.stack([term, *rest], axis=1), total, rcond=SAME)
            if left.size and left[0] < SAME**2 * (total @ total):
                return float(factors[0]) if abs(factors[0]) > SAME else None
    return None
