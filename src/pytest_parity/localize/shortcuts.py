"""Spares a rerun the work whose result it would only replace, or never look at."""

from __future__ import annotations

from collections.abc import Mapping, Set

from ..core.modules import Layer, ancestors, is_matrix
from ..core.taps import Calls, Event, Tap
from ..core.tensors import kind_of


def skipped(layers: list[Layer], counts: Mapping[str, int], known: Set[Tap]) -> set[str]:
    """The innermost layers that hold a matrix, and whose results are all `known`.

    Nearly all of a run's time goes there. One may keep state, so it loses all its calls or none.
    """
    outer_layers: set[str] = set()
    for layer in layers:
        outer_layers.update(path for path in ancestors(layer.path) if path != layer.path)
    skipping = set()
    for layer in layers:
        if layer.path in outer_layers or not any(map(is_matrix, layer.weights)):
            continue
        calls = range(counts.get(layer.path, 0))
        if all(result_of(layer.path, call) in known for call in calls):
            skipping.add(layer.path)
    return skipping


def result_of(layer: str, call: int) -> Tap:
    """Where a call's result is seen, if that is one bare tensor."""
    return Tap(layer, call, "out", "")


def due(event: Event, calls: Calls, skipping: Set[str]) -> Tap | None:
    """The result with which to answer an event that `calls` has counted, if any."""
    if not event.skippable or event.layer not in skipping:
        return None
    # A result takes the dtype of the argument, which for an embedding table is an integer.
    if any(kind_of(tensor.dtype) != "float" for tensor in event.tensors.values()):
        return None
    return result_of(event.layer, calls.counts[event.layer] - 1)
