"""A Keras model's loss and gradients, on TensorFlow."""

from __future__ import annotations

from typing import Any, Callable

import keras

from ...core.taps import Event
from ...core.tensors import Tensor
from ...errors import UsageError
from ..losses import loss_in
from ..protocol import Gradients
from .hooks import intercept
from .structure import variables
from .tensors import export, is_tensor, tensorflow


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
