"""Another kind of norm, or another epsilon, from a norm's input and result in any framework."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..core.modules import epsilon_of
from ..core.tensors import Array
from ..verdict.causes import Cause
from .epsilon import CAUSE, CUSTOMARY, differing
from .fault import Fault, Idea, Repair
from .fitting import MIN_ROWS, fit_lines, laid_along, rows_along
from .site import Site

# The share of a result that the right kind of norm may leave unexplained, as by its epsilon.
FITS = 1e-4


class Norm(NamedTuple):
    """Without its gain and its bias."""

    centred: bool
    axes: tuple[int, ...]
    epsilon: float

    def __call__(self, x: Array) -> Array:
        if self.centred:
            x = x - x.mean(self.axes, keepdims=True)
        return np.asarray(x / np.sqrt((x * x).mean(self.axes, keepdims=True) + self.epsilon))

    @property
    def kind(self) -> str:
        return "a layer norm, which subtracts the mean" if self.centred else "an RMS norm"


class FittedNorm(NamedTuple):
    """The reference's norm, as its input and its result show it."""

    norm: Norm
    normalised: Array  # its input, before the gain and the bias
    gain: Array
    bias: Array


def other_norm(fault: Fault) -> Iterator[Idea]:
    """The gain and the bias are read off the reference's result, so nothing is fitted to pass."""
    site = fault.site
    epsilon = _epsilon_of_the_reference(site) if site else None
    if site is None or epsilon is None:
        return
    x, result = site.layer_input(), site.in_cand_layout(site.activation)
    if x is None or result is None or x.ndim < 2:
        return
    x = x.astype(np.float64)
    kinds = _kinds_of_norm(x.ndim, epsilon)
    ref = _first_that_fits(kinds, x, result)
    if ref is None:
        return
    for cand in _mistakes(ref.norm, kinds, epsilon_of(site.layer)):
        trial = fault.actual + (ref.normalised - cand(x)) * ref.gain
        yield Repair(trial, *_account(ref.norm, cand))
        if ref.norm.centred and not cand.centred:  # an RMS norm has no bias to load
            yield Repair(trial + ref.bias, *_account(ref.norm, cand))


def _epsilon_of_the_reference(site: Site) -> float | None:
    """If it has one norm here, and that takes its statistics from the input."""
    norms = [layer for layer in site.reference_layers() if epsilon_of(layer)]
    if len(norms) != 1 or norms[0].kind == "batch-norm":
        return None
    return epsilon_of(norms[0])


def _kinds_of_norm(ndim: int, epsilon: float) -> list[Norm]:
    spans = [
        (ndim - 1,),  # the channels, if they come last
        (1,),  # or first
        tuple(range(1, ndim)),  # a whole example
        tuple(range(2, ndim)),  # each channel's positions, if the channels come first
        tuple(range(1, ndim - 1)),  # or last
    ]
    distinct = [axes for axes in dict.fromkeys(spans) if axes]
    kinds = itertools.product(distinct, (True, False))
    return [Norm(centred, axes, epsilon) for axes, centred in kinds]


def _first_that_fits(kinds: list[Norm], x: Array, result: Array) -> FittedNorm | None:
    for norm in kinds:
        normalised = norm(x)
        for channels in dict.fromkeys((x.ndim - 1, 1)):
            before, after = rows_along(normalised, channels), rows_along(result, channels)
            gain, bias = fit_lines(before, after)
            left = np.linalg.norm(before * gain + bias - after)
            if len(before) >= MIN_ROWS and left < FITS * np.linalg.norm(after):
                gain, bias = laid_along(gain, channels, x.ndim), laid_along(bias, channels, x.ndim)
                return FittedNorm(norm, normalised, gain, bias)
    return None


def _mistakes(ref: Norm, kinds: list[Norm], stated: float | None) -> list[Norm]:
    """What the candidate's norm may be. `stated` is its epsilon, if its layer says."""
    epsilons = [stated] if stated else CUSTOMARY
    norms = [ref._replace(epsilon=epsilon) for epsilon in epsilons]
    norms += [kind._replace(epsilon=stated or ref.epsilon) for kind in kinds]
    return [norm for norm in dict.fromkeys(norms) if norm != ref]


def _account(ref: Norm, cand: Norm) -> tuple[Cause, str]:
    if ref.axes != cand.axes:
        axes = f"the axes {cand.axes}, and the reference over {ref.axes}"
        return "layout", f"the candidate normalises over {axes}"
    if ref.centred == cand.centred:
        return CAUSE, differing(cand.epsilon, ref.epsilon)
    cause: Cause = "missing-op" if ref.centred else "extra-op"
    return cause, f"the reference has {ref.kind}; the candidate, {cand.kind}"
