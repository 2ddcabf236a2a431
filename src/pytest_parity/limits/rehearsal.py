"""While a reference is recorded, the reruns that a check would ask of it for some other port.

A port that agrees needs few of them, and a recording is usually made with one that does.
"""

from __future__ import annotations

from typing import Any

from .. import backends
from ..core.tensors import Tensor, is_inexact
from ..core.thresholds import EXTRA_RUNS
from ..core.trees import leaves
from ..sides.recordings.scopes import REHEARSING, extra
from ..sides.side import Side
from ..sides.worker.codec import stored
from .ladder import is_few
from .reruns import Outputs, Reruns
from .side_output import SideOutput

# Outputs with fewer elements in all cost so little that every rerun of them is kept.
CHEAP_ELEMENTS = 1 << 14


def _tensors_in(output: Any) -> Outputs:
    tensors = {path: leaf for path, leaf in leaves(output).items() if backends.is_tensor(leaf)}
    return {path: backends.export(tensor).copy() for path, tensor in tensors.items()}


def rehearse_output(side: Side, output: Any) -> None:
    if REHEARSING.get():
        rehearse(Reruns(side, _tensors_in), _tensors_in(output))


def rehearse_weights(side: Side) -> None:
    """Gradients are paired by the values of their weights, where structure does not settle it."""
    if not REHEARSING.get():
        return
    for model in side.models:
        for layer in model.layers():
            for weight in layer.weights:
                model.read(weight.name)


def rehearse(reruns: Reruns, plain: Outputs) -> None:
    if not REHEARSING.get():
        return
    for model in reruns.side.models:
        model.layers()
        model.precision()
    outputs = [
        SideOutput(reruns, path, tensor, None)
        for path, tensor in plain.items()
        if is_inexact(tensor.dtype) and tensor.size
    ]
    upcasts = [output.in_float64() for output in outputs]
    # Beside a rerun in float64, the perturbed ones are needed only for the smallest tensors.
    largest = CHEAP_ELEMENTS if any(upcasts) else None
    for seed in range(_perturbed_runs(outputs, upcasts)):
        with extra((stored("perturbed"), seed), largest):
            reruns.perturbed(seed)
    for output, upcast in zip(outputs, upcasts):
        output.instability()
        if upcast is not None:
            output.unreached_noise(upcast)


def _perturbed_runs(outputs: list[SideOutput], upcasts: list[Tensor | None]) -> int:
    if not outputs:
        return 0
    sizes = [output.elements for output in outputs]
    if sum(sizes) <= CHEAP_ELEMENTS or any(map(is_few, sizes)):
        return EXTRA_RUNS  # a mask may leave few elements of a cheap one
    if any(upcast is None for upcast in upcasts):
        return 1  # with no rerun in float64, this is the only measure
    return 0
