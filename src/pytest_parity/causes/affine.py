"""`scale` and `offset` on the result: a factor or an addend, whole or by channel."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ..numerics.tensors import Array
from .evidence import MIN_ELEMENTS, Evidence, Explanation
from .fitting import FAINT, MIN_ROWS, lengths_near, lines, named, rows

# Normalising an input changes its spread by more than this, and a wrong epsilon seldom does.
RESCALED = 0.05


def _sampled(evidence: Evidence) -> tuple[Array, Array] | None:
    ours, theirs = (
        each.flat[evidence.sample].astype(np.float64)
        for each in (evidence.expected, evidence.actual)
    )
    varied = len(ours) >= MIN_ELEMENTS and len(np.unique(ours)) > 2 and len(np.unique(theirs)) > 2
    return (ours, theirs) if varied and np.isfinite(theirs).all() else None


def _rows(evidence: Evidence, axis: int) -> tuple[Array, Array]:
    return rows(evidence.expected, axis, evidence.live), rows(evidence.actual, axis, evidence.live)


def constant(evidence: Evidence) -> Iterator[Explanation]:
    both = _sampled(evidence)
    if both is None:
        return
    ours, theirs = both
    before = np.linalg.norm(theirs - ours)
    ratio, offset = float(ours @ theirs / (ours @ ours)), float(np.mean(theirs - ours))
    if ratio and np.linalg.norm(theirs / ratio - ours) < before / 2:
        words = named(ratio, lengths_near(evidence))
        message = f"the candidate's values are the reference's times {words}"
        faint = evidence.site is not None and abs(ratio - 1) < FAINT and "which" not in words
        for found in evidence.tried(evidence.actual / np.float64(ratio), "scale", message):
            yield replace(found, confirmed=found.confirmed and not faint)
    if np.linalg.norm(theirs - offset - ours) < before / 2:
        sign = "plus" if offset > 0 else "minus"
        message = f"the candidate's values are the reference's {sign} {abs(offset):.6g}"
        yield from evidence.tried(evidence.actual - np.float64(offset), "offset", message)


def by_channel(evidence: Evidence) -> Iterator[Explanation]:
    shape = evidence.actual.shape
    if _sampled(evidence) is None:
        return
    for axis in dict.fromkeys((len(shape) - 1, 1)) if len(shape) > 1 else ():
        ours, theirs = _rows(evidence, axis)
        if shape[axis] < 2 or not len(ours):
            continue
        enough = len(np.unique(ours[:, :8], axis=0)) >= MIN_ROWS
        along = [-1 if each == axis else 1 for each in range(len(shape))]
        limit = np.linalg.norm(theirs - ours) / 2
        offsets = (theirs - ours).mean(axis=0)
        if np.linalg.norm(theirs - offsets - ours) < limit:
            words = _known_offset(evidence, offsets)
            message = words or f"each index of axis {axis} is off by its own constant, as by a bias"
            trial = evidence.actual - offsets.reshape(along)
            if enough or words:
                found = evidence.tried(trial, "offset", message)
                yield from _unless_weights(evidence, found, words)
        gains = np.nan_to_num((ours * theirs).sum(axis=0) / (theirs * theirs).sum(axis=0), nan=1)
        if (
            np.linalg.norm(theirs * gains - ours) < limit
            and np.count_nonzero(gains) > len(gains) / 2
            and np.count_nonzero(~np.isclose(gains, 1)) > 1  # one wrong index is no gain
            and _vary(gains - 1)
        ):
            words = _known_gain(evidence, gains)
            message = words or f"each index of axis {axis} is off by its own factor, as by a gain"
            trial = evidence.actual * gains.reshape(along)
            if enough or words:
                found = evidence.tried(trial, "scale", message)
                yield from _unless_weights(evidence, found, words)


def _vary(changes: Array) -> bool:
    """One change to every index is no change of each, though a fit for each is a little closer."""
    return bool(changes.std() > FAINT * np.abs(changes).mean())


def normalised_again(evidence: Evidence) -> Iterator[Explanation]:
    """A factor and an addend at once: for all values, for each channel, or for each example."""
    both, site, shape = _sampled(evidence), evidence.site, evidence.actual.shape
    # In a layer's result, a wrong epsilon or wrong statistics look just the same.
    if both is None or (site and not site.is_input):
        return
    for axis in dict.fromkeys((None, len(shape) - 1, 1, 0) if len(shape) > 1 else (None,)):
        if axis is None:
            ours, theirs = (each[:, None] for each in both)
        else:
            ours, theirs = _rows(evidence, axis)
        if len(np.unique(ours[:, :8], axis=0)) < 2 * MIN_ROWS:
            continue
        slopes, intercepts = lines(ours, theirs)
        left = np.linalg.norm((theirs - intercepts) / slopes - ours)
        if not left < np.linalg.norm(theirs - ours) / 2 or np.median(abs(slopes - 1)) < RESCALED:
            continue
        along = [-1 if each == axis else 1 for each in range(len(shape))]
        trial = (evidence.actual - intercepts.reshape(along)) / slopes.reshape(along)
        message = (
            f"the candidate has (x - {_listed(-intercepts / slopes)}) / {_listed(1 / slopes)}"
            f"{'' if axis is None else f' along axis {axis}'} where the reference has x; "
            "is it normalised twice, or on one side only?"
        )
        for found in evidence.tried(trial, "scale", message):
            yield replace(found, confirmed=found.confirmed and (axis is None or site is not None))


def _listed(values: Array) -> str:
    text = ", ".join(f"{value:.4g}" for value in values[:3]) + ", ..." * (len(values) > 3)
    return f"[{text}]" if len(values) > 1 else text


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
            f"does not multiply by {name}": w,
            f"multiplies by {name} once too often": 1 / w,
        }
        for words, values in forms.items():
            if _near(gains, values):
                return f"the candidate {words}"
    return None
