"""Which rows of a Keras model's inner tensors its outputs depend on, by one backward pass."""

from __future__ import annotations

from typing import Any

import keras

from ...core.taps import Calls, Event, Tap, rows_that_count
from ...core.tensors import Tensor
from ..protocol import Seeded
from ..watcher import Watcher
from .hooks import is_concrete, wrapping
from .tensors import adopt, tensorflow


def gradient_masks(model: Any, run: Seeded) -> dict[Tap, Tensor] | None:
    if keras.backend.backend() != "tensorflow":
        return None
    tf = tensorflow()
    calls = Calls()
    serials: dict[Tap, int] = {}
    watched: dict[int, Any] = {}

    def hook(event: Event) -> None:
        for slot, tap in calls.taps(event).items():
            tensor: Any = event.tensors[slot]
            if tensor.dtype.is_floating:
                serials[tap] = event.serials[slot]
                watched[event.serials[slot]] = tensor
                tape.watch(tensor)

    watcher = Watcher(hook, is_concrete, lambda tensor: tensor, lambda old, new: new)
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
        serial: rows_that_count((tf.convert_to_tensor(gradient) == 0).numpy())
        for serial, gradient in gradients.items()
        if gradient is not None
    }
    masks = {tap: live.get(serial) for tap, serial in serials.items()}
    return {s: mask for s, mask in masks.items() if mask is not None} if live else None
