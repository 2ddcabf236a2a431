"""Another kind of norm, or another epsilon, from a norm's input and result in any framework."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..core.modules import epsilon_of
from ..core.tensors import Array
from ..verdict.causes import Cause
from .epsilon import CAUSE, CUSTOMARY, differing
from .fault import Fault, Idea, Repair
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


def other_norm(fault: Fault) -> Iterator[Idea]:
    """The gain and the bias are read off the reference's result, so nothing is fitted to pass."""
    site = fault.site
    layers = [each for each in site.reference_layers() if epsilon_of(each)] if site else []
    if site is None or len(layers) != 1 or layers[0].kind == "batch-norm":
        return
    x, result, epsilon = site.entry(), site.turned(site.activation), epsilon_of(layers[0]) or 0
    if x is None or result is None or x.ndim < 2:
        return
    x, last = x.astype(np.float64), x.ndim - 1
    spans = [(last,), (1,), tuple(range(1, x.ndim)), tuple(range(2, x.ndim)), tuple(range(1, last))]
    kinds = [Norm(c, axes, epsilon) for axes in dict.fromkeys(spans) if axes for c in (True, False)]
    for ref in kinds:
        units = ref(x)
        if weights := _gain_and_bias(units, result):
            for cand in _mistakes(ref, kinds, epsilon_of(site.layer)):
                trial = fault.actual + (units - cand(x)) * weights[0]
                yield Repair(trial, *_account(ref, cand))
                if ref.centred and not cand.centred:  # an RMS norm has no bias to load
                    yield Repair(trial + weights[1], *_account(ref, cand))
            return


def _gain_and_bias(units: Array, result: Array) -> tuple[Array, Array] | None:
    for channels in dict.fromkeys((units.ndim - 1, 1)):
        x, y = rows(units, channels), rows(result, channels)
        gain, bias = lines(x, y)
        if len(x) >= MIN_ROWS and np.linalg.norm(x * gain + bias - y) < FITS * np.linalg.norm(y):
            along = [-1 if axis == channels else 1 for axis in range(units.ndim)]
            return gain.reshape(along), bias.reshape(along)
    return None


def _mistakes(ref: Norm, kinds: list[Norm], stated: float | None) -> list[Norm]:
    epsilons = [stated] if stated else CUSTOMARY
    found = [ref._replace(epsilon=each) for each in epsilons]
    found += [kind._replace(epsilon=stated or ref.epsilon) for kind in kinds]
    return [each for each in dict.fromkeys(found) if each != ref]


def _account(ref: Norm, cand: Norm) -> tuple[Cause, str]:
    if ref.axes != cand.axes:
        axes = f"the axes {cand.axes}, and the reference over {ref.axes}"
        return "layout", f"the candidate normalises over {axes}"
    if ref.centred == cand.centred:
        return CAUSE, differing(cand.epsilon, ref.epsilon)
    kinds = ("an RMS norm", "a layer norm, which subtracts the mean")
    message = f"the reference has {kinds[ref.centred]}; the candidate, {kinds[cand.centred]}"
    return "missing-op" if ref.centred else "extra-op", message
