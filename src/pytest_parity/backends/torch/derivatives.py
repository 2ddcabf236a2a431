"""Backward passes through a torch model, which leave `.grad` alone: its gradients and padding."""

from __future__ import annotations

import functools
from contextlib import ExitStack
from typing import Any, Callable

import torch

from ...core.taps import Calls, Event, Tap, rows_that_count
from ...core.tensors import Tensor
from ...errors import UsageError
from ..losses import loss_in
from ..protocol import Gradients, Seeded
from ..watcher import Watcher
from .hooks import wrapping
from .saving import saving_to_disk
from .state import differentiable, running
from .tensors import borrow, export, holds_float64, is_plain, is_tensor, unmoded, version


def gradients(
    model: Any, loss: Callable[..., Any], args: Any, kwargs: Any, upcast_from: str | None
) -> Gradients:
    if any(weight.is_meta for weight in model.parameters()):
        raise UsageError(
            "an offloaded weight has no gradient; load the model with no device_map, and with "
            "layers= if it is too large"
        )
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


def gradient_masks(model: Any, run: Seeded) -> dict[Tap, Tensor] | None:
    calls = Calls()
    serials: dict[Tap, int] = {}
    watched: set[int] = set()
    live: dict[int, Tensor | None] = {}

    def note(serial: int, position: int, gradients: Any) -> None:
        if gradients[position] is not None:
            live[serial] = rows_that_count((gradients[position] == 0).cpu().numpy())

    def hook(event: Event) -> dict[str, Any]:
        torch.set_grad_enabled(True)  # models hold frozen parts under no_grad
        joined = {}
        for slot, tap in calls.taps(event).items():
            tensor: Any = event.tensors[slot]
            serial = serials[tap] = event.serials[slot]
            if serial not in watched and tensor.is_floating_point():
                watched.add(serial)
                # Backward skips a view, such as a Linear's result, that is then written in place.
                if tensor.grad_fn is None or (event.edge == "out" and tensor._is_view()):
                    tensor = joined[slot] = tensor + zero.to(tensor.dtype)
                # On such a view, a second Tensor.register_hook crashes the interpreter.
                _on_gradients(tensor.grad_fn, functools.partial(note, serial, tensor.output_nr))
        return joined

    watcher = Watcher(hook, is_plain, lambda tensor: tensor, lambda old, new: new, version)
    with ExitStack() as stack:
        stack.enter_context(differentiable(model))
        # Differentiating by one added zero reaches every activation, and spares the weights.
        zero = torch.zeros((), requires_grad=True)
        for parameter in model.parameters():
            stack.callback(parameter.requires_grad_, parameter.requires_grad)
            parameter.requires_grad_(False)
        stack.enter_context(wrapping(model, watcher.around))
        stack.enter_context(saving_to_disk(model))
        try:
            pull_back(run(), [zero])
        except RuntimeError:  # such as an in-place operation on a tensor that backward needs
            return None
    masks = {tap: live.get(serial) for tap, serial in serials.items()}
    return {s: mask for s, mask in masks.items() if mask is not None} if live else None


def _on_gradients(node: Any, note: Callable[[Any], None]) -> None:
    """Call `note` with the gradients of a node's outputs."""
    if hasattr(node, "register_prehook"):  # from torch 1.13
        node.register_prehook(note)
    else:
        node.register_hook(lambda of_inputs, of_outputs: note(of_outputs))


def watch(tensor: Any) -> Any:
    """A copy through which `pull_back` can reach `tensor`."""
    if not tensor.is_floating_point():
        return tensor
    torch.set_grad_enabled(True)
    return tensor.requires_grad_().clone()


def pull_back(seeds: list[tuple[Any, Tensor]], sources: list[Any]) -> list[Tensor | None]:
    seeds = [(output, seed) for output, seed in seeds if _in_graph(output)]
    wanted = [source for source in sources if _in_graph(source)]
    if not seeds or not wanted:
        return [None] * len(sources)
    outputs = [output for output, _ in seeds]
    cotangents = [borrow(seed).to(output.device, output.dtype) for output, seed in seeds]
    found = torch.autograd.grad(outputs, wanted, cotangents, allow_unused=True)
    by_source = {id(source): export(g) for source, g in zip(wanted, found) if g is not None}
    return [by_source.get(id(source)) for source in sources]


def _in_graph(value: Any) -> bool:
    return is_tensor(value) and bool(value.requires_grad)
