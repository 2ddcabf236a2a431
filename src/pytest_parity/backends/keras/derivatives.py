"""Backward passes through a Keras model, on TensorFlow: its gradients, and its padding."""

from __future__ import annotations

from typing import Any, Callable

import keras

from ...core.taps import Event, Tap
from ...core.tensors import Tensor
from ...errors import UsageError
from ..backward import CallOrder, PaddingFinder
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
    # A float64 target would upcast the loss alone, which would then pass for a rerun.
    if upcast_from:
        raise TypeError("a Keras layer casts to its own dtype, so it cannot run in float64")
    tf = tensorflow()
    order = CallOrder()
    with tf.GradientTape() as tape, intercept(model, lambda event: order.note_call(event.layer)):
        value = loss_in(loss(model, *args, **kwargs), is_tensor)
    scalar = export(value)
    trained = _trained(model)
    results = tape.gradient(value, list(trained.values())) if trained else []
    by_name = {
        name: export(tf.convert_to_tensor(gradient))  # an embedding's is sparse
        for name, gradient in zip(trained, results)
        if gradient is not None
    }
    ordered = {name: by_name[name] for name in order.backward({name: name for name in by_name})}
    return Tensor(scalar.data.reshape(()), scalar.dtype), ordered


def _trained(model: Any) -> dict[str, Any]:
    """From the last to the first. One that is tied is there once, under its first name."""
    by_identity = {}
    for name, variable in reversed(variables(model).items()):
        if variable.trainable:
            by_identity[id(variable)] = name, variable
    return dict(by_identity.values())


def gradient_masks(model: Any, run: Seeded) -> dict[Tap, Tensor] | None:
    if keras.backend.backend() != "tensorflow":
        return None
    tf = tensorflow()
    finder = PaddingFinder()
    watched: dict[int, Any] = {}  # by serial

    def hook(event: Event) -> None:
        for slot, serial in finder.new_tensors(event):
            tensor: Any = event.tensors[slot]
            if tensor.dtype.is_floating:
                watched[serial] = tensor
                tape.watch(tensor)

    watcher = Watcher(hook, is_concrete, lambda tensor: tensor, lambda old, new: new)
    with tf.GradientTape(watch_accessed_variables=False) as tape, wrapping(model, watcher.around):
        seeds = [(output, seed) for output, seed in run() if tf.is_tensor(output)]
    for serial, gradient in _pulled_back(tape, seeds, watched).items():
        if gradient is not None:
            finder.note_gradient(serial, (tf.convert_to_tensor(gradient) == 0).numpy())
    return finder.masks()


def _pulled_back(tape: Any, seeds: list[tuple[Any, Tensor]], sources: dict[int, Any]) -> Any:
    """The gradient of each source, under its key. Empty if they cannot be had."""
    if not seeds:
        return {}
    tf = tensorflow()
    outputs = [output for output, _ in seeds]
    cotangents = [tf.cast(adopt(seed), output.dtype) for output, seed in seeds]
    try:
        return tape.gradient(outputs, sources, cotangents)
    except (LookupError, tf.errors.OpError):  # an operation with no gradient
        return {}
