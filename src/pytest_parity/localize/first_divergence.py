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


def first_divergence(
    first: Side, second: Side, part: Callable[[Tensor, tuple[int, ...]], Tensor | None]
) -> tuple[Layer, float] | None:
    """The layer, and its relative error. `part` cuts a tensor of `second` to a shape of `first`."""
    if len(first.models) != 1:
        return None
    model, precision = first.models[0], first.precision or "float32"
    kept: dict[str, deque[dict[str, Tensor]]] = defaultdict(deque)
    found: list[tuple[str, float]] = []
    room, noise = BUDGET, FACTOR * roundoff(precision)

    def keep(event: Event) -> None:
        nonlocal room
        if event.edge == "out" and room > 0:
            floats = {
                k: t.copy() for k, t in event.tensors.items() if is_inexact(t.dtype) and t.size
            }
            room -= sum(tensor.data.nbytes for tensor in floats.values())
            kept[event.layer].append(floats)

    def compare(event: Event) -> None:
        nonlocal noise
        if found or event.edge != "out" or not kept[event.layer]:
            return
        for slot, left in kept[event.layer].popleft().items():
            right = part(event.tensors[slot], left.shape) if slot in event.tensors else None
            if right is not None and right.shape == left.shape:
                error = relative_error(left, right).whole
                if error > min(JUMP * noise, ceiling(precision)):
                    found.append((event.layer, error))
                noise = max(noise, error)

    try:
        for side, hook in ((first, keep), (second, compare)):
            side.watch(RunSpec("to see where the two runs part", reset=False), hook)
    except (RunError, Unavailable):
        return None
    layers = {layer.path: layer for layer in model.layers()}
    return next(((layers[path], error) for path, error in found if path), None)


def first_nan(side: Side) -> Layer | None:
    """The innermost layer that is running when the first NaN is seen."""
    running: list[str] = []
    found: list[str] = []

    def hook(event: Event) -> None:
        floats = (each for each in event.tensors.values() if is_inexact(each.dtype))
        if not found and any(np.isnan(each.values()).any() for each in floats):
            found.extend(running[-1:] or [""])
        if event.edge == "in":
            running.append(event.layer)
        else:
            running.pop()

    with suppress(RunError, Unavailable):
        if len(side.models) == 1:
            side.watch(RunSpec("to see where NaN begins"), hook)
    layers = side.models[0].layers() if found and found[0] else []
    return next((layer for layer in layers if layer.path == found[0]), None)
