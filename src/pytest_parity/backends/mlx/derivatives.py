"""An MLX model's gradients, and the rows of its inner tensors that its outputs depend on."""

from __future__ import annotations

import functools
from typing import Any, Callable

import mlx.core as mx

from ...core.taps import Calls, Event, Tap, rows_that_count
from ...core.tensors import Tensor, kind_of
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
    places = every_array(model)
    weights = [w for layer in layers(model) for w in layer.weights if w.trainable]
    weights = [weight for weight in weights if kind_of(weight.dtype) == "float"]
    held = {weight.first_name: places[weight.name].value for weight in weights}
    found: dict[str, Any] = {}  # in the order in which the gradients arrive

    def of(parameters: dict[str, Any]) -> Any:
        tapped = {
            n: _tapped(v, functools.partial(found.__setitem__, n)) for n, v in parameters.items()
        }
        for weight in weights:
            place = places[weight.name]
            place.holder[place.key] = tapped[weight.first_name]
        return loss_in(loss(model, *args, **kwargs), is_tensor).reshape(())

    with keeping_state(model), running(upcast_from):
        given = {name: widened(each) for name, each in held.items()} if upcast_from else held
        value, _ = mx.value_and_grad(of)(given)
        return export(value), {name: export(gradient) for name, gradient in found.items()}


def gradient_masks(model: Any, run: Seeded) -> dict[Tap, Tensor] | None:
    calls = Calls()
    serials: dict[Tap, int] = {}
    arrived: dict[int, Any] = {}
    tapped: set[int] = set()

    def product(zero: Any) -> Any:
        """Differentiating by one added zero reaches every activation, and spares the weights."""

        def hook(event: Event) -> dict[str, Any]:
            joined = {}
            for slot, tap in calls.taps(event).items():
                array: Any = event.tensors[slot]
                serial = serials[tap] = event.serials[slot]
                if serial not in tapped and mx.issubdtype(array.dtype, mx.floating):
                    tapped.add(serial)
                    note = functools.partial(arrived.__setitem__, serial)
                    joined[slot] = _tapped(array + zero.astype(array.dtype), note)
            return joined

        watcher = Watcher(hook, is_tensor, lambda array: array, lambda old, new: new, version)
        with wrapping(model, watcher.around):
            seeds = [(output, seed) for output, seed in run() if is_tensor(output)]
        return sum(((output * adopt(seed)).sum() for output, seed in seeds), zero)

    try:
        mx.grad(product)(mx.zeros(()))
        live = {n: rows_that_count(export(each).values() == 0) for n, each in arrived.items()}
    except Exception:  # not every operation has a derivative
        return None
    masks = {tap: live.get(serial) for tap, serial in serials.items()}
    return {tap: mask for tap, mask in masks.items() if mask is not None} if live else None
