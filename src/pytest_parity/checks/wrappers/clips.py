"""The clipping that a quantiser has left to an activation's range, such as a ReLU6's.

The graph no longer says where it was. Any bounds outside the range give the same integers, so the
reference is asked which it has.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ...backends.protocol import Capability
from ...core.taps import Event
from ...core.tensors import Array, Tensor, kind_of
from ...sides.side import Side
from .costs import output_of

# By the name of a range: the lowest and the highest value that is kept.
Clips = dict[str, list[float]]

# A bound shows only where values reach it, so the inputs are made larger than any probe's.
GAIN = 32
SKETCH = 256
# Of a tensor's largest value: two sides with the same logic are far closer than this.
ALIKE = 1e-2


class Range(NamedTuple):
    lowest: float
    highest: float
    step: float


class _Outline(NamedTuple):
    """Of one tensor inside the reference."""

    least: float
    most: float
    sketch: Array


def lost_clips(reference: Side, candidate: Side, ranges: Mapping[str, Range]) -> Clips:
    """The candidate runs in floats, with each range as a layer."""
    if Capability.OBSERVE not in reference.can:
        return {}
    outlines = _outlines_in(_amplified(reference))
    clips: Clips = {}
    peaks: dict[str, float] = {}  # of the values that look like a ReLU's

    def clip_as_the_reference(event: Event) -> dict[str, Tensor]:
        if event.edge != "out" or event.layer not in ranges:
            return {}
        ((slot, tensor),) = event.tensors.items()
        values, bounds = tensor.values(), ranges[event.layer]
        tried = (_clip_of(values, bounds, outline) for outline in outlines[values.size])
        clip = next(filter(None, tried), None)
        if clip:
            clips[event.layer] = clip
            return {slot: Tensor.of(clipped(values, clip))}
        if bounds.lowest == 0 and values.size and values.min() == 0:
            peaks[event.layer] = float(values.max())
        return {}

    output_of(_amplified(candidate), clip_as_the_reference)
    return clips | _like_the_others(peaks, clips, ranges)


def clipped(values: Array, clip: list[float]) -> Array:
    least, most = clip
    return np.asarray(np.clip(values, least, most))


def _like_the_others(peaks: dict[str, float], clips: Clips, ranges: Mapping[str, Range]) -> Clips:
    """Deep in a model, some ReLU6 may not have reached 6. It is most likely as the others are."""
    ceiling = max((most for least, most in clips.values() if least == 0), default=-math.inf)
    return {
        name: [0.0, ceiling]
        for name, peak in peaks.items()
        if max(peak, ranges[name].highest - ranges[name].step) <= ceiling
    }


def _amplified(side: Side) -> Side:
    def louder(tensor: Tensor) -> Tensor:
        return Tensor.of(tensor.values() * GAIN, tensor.dtype)

    return side.given(side.inputs.copied(None, louder))


def _outlines_in(reference: Side) -> dict[int, list[_Outline]]:
    """By the tensors' sizes."""
    outlines: dict[int, list[_Outline]] = defaultdict(list)

    def note(event: Event) -> None:
        for tensor in event.tensors.values():
            if tensor.size and kind_of(tensor.dtype) == "float":
                values = tensor.values()
                outline = _Outline(float(values.min()), float(values.max()), _sketch(values))
                outlines[tensor.size].append(outline)

    output_of(reference, note)
    return outlines


def _sketch(values: Array) -> Array:
    positions = np.linspace(0, values.size - 1, SKETCH).astype(int)
    return np.asarray(values.flat[positions], np.float64)


def _clip_of(values: Array, bounds: Range, outline: _Outline) -> list[float] | None:
    """The bounds at which that tensor of the reference's is these values, clipped."""
    margin = ALIKE * max(abs(outline.least), abs(outline.most))
    if not 0 < margin < math.inf:
        return None
    within = np.clip(_sketch(values), outline.least, outline.most)
    if not (np.abs(within - outline.sketch) <= margin).all():
        return None
    has_floor = (
        values.min() < outline.least - margin and outline.least <= bounds.lowest + bounds.step
    )
    has_ceiling = (
        values.max() > outline.most + margin and outline.most >= bounds.highest - bounds.step
    )
    if not (has_floor or has_ceiling):
        return None
    floor = 0.0 if bounds.lowest == 0 else -math.inf
    return [outline.least if has_floor else floor, outline.most if has_ceiling else math.inf]
