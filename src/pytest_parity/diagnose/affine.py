"""`scale` and `offset` on the result: a factor or an addend, whole or by channel."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from ..core.tensors import Array
from ..core.thresholds import FAINT
from .fault import FACTOR_WANTED, MIN_ELEMENTS, Fault, Idea, Repair
from .fitting import MIN_ROWS, from_a_length, lengths_near, lines, named, rows

# Normalising an input changes its spread by more than this, and a wrong epsilon seldom does.
RESCALED = 0.05


def _sampled(fault: Fault) -> tuple[Array, Array] | None:
    ref, cand = (
        each.flat[fault.sample].astype(np.float64) for each in (fault.expected, fault.actual)
    )
    varied = len(ref) >= MIN_ELEMENTS and len(np.unique(ref)) > 2 and len(np.unique(cand)) > 2
    return (ref, cand) if varied and np.isfinite(cand).all() else None


def _rows(fault: Fault, axis: int) -> tuple[Array, Array]:
    return rows(fault.expected, axis, fault.mask), rows(fault.actual, axis, fault.mask)


def constant(fault: Fault) -> Iterator[Idea]:
    both = _sampled(fault)
    if both is None:
        return
    ref, cand = both
    before = np.linalg.norm(cand - ref)
    ratio, offset = float(ref @ cand / (ref @ ref)), float(np.mean(cand - ref))
    if ratio and np.linalg.norm(cand / ratio - ref) < before / 2:
        words = named(ratio, lengths_near(fault))
        message = f"the candidate's values are the reference's times {words}"
        faint = fault.site is not None and abs(ratio - 1) < FAINT
        ambiguous = faint and not from_a_length(ratio, lengths_near(fault))
        yield Repair(
            fault.actual / np.float64(ratio),
            "scale",
            message,
            ambiguous=ambiguous,
            wants=(FACTOR_WANTED, 1 / ratio),
        )
    if np.linalg.norm(cand - offset - ref) < before / 2:
        sign = "plus" if offset > 0 else "minus"
        message = f"the candidate's values are the reference's {sign} {abs(offset):.6g}"
        yield Repair(fault.actual - np.float64(offset), "offset", message, fitted=np.array(offset))


def by_channel(fault: Fault) -> Iterator[Idea]:
    shape = fault.actual.shape
    if _sampled(fault) is None:
        return
    # A wrong bias or norm weight that could not be tried looks just the same.
    other_weights = fault.site is not None and fault.site.weights_differ
    for axis in dict.fromkeys((len(shape) - 1, 1)) if len(shape) > 1 else ():
        ref, cand = _rows(fault, axis)
        if shape[axis] < 2 or not len(ref):
            continue
        enough = len(np.unique(ref[:, :8], axis=0)) >= MIN_ROWS
        along = [-1 if each == axis else 1 for each in range(len(shape))]
        limit = np.linalg.norm(cand - ref) / 2
        offsets = (cand - ref).mean(axis=0)
        if np.linalg.norm(cand - offsets - ref) < limit:
            words = _known_offset(fault, offsets)
            message = words or f"each index of axis {axis} is off by its own constant, as by a bias"
            trial = fault.actual - offsets.reshape(along)
            if enough or words:
                yield Repair(
                    trial, "offset", message, ambiguous=other_weights and not words, fitted=offsets
                )
        gains = np.nan_to_num((ref * cand).sum(axis=0) / (cand * cand).sum(axis=0), nan=1)
        if (
            np.linalg.norm(cand * gains - ref) < limit
            and np.count_nonzero(gains) > len(gains) / 2
            and np.count_nonzero(~np.isclose(gains, 1)) > 1  # one wrong index is no gain
            and _vary(gains - 1)
        ):
            words = _known_gain(fault, gains)
            message = (
                words
                or f"each index of axis {axis} is off by its own factor, as by a norm's weight"
            )
            trial = fault.actual * gains.reshape(along)
            if enough or words:
                yield Repair(
                    trial, "scale", message, ambiguous=other_weights and not words, fitted=gains - 1
                )


def _vary(changes: Array) -> bool:
    """One change to every index is no change of each, though a fit for each is a little closer."""
    return bool(changes.std() > FAINT * np.abs(changes).mean())


def normalised_again(fault: Fault) -> Iterator[Idea]:
    """A factor and an addend at once: for all values, for each channel, or for each example."""
    both, site, shape = _sampled(fault), fault.site, fault.actual.shape
    # In a layer's result, a wrong epsilon or wrong statistics look just the same.
    if both is None or (site and not site.is_input):
        return
    for axis in dict.fromkeys((None, len(shape) - 1, 1, 0) if len(shape) > 1 else (None,)):
        if axis is None:
            ref, cand = (each[:, None] for each in both)
        else:
            ref, cand = _rows(fault, axis)
        if len(np.unique(ref[:, :8], axis=0)) < 2 * MIN_ROWS:
            continue
        slopes, intercepts = lines(ref, cand)
        left = np.linalg.norm((cand - intercepts) / slopes - ref)
        if not left < np.linalg.norm(cand - ref) / 2 or np.median(abs(slopes - 1)) < RESCALED:
            continue
        along = [-1 if each == axis else 1 for each in range(len(shape))]
        trial = (fault.actual - intercepts.reshape(along)) / slopes.reshape(along)
        message = (
            f"the candidate has (x - {_listed(-intercepts / slopes)}) / {_listed(1 / slopes)}"
            f"{'' if axis is None else f' along axis {axis}'} where the reference has x; "
            "is it normalised twice, or on one side only?"
        )
        yield Repair(
            trial,
            "scale",
            message,
            ambiguous=axis is not None and site is None,
            fitted=None if axis == 0 else slopes,
        )


def _listed(values: Array) -> str:
    text = ", ".join(f"{value:.4g}" for value in values[:3]) + ", ..." * (len(values) > 3)
    return f"[{text}]" if len(values) > 1 else text


def _vectors(fault: Fault, length: int) -> Iterator[tuple[str, Array]]:
    """Weights near the fault, on either side, with one number for each channel."""
    program, site = fault.program, fault.site
    for op in program.ops if program else ():
        if program and op.weight and math.prod(op.shape or ()) == length:
            yield f"its {op.weight}", program.value(op).reshape(-1)
    for layer in site.reference_layers() if site else ():
        for weight in layer.weights:
            values = site.read(weight) if site and weight.size == length else None
            if values is not None:
                yield f"the reference's {weight.name}", values.reshape(-1)


def _near(a: Array, b: Array) -> bool:
    return bool(np.median(np.abs(a - b)) < 1e-2 * np.median(np.abs(b)))


def _known_offset(fault: Fault, offsets: Array) -> str | None:
    for name, values in _vectors(fault, len(offsets)):
        if _near(offsets, values):
            return f"the candidate adds {name} once too often"
        if _near(offsets, -values):
            return f"the candidate leaves out {name}"
    return None


def _known_gain(fault: Fault, gains: Array) -> str | None:
    for name, w in _vectors(fault, len(gains)):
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
