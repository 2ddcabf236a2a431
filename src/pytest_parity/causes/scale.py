"""`scale` and `offset`: a factor or an addend, on the result or on one part of the stretch."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ..frameworks.programs import Edits, Op, Program
from ..numerics.tensors import Array
from .attention import Attention
from .evidence import MIN_ELEMENTS, Evidence, Explanation
from .fitting import at, fit, given, named, numbers

# A number for each channel must be fitted to at least this many rows to prove anything.
MIN_ROWS = 4
MAX_FITS = 8
# Inside a model, a fault this faint may pass for a factor: a wrong epsilon does, on even rows.
FAINT = 1e-3


def _sampled(evidence: Evidence) -> tuple[Array, Array] | None:
    ours, theirs = (
        each.flat[evidence.sample].astype(np.float64)
        for each in (evidence.expected, evidence.actual)
    )
    varied = len(ours) >= MIN_ELEMENTS and len(np.unique(ours)) > 2 and len(np.unique(theirs)) > 2
    return (ours, theirs) if varied and np.isfinite(theirs).all() else None


def constant(evidence: Evidence) -> Iterator[Explanation]:
    both = _sampled(evidence)
    if both is None:
        return
    ours, theirs = both
    before = np.linalg.norm(theirs - ours)
    ratio, offset = float(ours @ theirs / (ours @ ours)), float(np.mean(theirs - ours))
    if ratio and np.linalg.norm(theirs / ratio - ours) < before / 2:
        words = named(ratio, _lengths(evidence))
        message = f"the candidate's values are the reference's times {words}"
        faint = evidence.site is not None and abs(ratio - 1) < FAINT and "which" not in words
        for found in evidence.tried(evidence.actual / np.float64(ratio), "scale", message):
            yield replace(found, confirmed=found.confirmed and not faint)
    if np.linalg.norm(theirs - offset - ours) < before / 2:
        sign = "plus" if offset > 0 else "minus"
        message = f"the candidate's values are the reference's {sign} {abs(offset):.6g}"
        yield from evidence.tried(evidence.actual - np.float64(offset), "offset", message)


def _lengths(evidence: Evidence) -> set[int]:
    shapes = [op.shape or () for op in evidence.program.ops] if evidence.program else []
    if evidence.site:
        shapes += [weight.shape for weight in evidence.site.layer.weights]
    return {length for shape in (evidence.actual.shape, *shapes) for length in shape}


def by_channel(evidence: Evidence) -> Iterator[Explanation]:
    shape = evidence.actual.shape
    if _sampled(evidence) is None:
        return
    for axis in dict.fromkeys((len(shape) - 1, 1)) if len(shape) > 1 else ():
        ours, theirs, live = (
            np.moveaxis(each, axis, -1).reshape(-1, shape[axis])
            for each in np.broadcast_arrays(
                evidence.expected, evidence.actual, True if evidence.live is None else evidence.live
            )
        )
        rows = np.flatnonzero(live.all(axis=1))
        rows = rows[:: max(1, len(rows) // 256)]
        ours, theirs = ours[rows].astype(np.float64), theirs[rows].astype(np.float64)
        if shape[axis] < 2 or len(np.unique(ours[:, :8], axis=0)) < MIN_ROWS:
            continue
        along = [-1 if each == axis else 1 for each in range(len(shape))]
        limit = np.linalg.norm(theirs - ours) / 2
        offsets = (theirs - ours).mean(axis=0)
        if np.linalg.norm(theirs - offsets - ours) < limit:
            words = _known_offset(evidence, offsets)
            message = words or f"each index of axis {axis} is off by its own constant, as by a bias"
            trial = evidence.actual - offsets.reshape(along)
            yield from _unless_weights(evidence, evidence.tried(trial, "offset", message), words)
        gains = np.nan_to_num((ours * theirs).sum(axis=0) / (theirs * theirs).sum(axis=0), nan=1)
        if (
            np.linalg.norm(theirs * gains - ours) < limit
            and np.count_nonzero(gains) > len(gains) / 2
            and np.count_nonzero(~np.isclose(gains, 1)) > 1  # one wrong index is no gain
        ):
            words = _known_gain(evidence, gains)
            message = words or f"each index of axis {axis} is off by its own factor, as by a gain"
            trial = evidence.actual * gains.reshape(along)
            yield from _unless_weights(evidence, evidence.tried(trial, "scale", message), words)


def _unless_weights(
    evidence: Evidence, found: Iterator[Explanation], known: str | None
) -> Iterator[Explanation]:
    """A wrong bias or gain that could not be tried looks just the same."""
    doubtful = evidence.site is not None and evidence.site.weights_differ and not known
    return (replace(each, confirmed=False) if doubtful else each for each in found)


def _vectors(evidence: Evidence, length: int) -> Iterator[tuple[str, Array]]:
    """Weights near the fault, on either side, with one number for each channel."""
    program, site = evidence.program, evidence.site
    for op in program.ops if program else ():
        if program and op.weight and math.prod(op.shape or ()) == length:
            yield f"its {op.weight}", program.value(op).reshape(-1)
    for layer in site.reference_layers() if site else ():
        for weight in layer.weights:
            values = site.read(weight) if site and math.prod(weight.shape) == length else None
            if values is not None:
                yield f"the reference's {weight.name}", values.reshape(-1)


def _near(a: Array, b: Array) -> bool:
    return bool(np.median(np.abs(a - b)) < 1e-2 * np.median(np.abs(b)))


def _known_offset(evidence: Evidence, offsets: Array) -> str | None:
    for name, values in _vectors(evidence, len(offsets)):
        if _near(offsets, values):
            return f"the candidate adds {name} once too often"
        if _near(offsets, -values):
            return f"the candidate leaves out {name}"
    return None


def _known_gain(evidence: Evidence, gains: Array) -> str | None:
    for name, w in _vectors(evidence, len(gains)):
        forms = {
            f"multiplies by w, the reference by 1 + w, where w is {name}": (1 + w) / w,
            f"multiplies by 1 + w, the reference by w, where w is {name}": w / (1 + w),
            f"leaves out the factor {name}": w,
            f"multiplies by {name} once too often": 1 / w,
        }
        for words, values in forms.items():
            if _near(gains, values):
                return f"the candidate {words}"
    return None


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
    words = named(factor, _lengths(evidence))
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


def _factor_on(evidence: Evidence, op: Op, what: str) -> Iterator[Explanation]:
    def edit(factor: float) -> Edits:
        return {op: lambda values: values * factor}

    factor = fit(evidence, edit, 1.0, 0.9)
    if factor is not None and abs(factor) > FAINT**2 and abs(factor - 1) > FAINT:
        message = f"{what} must be multiplied by {named(factor, _lengths(evidence))}"
        yield from evidence.edited(edit(factor), "scale", message)
