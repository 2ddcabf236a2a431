"""A torch model's loss and gradients, taken without touching `.grad`."""

from __future__ import annotations

import functools
from contextlib import ExitStack
from typing import Any, Callable

import torch

from ...core.tensors import Tensor
from ..losses import loss_in
from ..protocol import Gradients
from .state import differentiable, running
from .tensors import export, holds_float64, is_tensor, unmoded


def gradients(
    model: Any, loss: Callable[..., Any], args: Any, kwargs: Any, upcast_from: str | None
) -> Gradients:
    arrived: dict[str, None] = {}

    def arrive(name: str, gradient: Any) -> None:
        arrived[name] = None

    with ExitStack() as stack:
        stack.enter_context(running(upcast_from))
        stack.enter_context(differentiable(model))
        with unmoded():
            trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
            for name, parameter in trained.items():
                # A gradient has its parameter's dtype, so upcasting operations is not enough.
                if (
                    upcast_from
                    and parameter.is_floating_point()
                    and holds_float64(parameter.device)
                ):
                    stack.callback(_hold, parameter, parameter.data)
                    _hold(parameter, parameter.data.double())
                stack.callback(parameter.register_hook(functools.partial(arrive, name)).remove)
        value = loss_in(loss(model, *args, **kwargs), is_tensor)
        found = {}
        if trained and value.requires_grad:
            with unmoded():
                each = torch.autograd.grad(value, list(trained.values()), allow_unused=True)
            found = {name: g for name, g in zip(trained, each) if g is not None}
    scalar = export(value)
    order = [name for name in {**arrived, **dict.fromkeys(reversed(found))} if name in found]
    return Tensor(scalar.data.reshape(()), scalar.dtype), {n: export(found[n]) for n in order}


def _hold(parameter: Any, data: Any) -> None:
    with unmoded():
        parameter.data = data
