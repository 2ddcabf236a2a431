"""Which rows of a Keras model's inner tensors its outputs depend on, by one backward pass."""

from __future__ import annotations

from typing import Any

import keras

from ...numerics.tensors import Tensor
from ..protocol import Event, Seeded, Sighting
from ..sightings import Calls, live_rows
from ..watcher import Watcher
from .hooks import is_concrete, wrapping
from .tensors import adopt, tensorflow


def reach(model: Any, run: Seeded) -> dict[Sighting, Tensor] | None:
    if keras.backend.backend() != "tensorflow":
        return None
    tf = tensorflow()
    calls = Calls()
    serials: dict[Sighting, int] = {}
    watched: dict[int, Any] = {}

    def visit(event: Event) -> None:
        for slot, sighting in calls.sightings(event).items():
            tensor: Any = event.tensors[slot]
            if tensor.dtype.is_floating:
                serials[sighting] = event.serials[slot]
                watched[event.serials[slot]] = tensor
                tape.watch(tensor)

    watcher = Watcher(visit, is_concrete, lambda tensor: tensor, lambda old, new: new)
    with tf.GradientTape(watch_accessed_variables=False) as tape, wrapping(model, watcher.around):
        seeds = [(output, seed) for output, seed in run() if tf.is_tensor(output)]
    if not seeds:
        return None
    outputs = [output for output, _ in seeds]
    cotangents = [tf.cast(adopt(seed), output.dtype) for output, seed in seeds]
    try:
        gradients = tape.gradient(outputs, watched, cotangents)
    except (LookupError, tf.errors.OpError):  # an operation with no gradient
        return None
    live = {
        serial: live_rows((tf.convert_to_tensor(gradient) == 0).numpy())
        for serial, gradient in gradients.items()
        if gradient is not None
    }
    masks = {sighting: live.get(serial) for sighting, serial in serials.items()}
    return {s: mask for s, mask in masks.items() if mask is not None} if live else None
