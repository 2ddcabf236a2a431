"""The first layer at which two runs of one model part, or at which one run turns to NaN."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from ..core.modules import Layer
from ..core.relative_error import relative_error
from ..core.taps import Event
from ..core.tensors import Tensor, is_inexact, roundoff
from ..core.thresholds import FACTOR, JUMP, ceiling
from ..sides.recordings.scopes import Unavailable
from ..sides.runs import RunError, RunSpec
from ..sides.side import Side

# What comes after this many bytes of outputs goes unseen.
BUDGET = 1 << 29

# Cuts a tensor of the second run to the shape that it had in the first, if it can.
Cutter = Callable[[Tensor, tuple[int, ...]], Tensor | None]


def first_divergence(first: Side, second: Side, part: Cutter) -> tuple[Layer, float] | None:
    """The layer, and its relative error."""
    if len(first.models) != 1:
        return None
    runs = _TwoRuns(first.precision or "float32", part)
    spec = RunSpec("to see where the two runs part", reset=False)
    try:
        first.watch(spec, runs.keep)
        second.watch(spec, runs.compare)
    except (RunError, Unavailable):
        return None
    layers = {layer.path: layer for layer in first.models[0].layers()}
    if not runs.parted_in:  # the model as a whole is no place
        return None
    return layers[runs.parted_in], runs.error


class _TwoRuns:
    """`keep` is the hook of the first run, and `compare` that of the second."""

    def __init__(self, precision: str, part: Cutter) -> None:
        self.parted_in: str | None = None
        self.error = 0.0
        self._part = part
        self._results: dict[str, deque[dict[str, Tensor]]] = defaultdict(deque)  # by layer and call
        self._room = BUDGET
        self._noise = FACTOR * roundoff(precision)
        self._ceiling = ceiling(precision)

    def keep(self, event: Event) -> None:
        if event.edge != "out" or self._room <= 0:
            return
        results = {}
        for arg, tensor in event.tensors.items():
            if is_inexact(tensor.dtype) and tensor.size:
                results[arg] = tensor.copy()
                self._room -= results[arg].data.nbytes
        self._results[event.layer].append(results)

    def compare(self, event: Event) -> None:
        if self.parted_in is not None or event.edge != "out" or not self._results[event.layer]:
            return
        for arg, first in self._results[event.layer].popleft().items():
            if arg not in event.tensors:
                continue
            second = self._part(event.tensors[arg], first.shape)
            if second is None or second.shape != first.shape:
                continue
            error = relative_error(first, second).whole
            # Rounding builds up from layer to layer, so only a jump over it is a difference.
            if error > min(JUMP * self._noise, self._ceiling):
                self.parted_in, self.error = event.layer, error
                return
            self._noise = max(self._noise, error)


def first_nan(side: Side) -> Layer | None:
    """The innermost layer that is running when the first NaN is seen."""
    if len(side.models) != 1:
        return None
    running: list[str] = []
    made_in: str | None = None

    def hook(event: Event) -> None:
        nonlocal made_in
        if made_in is None and any(map(_has_nan, event.tensors.values())):
            made_in = running[-1] if running else ""
        if event.edge == "in":
            running.append(event.layer)
        else:
            running.pop()

    with suppress(RunError, Unavailable):
        side.watch(RunSpec("to see where NaN begins"), hook)
    if not made_in:  # the model as a whole is no place
        return None
    return next((layer for layer in side.models[0].layers() if layer.path == made_in), None)


def _has_nan(tensor: Tensor) -> bool:
    return is_inexact(tensor.dtype) and bool(np.isnan(tensor.values()).any())
