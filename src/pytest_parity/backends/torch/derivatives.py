"""Backward passes through a torch model, which leave `.grad` alone: its gradients and padding."""

from __future__ import annotations

import functools
from contextlib import ExitStack
from typing import Any, Callable

import torch

from ...core.taps import Event, Tap
from ...core.tensors import Tensor
from ...errors import UsageError
from ..backward import PaddingFinder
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
    with running(upcast_from), differentiable(model), ExitStack() as undo:
        with unmoded():
            trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
            if upcast_from:
                _hold_in_float64(list(trained.values()), undo)
            arrived = _noting_arrivals(trained, undo)
        value = loss_in(loss(model, *args, **kwargs), is_tensor)
        by_name = _differentiate(value, trained)
    scalar = export(value)
    # A gradient that was not seen to arrive goes by its parameter's place, from the last.
    order = dict.fromkeys([*arrived, *reversed(by_name)])
    ordered = {name: export(by_name[name]) for name in order if name in by_name}
    return Tensor(scalar.data.reshape(()), scalar.dtype), ordered


def _hold_in_float64(parameters: list[Any], undo: ExitStack) -> None:
    """A gradient has its parameter's dtype, so upcasting the operations is not enough."""
    for parameter in parameters:
        if parameter.is_floating_point() and holds_float64(parameter.device):
            undo.callback(_hold, parameter, parameter.data)
            _hold(parameter, parameter.data.double())


def _noting_arrivals(parameters: dict[str, Any], undo: ExitStack) -> list[str]:
    """A list that the backward pass fills with the parameters' names, as it reaches them."""
    arrived: list[str] = []

    def arrive(name: str, gradient: Any) -> None:
        arrived.append(name)

    for name, parameter in parameters.items():
        handle = parameter.register_hook(functools.partial(arrive, name))
        undo.callback(handle.remove)
    return arrived


def _differentiate(loss: Any, parameters: dict[str, Any]) -> dict[str, Any]:
    """The gradient of each parameter that the loss depends on."""
    if not parameters or not loss.requires_grad:
        return {}
    with unmoded():
        results = torch.autograd.grad(loss, list(parameters.values()), allow_unused=True)
    return {name: gradient for name, gradient in zip(parameters, results) if gradient is not None}


def _hold(parameter: Any, data: Any) -> None:
    with unmoded():
        parameter.data = data


def gradient_masks(model: Any, run: Seeded) -> dict[Tap, Tensor] | None:
    finder = PaddingFinder()
    with differentiable(model), ExitStack() as stack:
        # Differentiating by one added zero reaches every activation, and spares the weights.
        zero = torch.zeros((), requires_grad=True)
        for parameter in model.parameters():
            stack.callback(parameter.requires_grad_, parameter.requires_grad)
            parameter.requires_grad_(False)
        hook = functools.partial(_join_to_zero, zero, finder)
        watcher = Watcher(hook, is_plain, lambda tensor: tensor, lambda old, new: new, version)
        stack.enter_context(wrapping(model, watcher.around))
        stack.enter_context(saving_to_disk(model))
        try:
            pull_back(run(), [zero])
        except RuntimeError:  # such as an in-place operation on a tensor that backward needs
            return None
    return finder.masks()


def _join_to_zero(zero: Any, finder: PaddingFinder, event: Event) -> dict[str, Any]:
    """Has the gradient of each new tensor noted. Returns the tensors that had to be replaced."""
    torch.set_grad_enabled(True)  # models hold frozen parts under no_grad
    joined = {}
    for slot, serial in finder.new_tensors(event):
        tensor: Any = event.tensors[slot]
        if not tensor.is_floating_point():
            continue
        # Backward skips a view, such as a Linear's result, that is then written in place.
        if tensor.grad_fn is None or (event.edge == "out" and tensor._is_view()):
            tensor = tensor + zero.to(tensor.dtype)
            joined[slot] = tensor
        # On such a view, a second Tensor.register_hook crashes the interpreter.
        note = functools.partial(_note_gradient, finder, serial, tensor.output_nr)
        _on_gradients(tensor.grad_fn, note)
    return joined


def _note_gradient(finder: PaddingFinder, serial: int, position: int, of_outputs: Any) -> None:
    gradient = of_outputs[position]
    if gradient is not None:
        finder.note_gradient(serial, (gradient == 0).cpu().numpy())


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
    outputs, cotangents = [], []
    for output, seed in seeds:
        outputs.append(output)
        cotangents.append(borrow(seed).to(output.device, output.dtype))
    results = torch.autograd.grad(outputs, wanted, cotangents, allow_unused=True)
    by_source = dict(zip(map(id, wanted), results))
    gradients = [by_source.get(id(source)) for source in sources]
    return [None if gradient is None else export(gradient) for gradient in gradients]


def _in_graph(value: Any) -> bool:
    return is_tensor(value) and bool(value.requires_grad)
