"""The settings under which torch code is run, and the random state that it may not move."""

from __future__ import annotations

from contextlib import ExitStack, contextmanager
from typing import Any, Iterator

import torch
from torch.nn.parameter import is_lazy

from .. import runs
from .tensors import dtype_name, is_plain, unmoded
from .writes import unwatched

AMPERE = (8, 0)  # the first GPUs with TF32
_enter_autocast = torch.autocast.__enter__


@contextmanager
def running(wide: str | None) -> Iterator[None]:
    options, log = runs.current()
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(_noting_autocast())
        # These need a newer torch than the rest does.
        if wide or options.routes is not None:
            from .routing import Routing

            stack.enter_context(Routing(options, log))
        if wide:
            from .upcast import in_float64

            stack.enter_context(in_float64(wide, options, log))
        yield


@contextmanager
def _noting_autocast() -> Iterator[None]:
    """The outputs need not show it: autocast leaves a last norm or softmax in float32."""
    for dtype in _autocasts():
        runs.current().log.note_autocast(dtype_name(dtype))
    before, torch.autocast.__enter__ = torch.autocast.__enter__, _entering_autocast
    try:
        yield
    finally:
        torch.autocast.__enter__ = before


def _entering_autocast(self: Any) -> Any:
    entered = _enter_autocast(self)
    if self._enabled:
        runs.current().log.note_autocast(dtype_name(self.fast_dtype))
    return entered


def _autocasts() -> list[Any]:
    """The dtypes of the autocast blocks that the check itself was called in."""
    if hasattr(torch, "get_autocast_dtype"):
        devices = filter(torch.is_autocast_enabled, ("cpu", "cuda", "xpu"))
        return [torch.get_autocast_dtype(device) for device in devices]
    on = {  # before torch 2.4
        torch.get_autocast_cpu_dtype(): torch.is_autocast_cpu_enabled(),
        torch.get_autocast_gpu_dtype(): torch.is_autocast_enabled(),
    }
    return [dtype for dtype, enabled in on.items() if enabled]


@contextmanager
def keeping_rng() -> Iterator[None]:
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with torch.random.fork_rng(devices=list(devices)):
        yield


@contextmanager
def differentiable(model: Any) -> Iterator[None]:
    """cuDNN takes a recurrent layer's gradient in training mode alone."""
    recurrent = any(isinstance(m, torch.nn.RNNBase) and not m.training for m in model.modules())
    before = torch.backends.cudnn.enabled
    with ExitStack() as stack:
        if recurrent and before:
            stack.callback(setattr, torch.backends.cudnn, "enabled", before)
            torch.backends.cudnn.enabled = False
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        aliases: dict[int, Any] = {}  # so that tied weights stay tied
        for table in (t for m in model.modules() for t in (m._parameters, m._buffers, vars(m))):
            for name, tensor in list(table.items()):
                if is_plain(tensor) and not is_lazy(tensor) and tensor.is_inference():
                    stack.callback(table.__setitem__, name, tensor)
                    table[name] = aliases.setdefault(id(tensor), _ordinary(tensor))
        yield


def _ordinary(tensor: Any) -> Any:
    """The memory of a tensor that was made in inference mode, in one that autograd may keep."""
    with unmoded(), unwatched():
        alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        alias.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        return torch.nn.Parameter(alias, tensor.requires_grad) if is_parameter else alias


def uses_tf32(model: Any) -> bool:
    """Whether the model's float32 products may be taken in TF32. cuDNN's are by default."""
    if not any(map(has_tf32, {weight.device for weight in model.parameters()})):
        return False
    in_cudnn = {"conv": torch.nn.modules.conv._ConvNd, "rnn": torch.nn.RNNBase}
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    used = [n for n, kind in in_cudnn.items() if any(isinstance(m, kind) for m in model.modules())]
    used *= bool(cudnn.enabled)
    if not hasattr(torch.backends, "fp32_precision"):  # before torch 2.9
        return bool(matmul.allow_tf32 or (used and cudnn.allow_tf32))
    switches = [matmul, *(getattr(cudnn, name) for name in used)]
    return any(switch.fp32_precision == "tf32" for switch in switches)


def has_tf32(device: Any) -> bool:
    return device.type == "cuda" and tuple(torch.cuda.get_device_capability(device)) >= AMPERE
