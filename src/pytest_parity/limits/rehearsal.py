"""While a reference is recorded, the reruns that a check would ask of it for some other port.

A port that agrees needs few of them, and a recording is usually made with one that does.
"""

from __future__ import annotations

from typing import Any

from .. import backends
from ..core.tensors import is_inexact
from ..core.thresholds import EXTRA_RUNS
from ..core.trees import leaves
from ..sides.recordings.scopes import REHEARSING, extra
from ..sides.side import Side
from ..sides.worker.codec import stored
from .reruns import Outputs, Reruns, View

# Outputs with fewer elements in all cost so little that every rerun of them is kept.
CHEAP_ELEMENTS = 1 << 14


def _tensors_in(output: Any) -> Outputs:
    found = ((path, leaf) for path, leaf in leaves(output).items() if backends.is_tensor(leaf))
    return {path: backends.export(leaf).copy() for path, leaf in found}


def rehearse_output(side: Side, output: Any) -> None:
    if REHEARSING.get():
        rehearse(Reruns(side, _tensors_in), _tensors_in(output))


def rehearse_weights(side: Side) -> None:
    """Gradients are paired by the values of their weights, where structure does not settle it."""
    for model in side.models if REHEARSING.get() else ():
        for weight in (weight for layer in model.layers() for weight in layer.weights):
            model.read(weight.name)


def rehearse(reruns: Reruns, plain: Outputs) -> None:
    if not REHEARSING.get():
        return
    for model in reruns.side.models:
        model.layers()
        model.precision()
    floats = {path: each for path, each in plain.items() if is_inexact(each.dtype) and each.size}
    views = [View(reruns, path, tensor, None) for path, tensor in floats.items()]
    upcasts = [view.in_float64() for view in views]
    cheap = sum(tensor.size for tensor in floats.values()) <= CHEAP_ELEMENTS
    small = any(view.is_small() for view in views)
    for seed in range(EXTRA_RUNS if views and (cheap or small) else None in upcasts):
        # Beside a rerun in float64, these are needed only for the smallest tensors.
        with extra((stored("perturbed"), seed), CHEAP_ELEMENTS if any(upcasts) else None):
            reruns.perturbed(seed)
    for view, upcast in zip(views, upcasts):
        view.instability()
        if upcast is not None:
            view.unseen_noise(upcast)
