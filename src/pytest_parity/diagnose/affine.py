"""`scale` and `offset` on the result: a factor or an addend, whole or by channel."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..core.tensors import Array
from ..core.thresholds import FAINT
from .calls import size_of
from .fault import MIN_ELEMENTS, Fault, FieldFactor, Idea, Repair
from .fitting import MIN_ROWS, fit_lines, laid_along, rows_along
from .words import first_few, formula_of, ratio_in_words

# Normalising an input changes its spread by more than this, and a wrong epsilon seldom does.
RESCALED = 0.05


@dataclass(frozen=True, eq=False)
class ChannelValues:
    """Some of both sides' values, with a column for each index of one axis."""

    axis: int | None  # None if all values are in one column
    ref: Array
    cand: Array

    @classmethod
    def of(cls, fault: Fault, axis: int | None) -> ChannelValues:
        if axis is None:
            return cls(axis, fault.expected_sample[:, None], fault.sample_of(fault.actual)[:, None])
        ref = rows_along(fault.expected, axis, fault.mask)
        return cls(axis, ref, rows_along(fault.actual, axis, fault.mask))

    @property
    def distinct_rows(self) -> int:
        """A row that is repeated proves no more than it did once."""
        return len(np.unique(self.ref[:, :8], axis=0))


def _can_be_fitted(fault: Fault) -> bool:
    """A line goes through any two values, such as a mask's."""
    ref, cand = fault.expected_sample, fault.sample_of(fault.actual)
    varied = len(np.unique(ref)) > 2 and len(np.unique(cand)) > 2
    return len(ref) >= MIN_ELEMENTS and varied and bool(np.isfinite(cand).all())


def _halves_the_error(mended: Array, ref: Array, cand: Array) -> bool:
    """Whether a fit is worth a trial on the whole tensor."""
    return bool(np.linalg.norm(mended - ref) < np.linalg.norm(cand - ref) / 2)


def constant(fault: Fault) -> Iterator[Idea]:
    if not _can_be_fitted(fault):
        return
    ref, cand = fault.expected_sample, fault.sample_of(fault.actual)
    ratio = float(ref @ cand / (ref @ ref))
    if ratio and _halves_the_error(cand / ratio, ref, cand):
        yield _divided_by(fault, ratio)
    offset = float(np.mean(cand - ref))
    if _halves_the_error(cand - offset, ref, cand):
        sign = "plus" if offset > 0 else "minus"
        message = f"the candidate's values are the reference's {sign} {abs(offset):.6g}"
        yield Repair(fault.actual - np.float64(offset), "offset", message, fitted=np.array(offset))


def _divided_by(fault: Fault, ratio: float) -> Repair:
    words = ratio_in_words(ratio, fault.nearby_lengths)
    # Inside a model, a wrong epsilon passes for a faint factor. A named one, as n/(n - 1), is none.
    faint = fault.site is not None and abs(ratio - 1) < FAINT
    return Repair(
        fault.actual / np.float64(ratio),
        "scale",
        f"the candidate's values are the reference's times {words}",
        ambiguous=faint and not formula_of(ratio, fault.nearby_lengths),
        wants=FieldFactor(1 / ratio),
    )


def by_channel(fault: Fault) -> Iterator[Idea]:
    """An addend or a factor for each channel, whether those come last or first."""
    shape = fault.actual.shape
    if len(shape) < 2 or not _can_be_fitted(fault):
        return
    for axis in dict.fromkeys((len(shape) - 1, 1)):
        channels = ChannelValues.of(fault, axis)
        if shape[axis] > 1 and len(channels.ref):
            yield from _offset_by_channel(fault, channels)
            yield from _gain_by_channel(fault, channels)


def _offset_by_channel(fault: Fault, channels: ChannelValues) -> Iterator[Idea]:
    ref, cand = channels.ref, channels.cand
    offsets = (cand - ref).mean(axis=0)
    if not _halves_the_error(cand - offsets, ref, cand):
        return
    trial = fault.actual - laid_along(offsets, channels.axis, fault.actual.ndim)
    if known := _known_offset(fault, offsets):
        yield Repair(trial, "offset", known, fitted=offsets)
    elif channels.distinct_rows >= MIN_ROWS:
        message = f"each index of axis {channels.axis} is off by its own constant, as by a bias"
        yield Repair(trial, "offset", message, ambiguous=_may_be_a_weight(fault), fitted=offsets)


def _gain_by_channel(fault: Fault, channels: ChannelValues) -> Iterator[Idea]:
    ref, cand = channels.ref, channels.cand
    gains = np.nan_to_num((ref * cand).sum(axis=0) / (cand * cand).sum(axis=0), nan=1)
    if not (_halves_the_error(cand * gains, ref, cand) and _are_gains(gains)):
        return
    trial = fault.actual * laid_along(gains, channels.axis, fault.actual.ndim)
    if known := _known_gain(fault, gains):
        yield Repair(trial, "scale", known, fitted=gains - 1)
    elif channels.distinct_rows >= MIN_ROWS:
        message = f"each index of axis {channels.axis} is off by its own factor"
        message += ", as by a norm's weight"
        yield Repair(trial, "scale", message, ambiguous=_may_be_a_weight(fault), fitted=gains - 1)


def _may_be_a_weight(fault: Fault) -> bool:
    """A wrong bias or norm weight that could not be tried looks just the same."""
    return fault.site is not None and fault.site.weights_differ


def _are_gains(gains: Array) -> bool:
    if np.count_nonzero(gains) <= len(gains) / 2:  # a factor of zero mends any values
        return False
    if np.count_nonzero(~np.isclose(gains, 1)) <= 1:  # one wrong index is no gain
        return False
    # One change to every index is no change of each, though a fit for each is a little closer.
    changes = gains - 1
    return bool(changes.std() > FAINT * np.abs(changes).mean())


def normalised_again(fault: Fault) -> Iterator[Idea]:
    """A factor and an addend at once: for all values, for each channel, or for each example."""
    # In a layer's result, a wrong epsilon or wrong statistics look just the same.
    if not _can_be_fitted(fault) or (fault.site and not fault.site.is_input):
        return
    ndim = fault.actual.ndim
    axes = (None, ndim - 1, 1, 0) if ndim > 1 else (None,)
    for axis in dict.fromkeys(axes):
        yield from _normalised_along(fault, ChannelValues.of(fault, axis))


def _normalised_along(fault: Fault, channels: ChannelValues) -> Iterator[Idea]:
    axis, ref, cand = channels.axis, channels.ref, channels.cand
    if channels.distinct_rows < 2 * MIN_ROWS:  # two numbers are fitted to each column
        return
    slopes, intercepts = fit_lines(ref, cand)
    if not _halves_the_error((cand - intercepts) / slopes, ref, cand):
        return
    if np.median(abs(slopes - 1)) < RESCALED:
        return
    ndim = fault.actual.ndim
    trial = (fault.actual - laid_along(intercepts, axis, ndim)) / laid_along(slopes, axis, ndim)
    where = "" if axis is None else f" along axis {axis}"
    message = (
        f"the candidate has (x - {_listed(-intercepts / slopes)}) / {_listed(1 / slopes)}{where} "
        "where the reference has x; is it normalised twice, or on one side only?"
    )
    # With no site, nothing shows that this is an input, and not the result of a wrong norm.
    ambiguous = axis is not None and fault.site is None
    # Each example has its own statistics, so a second input need not repeat them.
    fitted = None if axis == 0 else slopes
    yield Repair(trial, "scale", message, ambiguous=ambiguous, fitted=fitted)


def _listed(values: Array) -> str:
    text = first_few([f"{value:.4g}" for value in values], 3)
    return f"[{text}]" if len(values) > 1 else text


def _known_offset(fault: Fault, offsets: Array) -> str | None:
    for name, bias in _vectors(fault, len(offsets)):
        if _near(offsets, bias):
            return f"the candidate adds {name} once too often"
        if _near(offsets, -bias):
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


def _vectors(fault: Fault, length: int) -> Iterator[tuple[str, Array]]:
    """Weights near the fault, on either side, with one number for each channel."""
    program, site = fault.program, fault.site
    if program:
        for op in program.ops:
            if op.weight and size_of(op) == length:
                yield f"its {op.weight}", program.value(op).reshape(-1)
    if site:
        for layer in site.reference_layers():
            for weight in layer.weights:
                values = site.read(weight) if weight.size == length else None
                if values is not None:
                    yield f"the reference's {weight.name}", values.reshape(-1)


def _near(a: Array, b: Array) -> bool:
    return bool(np.median(np.abs(a - b)) < 1e-2 * np.median(np.abs(b)))
