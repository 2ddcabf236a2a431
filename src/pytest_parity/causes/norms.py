"""Another kind of norm, or another epsilon, from a norm's input and result in any framework."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..numerics.tensors import Array
from ..tracing.faults import epsilon_of
from .epsilon import CAUSE, CUSTOMARY, differing
from .evidence import Evidence, Explanation
from .fitting import MIN_ROWS, lines, rows

# The share of a result that the right kind of norm may leave unexplained, as by its epsilon.
FITS = 1e-4


class Norm(NamedTuple):
    centred: bool
    axes: tuple[int, ...]
    epsilon: float

    def __call__(self, x: Array) -> Array:
        x = x - x.mean(self.axes, keepdims=True) if self.centred else x
        return np.asarray(x / np.sqrt((x * x).mean(self.axes, keepdims=True) + self.epsilon))


def other_norm(evidence: Evidence) -> Iterator[Explanation]:
    """The gain and the bias are read off the reference's result, so nothing is fitted to pass."""
    site = evidence.site
    layers = [each for each in site.reference_layers() if epsilon_of(each)] if site else []
    if site is None or len(layers) != 1 or layers[0].kind == "batch-norm":
        return
    x, result, epsilon = site.entry(), site.turned(site.value), epsilon_of(layers[0]) or 0
    if x is None or result is None or x.ndim < 2:
        return
    x, last = x.astype(np.float64), x.ndim - 1
    spans = [(last,), (1,), tuple(range(1, x.ndim)), tuple(range(2, x.ndim)), tuple(range(1, last))]
    kinds = [Norm(c, axes, epsilon) for axes in dict.fromkeys(spans) if axes for c in (True, False)]
    for ours in kinds:
        units = ours(x)
        if weights := _gain_and_bias(units, result):
            for theirs in _mistakes(ours, kinds, epsilon_of(site.layer)):
                trial = evidence.actual + (units - theirs(x)) * weights[0]
                yield from evidence.tried(trial, *_account(ours, theirs))
                if ours.centred and not theirs.centred:  # an RMS norm has no bias to load
                    yield from evidence.tried(trial + weights[1], *_account(ours, theirs))
            return


def _gain_and_bias(units: Array, result: Array) -> tuple[Array, Array] | None:
    for channels in dict.fromkeys((units.ndim - 1, 1)):
        x, y = rows(units, channels), rows(result, channels)
        gain, bias = lines(x, y)
        if len(x) >= MIN_ROWS and np.linalg.norm(x * gain + bias - y) < FITS * np.linalg.norm(y):
            along = [-1 if axis == channels else 1 for axis in range(units.ndim)]
            return gain.reshape(along), bias.reshape(along)
    return None


def _mistakes(ours: Norm, kinds: list[Norm], stated: float | None) -> list[Norm]:
    epsilons = [stated] if stated else CUSTOMARY
    found = [ours._replace(epsilon=each) for each in epsilons]
    found += [kind._replace(epsilon=stated or ours.epsilon) for kind in kinds]
    return [each for each in dict.fromkeys(found) if each != ours]


def _account(ours: Norm, theirs: Norm) -> tuple[str, str]:
    if ours.axes != theirs.axes:
        axes = f"the axes {theirs.axes}, and the reference over {ours.axes}"
        return "layout", f"the candidate normalises over {axes}"
    if ours.centred == theirs.centred:
        return CAUSE, differing(theirs.epsilon, ours.epsilon)
    kinds = ("an RMS norm", "a layer norm, which subtracts the mean")
    message = f"the reference has {kinds[ours.centred]}; the candidate, {kinds[theirs.centred]}"
    return "missing-op" if ours.centred else "extra-op", message
