"""`scale` inside a stretch: a factor on one of its parts."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from ..frameworks.programs import Edits, Op, Program
from ..numerics.tensors import Array
from .attention import Attention
from .evidence import LIKELY_GAIN, MIN_SAMPLE, Evidence, Explanation
from .fitting import FAINT, SAME, at, fit, given, lengths_near, named, numbers
from .site import place_of

MAX_FITS = 8
# Words, positions and segments make three.
MAX_TERMS = 3


def one_plus_gain(evidence: Evidence) -> Iterator[Explanation]:
    program = evidence.program
    for op in program.ops if program else ():
        if program and op.weight and len(op.shape or ()) == 1 and not _is_added(program, op):
            for step, theirs, ours in ((1, "w", "1 + w"), (-1, "1 + w", "w")):
                message = f"the candidate multiplies by {theirs}, the reference by {ours}"
                edits = {op: program.value(op) + np.float64(step)}
                yield from evidence.edited(edits, "scale", f"{message}, where w is {op.weight}")


def _is_added(program: Program, op: Op) -> bool:
    return any(each.name == "add" and each.shape != op.shape for each in program.readers(op))


def attention_scale(evidence: Evidence) -> Iterator[Explanation]:
    attention = Attention.last(evidence.program)
    product = attention.product if attention else None
    if attention is None or product is None:
        return
    lengths = {n for op in product.inputs for n in (op.shape or ())[-1:]} - {attention.shape[-1], 1}
    # A softmax is too far from linear for a fit to start anywhere but close.
    guesses = [n**power for n in sorted(lengths) for power in (-0.5, 0.5)] + [0.9, 3, 1 / 3]
    distances = {}
    for factor in guesses:
        trial = evidence.rerun(attention.scaled(factor))
        yield from evidence.tried(trial, "scale", _scores(evidence, attention, factor))
        distances[factor] = evidence.distance(trial)
    start = min(distances, key=distances.__getitem__)
    found = fit(evidence, attention.scaled, start, start * 1.05) if distances[start] < 2 else None
    if found and found > 0:
        message = _scores(evidence, attention, found)
        yield from evidence.edited(attention.scaled(found), "scale", message)


def _scores(evidence: Evidence, attention: Attention, factor: float) -> str:
    words = named(factor, lengths_near(evidence))
    return f"the attention scores{at(attention.op)} must be multiplied by {words}"


def inner_factor(evidence: Evidence) -> Iterator[Explanation]:
    """One number fitted: a factor on a product with a literal, on an addend, or on an input."""
    program = evidence.program
    if program is None:
        return
    for op in program.named("var", "std", "var_mean", "std_mean"):
        key = op.key(2, "unbiased" if "unbiased" in op.arguments else "correction")
        theirs = int(op.arguments.get(key, 1))
        sizes = ("n", "n - 1")
        message = (
            f"{op.name}{at(op)} divides by {sizes[theirs]}, the reference by {sizes[1 - theirs]}"
        )
        other = 1 - theirs if key == "correction" else not theirs
        yield from evidence.edited({op: {key: other}}, "scale", message)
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
            yield from _factor_on(evidence, op, what)


def term_factor(evidence: Evidence) -> Iterator[Explanation]:
    """Needs no rerun: the error is a multiple of one term of a sum, such as an embedding."""
    error = evidence.residual(evidence.actual)
    wanted = evidence.expected.flat[evidence.sample].astype(np.float64)
    terms = list(evidence.site.terms()) if evidence.site and len(error) >= MIN_SAMPLE else []
    samples = [term.flat[evidence.sample].astype(np.float64) for _, term in terms]
    for (value, term), sample in zip(terms, samples):
        surplus = float(sample @ error / (sample @ sample))
        if not np.linalg.norm(error - surplus * sample) < np.linalg.norm(error) / LIKELY_GAIN:
            continue
        ours = _coefficient(sample, [each for each in samples if each is not sample], wanted)
        if ours and abs(surplus / ours) > FAINT < abs(1 + surplus / ours):
            words = named(ours / (ours + surplus), lengths_near(evidence))
            message = f"in its sum, {place_of(value)} must be multiplied by {words}"
            yield from evidence.tried(evidence.actual - surplus * term, "scale", message)


def _coefficient(term: Array, others: list[Array], total: Array) -> float | None:
    """The term's, in the shortest sum that gives the total."""
    for count in range(1, MAX_TERMS):
        for rest in itertools.combinations(others, count):
            factors, left, *_ = np.linalg.lstsq(np.stack([term, *rest], axis=1), total, rcond=SAME)
            if left.size and left[0] < SAME**2 * (total @ total):
                return float(factors[0]) if abs(factors[0]) > SAME else None
    return None


def _factor_on(evidence: Evidence, op: Op, what: str) -> Iterator[Explanation]:
    def edit(factor: float) -> Edits:
        return {op: lambda values: values * factor}

    factor = fit(evidence, edit, 1.0, 0.9)
    if factor is not None and abs(factor) > FAINT**2 and abs(factor - 1) > FAINT:
        message = f"{what} must be multiplied by {named(factor, lengths_near(evidence))}"
        yield from evidence.edited(edit(factor), "scale", message)
