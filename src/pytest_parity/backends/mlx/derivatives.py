"""An MLX model's gradients, and the rows of its inner tensors that its outputs depend on."""

from __future__ import annotations

import functools
from typing import Any, Callable

import mlx.core as mx

from ...core.modules import Weight
from ...core.taps import Event, Tap
from ...core.tensors import Tensor, kind_of
from ..backward import PaddingFinder
from ..losses import loss_in
from ..protocol import Gradients, Seeded
from ..watcher import Watcher
from .hooks import version, wrapping
from .state import keeping_state, running, widened
from .structure import every_array, layers
from .tensors import adopt, export, is_tensor


def _tapped(value: Any, note: Callable[[Any], None]) -> Any:
    """`value`, with `note` called on its gradient. MLX itself gives zeros where there is none."""

    def backward(primals: Any, gradient: Any, output: Any) -> Any:
        note(gradient)
        return gradient

    tap = mx.custom_function(lambda x: x * 1)
    tap.vjp(backward)
    return tap(value)


def gradients(
    model: Any, loss: Callable[..., Any], args: Any, kwargs: Any, upcast_from: str | None
) -> Gradients:
    entries, trained = every_array(model), _trained(model)
    parameters = {weight.first_name: entries[weight.name].value for weight in trained}
    arrived: dict[str, Any] = {}  # in the order of the backward pass

    def loss_of(parameters: dict[str, Any]) -> Any:
        tapped = {
            name: _tapped(array, functools.partial(arrived.__setitem__, name))
            for name, array in parameters.items()
        }
        for weight in trained:
            entries[weight.name].put(tapped[weight.first_name])
        return loss_in(loss(model, *args, **kwargs), is_tensor).reshape(())

    with keeping_state(model), running(upcast_from):
        if upcast_from:
            parameters = {name: widened(array) for name, array in parameters.items()}
        value, _ = mx.value_and_grad(loss_of)(parameters)
        return export(value), {name: export(gradient) for name, gradient in arrived.items()}


def _trained(model: Any) -> list[Weight]:
    weights = [weight for layer in layers(model) for weight in layer.weights]
    return [weight for weight in weights if weight.trainable and kind_of(weight.dtype) == "float"]


def gradient_masks(model: Any, run: Seeded) -> dict[Tap, Tensor] | None:
    finder = PaddingFinder()
    arrived: dict[int, Any] = {}  # by serial

    def join_to_zero(zero: Any, event: Event) -> dict[str, Any]:
        joined = {}
        for slot, serial in finder.new_tensors(event):
            array: Any = event.tensors[slot]
            if mx.issubdtype(array.dtype, mx.floating):
                note = functools.partial(arrived.__setitem__, serial)
                joined[slot] = _tapped(array + zero.astype(array.dtype), note)
        return joined

    def product(zero: Any) -> Any:
        """Differentiating by one added zero reaches every activation, and spares the weights."""
        hook = functools.partial(join_to_zero, zero)
        watcher = Watcher(hook, is_tensor, lambda array: array, lambda old, new: new, version)
        with wrapping(model, watcher.around):
            seeds = [(output, seed) for output, seed in run() if is_tensor(output)]
        return sum(((output * adopt(seed)).sum() for output, seed in seeds), zero)

    try:
        mx.grad(product)(mx.zeros(()))
        for serial, gradient in arrived.items():
            finder.note_gradient(serial, export(gradient).values() == 0)
    except Exception:  # not every operation has a derivative
        return None
    return finder.masks()
