"""Backward passes through a Keras model, on TensorFlow: its gradients, and its padding."""

from __future__ import annotations

from typing import Any, Callable

import keras

from ...core.taps import Calls, Event, Tap, rows_that_count
from ...core.tensors import Tensor
from ...errors import UsageError
from ..losses import loss_in
from ..protocol import Gradients, Seeded
from ..watcher import Watcher
from .hooks import intercept, is_concrete, wrapping
from .structure import variables
from .tensors import adopt, export, is_tensor, tensorflow


def gradients(
    model: Any, loss: Callable[..., Any], args: Any, kwargs: Any, upcast_from: str | None
) -> Gradients:
    if keras.backend.backend() != "tensorflow":
        raise UsageError(
            f"the gradients of a Keras model are taken by TensorFlow, but the backend is "
            f"{keras.backend.backend()}; set KERAS_BACKEND=tensorflow"
        )
    if (
        upcast_from
    ):  # a float64 target would upcast the loss alone, which would then pass for a rerun
        raise TypeError("a Keras layer casts to its own dtype, so it cannot run in float64")
    tf = tensorflow()
    entered: dict[str, int] = {}

    def hook(event: Event) -> None:
        entered.setdefault(event.layer, len(entered))

    with tf.GradientTape() as tape, intercept(model, hook):
        value = loss_in(loss(model, *args, **kwargs), is_tensor)
    scalar = export(value)
    firsts = {id(v): (name, v) for name, v in reversed(variables(model).items()) if v.trainable}
    trained = dict(firsts.values())
    each = tape.gradient(value, list(trained.values())) if trained else []
    found = {name: tf.convert_to_tensor(g) for name, g in zip(trained, each) if g is not None}

    def lateness(name: str) -> int:
        """A tape does not tell its order, which is the reverse of the layers' first calls."""
        while name and name not in entered:
            name = name.rpartition(".")[0]
        return -entered.get(name, 0)

    ordered = {name: export(found[name]) for name in sorted(found, key=lateness)}
    return Tensor(scalar.data.reshape(()), scalar.dtype), ordered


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
