"""A Flax model's gradients, and the rows of its inner tensors that its outputs depend on."""

from __future__ import annotations

import functools
from typing import Any, Callable

import jax
import numpy as np
from jax import numpy as jnp

from ...core.taps import Event, Tap
from ...core.tensors import Tensor, kind_of
from ..backward import CallOrder, PaddingFinder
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
    trained = _trained(model)
    arrived: dict[str, Any] = {}
    order = CallOrder()

    def around(path: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        order.note_call(path)
        return function(*args, **kwargs)

    def loss_of(parameters: dict[str, Any]) -> Any:
        clone = api.clone(model)
        for name, value in parameters.items():
            api.put(clone, name, _tapped(value, functools.partial(arrived.__setitem__, name)))
        with api.wrapping(clone, around):
            return loss_in(loss(clone, *args, **kwargs), is_tensor).reshape(())

    dtype = "float64" if upcast_from else None
    with running(upcast_from), jax.disable_jit():
        parameters = {name: jnp.asarray(api.get(model, name), dtype) for name in trained}
        value, _ = jax.value_and_grad(loss_of)(parameters)
    reached = {name: path for name, path in trained.items() if name in arrived}
    return export(value), {name: export(arrived[name]) for name in order.backward(reached)}


def _trained(model: Any) -> dict[str, str]:
    """The name of each parameter, with the path of its layer."""
    trained = {}
    for layer in layers(model):
        for weight in layer.weights:
            if weight.trainable and not weight.tied_to and kind_of(weight.dtype) == "float":
                trained[weight.name] = layer.path
    return trained


def gradient_masks(model: Any, run: Seeded) -> dict[Tap, Tensor] | None:
    finder = PaddingFinder()

    def product(zero: Any) -> Any:
        """Differentiating by one added zero reaches every activation, and spares the weights."""
        hook = functools.partial(_join_to_zero, zero, finder)
        watcher = Watcher(hook, is_array, lambda array: array, lambda old, new: new)
        with flavour(model).wrapping(model, watcher.around):
            seeds = [(output, seed) for output, seed in run() if is_array(output)]
        return sum(((output * adopt(seed)).sum() for output, seed in seeds), zero)

    try:
        with eagerly():
            jax.grad(product)(jnp.zeros(()))
    except Exception:  # code that leaves JAX, or updates a variable, cannot be differentiated
        return None
    return finder.masks()


def _join_to_zero(zero: Any, finder: PaddingFinder, event: Event) -> dict[str, Any]:
    """Each new array of floats, in a form that depends on `zero` and has its gradient noted."""

    def note(serial: int, gradient: Any) -> None:
        finder.note_gradient(serial, np.asarray(gradient) == 0)

    joined = {}
    for slot, serial in finder.new_tensors(event):
        array: Any = event.tensors[slot]
        if jnp.issubdtype(array.dtype, jnp.floating):
            moved = array + zero.astype(array.dtype)
            joined[slot] = _tapped(moved, functools.partial(note, serial))
    return joined
