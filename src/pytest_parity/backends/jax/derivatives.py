"""A Flax model's gradients, and the rows of its inner tensors that its outputs depend on."""

from __future__ import annotations

import functools
from typing import Any, Callable

import jax
import numpy as np
from jax import numpy as jnp

from ...core.taps import Calls, Event, Tap, rows_that_count
from ...core.tensors import Tensor, kind_of
from ..losses import loss_in
from ..protocol import Gradients, Seeded
from ..watcher import Watcher
from .eager import eagerly
from .structure import flavour, layers
from .tensors import adopt, export, is_array, is_tensor
from .upcast import running


def _tapped(value: Any, note: Callable[[Any], None]) -> Any:
    """`value`, with `note` called on its gradient. JAX itself gives zeros where there is none."""

    def backward(residual: None, gradient: Any) -> tuple[Any]:
        if not isinstance(gradient, jax.custom_derivatives.SymbolicZero):
            note(gradient)
        return (gradient,)

    tap = jax.custom_vjp(lambda x: x)
    tap.defvjp(lambda x: (x.value, None), backward, symbolic_zeros=True)
    return tap(value)


def gradients(
    model: Any, loss: Callable[..., Any], args: Any, kwargs: Any, upcast_from: str | None
) -> Gradients:
    api = flavour(model)
    trained = {
        weight.name: layer.path
        for layer in layers(model)
        for weight in layer.weights
        if weight.trainable and not weight.tied_to and kind_of(weight.dtype) == "float"
    }
    found: dict[str, Any] = {}
    entered: dict[str, int] = {}

    def around(path: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        entered.setdefault(path, len(entered))
        return function(*args, **kwargs)

    def of(parameters: dict[str, Any]) -> Any:
        clone = api.clone(model)
        for name, value in parameters.items():
            api.put(clone, name, _tapped(value, functools.partial(found.__setitem__, name)))
        with api.wrapping(clone, around):
            return loss_in(loss(clone, *args, **kwargs), is_tensor).reshape(())

    with running(upcast_from), jax.disable_jit():
        held = {
            name: jnp.asarray(api.get(model, name), "float64" if upcast_from else None)
            for name in trained
        }
        value, _ = jax.value_and_grad(of)(held)

    def lateness(name: str) -> int:
        path = trained[name]
        while path and path not in entered:
            path = path.rpartition(".")[0]
        return -entered.get(path, 0)

    order = sorted((name for name in trained if name in found), key=lateness)
    return export(value), {name: export(found[name]) for name in order}


def gradient_masks(model: Any, run: Seeded) -> dict[Tap, Tensor] | None:
    calls = Calls()
    serials: dict[Tap, int] = {}
    live: dict[int, Tensor | None] = {}
    tapped: set[int] = set()

    def note(serial: int, gradient: Any) -> None:
        live[serial] = rows_that_count(np.asarray(gradient) == 0)

    def product(zero: Any) -> Any:
        """Differentiating by one added zero reaches every activation, and spares the weights."""

        def hook(event: Event) -> dict[str, Any]:
            joined = {}
            for slot, tap in calls.taps(event).items():
                array: Any = event.tensors[slot]
                serial = serials[tap] = event.serials[slot]
                if serial not in tapped and jnp.issubdtype(array.dtype, jnp.floating):
                    tapped.add(serial)
                    moved = array + zero.astype(array.dtype)
                    joined[slot] = _tapped(moved, functools.partial(note, serial))
            return joined

        watcher = Watcher(hook, is_array, lambda array: array, lambda old, new: new)
        with flavour(model).wrapping(model, watcher.around):
            seeds = [(output, seed) for output, seed in run() if is_array(output)]
        return sum(((output * adopt(seed)).sum() for output, seed in seeds), zero)

    try:
        with eagerly():
            jax.grad(product)(jnp.zeros(()))
    except Exception:  # code that leaves JAX, or updates a variable, cannot be differentiated
        return None
    masks = {tap: live.get(serial) for tap, serial in serials.items()}
    return {s: mask for s, mask in masks.items() if mask is not None} if live else None
