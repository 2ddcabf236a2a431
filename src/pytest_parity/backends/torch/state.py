"""The settings under which torch code is run, and the random state that it may not move."""

from __future__ import annotations

from contextlib import ExitStack, contextmanager
from typing import Any, Iterator

import torch
from torch.nn.parameter import is_lazy

from .. import runs
from .autocast import noting_autocast
from .tensors import devices_of, is_inference, is_plain, unmoded
from .writes import unwatched

AMPERE = (8, 0)  # the first GPUs with TF32
# An older torch, in a worker, runs as it is: nothing can come between it and its operations.
_HAS_MODES = tuple(map(int, torch.__version__.split(".")[:2])) >= (1, 13)
_IN_CUDNN = {"conv": torch.nn.modules.conv._ConvNd, "rnn": torch.nn.RNNBase}


@contextmanager
def running(upcast_from: str | None) -> Iterator[None]:
    options, log = runs.current()
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(noting_autocast())
        if upcast_from and not _HAS_MODES:
            raise TypeError("a rerun in float64 needs torch 1.13 or later")
        if _HAS_MODES and (upcast_from or options.routes is not None):
            from .routing import Routing

            stack.enter_context(Routing(options, log))
        if upcast_from:
            from .upcast import in_float64

            stack.enter_context(in_float64(upcast_from, options, log))
        yield


@contextmanager
def keeping_rng() -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        for backend in filter(_has_started, ("cuda", "xpu")):
            module = getattr(torch, backend)
            for device in range(module.device_count()):
                stack.callback(module.set_rng_state, module.get_rng_state(device), device)
        if hasattr(torch, "mps") and torch.backends.mps.is_available():
            stack.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())
        yield


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    torch.default_generator.manual_seed(seed)
    for backend in filter(_has_started, ("cuda", "xpu")):
        getattr(torch, backend).manual_seed_all(seed)
    with ExitStack() as stack:
        if _HAS_MODES:
            from .sampling import SameDraws

            stack.enter_context(SameDraws())
        yield


def _has_started(backend: str) -> bool:
    """Asking for a device's random state would start it, which takes memory and forbids a fork."""
    module = getattr(torch, backend, None)
    is_initialized = getattr(module, "is_initialized", None)
    return is_initialized is not None and bool(is_initialized())


@contextmanager
def differentiable(model: Any) -> Iterator[None]:
    with ExitStack() as stack:
        # cuDNN takes a recurrent layer's gradient in training mode alone.
        if torch.backends.cudnn.enabled and any(map(_is_recurrent_in_eval, model.modules())):
            stack.callback(setattr, torch.backends.cudnn, "enabled", True)
            torch.backends.cudnn.enabled = False
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        _replace_inference_tensors(model, stack)
        yield


def _is_recurrent_in_eval(module: Any) -> bool:
    return _is_a(module, torch.nn.RNNBase) and not module.training


def _replace_inference_tensors(model: Any, undo: ExitStack) -> None:
    aliases: dict[int, Any] = {}  # so that tied weights stay tied
    for module in model.modules():
        for table in (module._parameters, module._buffers, vars(module)):
            for name, tensor in list(table.items()):
                if is_plain(tensor) and not is_lazy(tensor) and is_inference(tensor):
                    undo.callback(table.__setitem__, name, tensor)
                    table[name] = aliases.setdefault(id(tensor), _ordinary(tensor))


def _ordinary(tensor: Any) -> Any:
    """The memory of a tensor that was made in inference mode, in one that autograd may keep."""
    with unmoded(), unwatched():
        alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        alias.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        return torch.nn.Parameter(alias, tensor.requires_grad) if is_parameter else alias


def uses_tf32(model: Any) -> bool:
    """Whether the model's float32 products may be taken in TF32. cuDNN's are by default."""
    if not any(map(has_tf32, set(devices_of(model)))):
        return False
    switches = [torch.backends.cuda.matmul]
    cudnn = torch.backends.cudnn
    for name, kind in _IN_CUDNN.items():
        if cudnn.enabled and any(_is_a(module, kind) for module in model.modules()):
            switches.append(getattr(cudnn, name, cudnn))
    return any(map(_allows_tf32, switches))


def _allows_tf32(switch: Any) -> bool:
    if hasattr(torch.backends, "fp32_precision"):
        return bool(switch.fp32_precision == "tf32")
    # Before torch 2.9, cuDNN has one switch for all its layers.
    if switch is not torch.backends.cuda.matmul:
        switch = torch.backends.cudnn
    return bool(switch.allow_tf32)


def _is_a(module: Any, kind: type) -> bool:
    """A scripted layer keeps only the name of its class."""
    if isinstance(module, torch.jit.ScriptModule):
        original = getattr(torch.nn, getattr(module, "original_name", ""), object)
        return issubclass(original, kind)
    return issubclass(type(module), kind)


def has_tf32(device: Any) -> bool:
    return device.type == "cuda" and tuple(torch.cuda.get_device_capability(device)) >= AMPERE
