"""Running torch code without leaving a trace."""

from __future__ import annotations

from contextlib import ExitStack, contextmanager
from typing import Any, Iterator

import torch
from torch.nn.parameter import is_lazy

from .tensors import unmoded

# In eval mode, a larger buffer is a table or a quantised weight, and not worth a copy.
MAX_STATE = 1 << 18
AMPERE = (8, 0)  # the first GPUs with TF32


@contextmanager
def running(wide: str | None) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        if wide:
            from .upcast import in_float64  # needs a newer torch than the rest does

            stack.enter_context(in_float64(wide))
        yield


@contextmanager
def keeping_rng() -> Iterator[None]:
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with torch.random.fork_rng(devices=list(devices)):
        yield


@contextmanager
def keeping_state(model: Any) -> Iterator[None]:
    """Even under `no_grad`, a run may update statistics, count its calls or clip an embedding."""
    modules = list(model.modules())
    modes = [getattr(module, "training", None) for module in modules]
    saved = [
        (table, name, tensor, tensor.detach().clone())
        for module in modules
        for table, name, tensor in _at_risk(module)
        if tensor.layout == torch.strided and not tensor.is_meta and not is_lazy(tensor)
    ]
    try:
        yield
    finally:
        for module, mode in zip(modules, modes):
            if getattr(module, "training", None) != mode:
                module.training = mode
        with unmoded(), torch.no_grad():
            for table, name, tensor, values in saved:
                # One that changed shape is a cache, and the module has noted its new length.
                now = table[name] if name in table else None  # noqa: SIM401  (TorchScript)
                if now is not None and now.shape == values.shape:
                    if not torch.equal(tensor, values):
                        tensor.copy_(values)
                    table[name] = tensor


def _at_risk(module: Any) -> Iterator[tuple[Any, str, Any]]:
    for name, buffer in module._buffers.items():
        if buffer is not None and (module.training or _is_state(module, name, buffer)):
            yield module._buffers, name, buffer
    if vars(module).get("max_norm") and "weight" in module._parameters:
        yield module._parameters, "weight", module.weight


def _is_state(module: Any, name: str, buffer: Any) -> bool:
    cache = name in module._non_persistent_buffers_set
    return not cache and not is_lazy(buffer) and buffer.numel() <= MAX_STATE


def uses_tf32(model: Any) -> bool:
    """Whether the model's float32 products may be taken in TF32. cuDNN's are by default."""
    if not any(map(has_tf32, {weight.device for weight in model.parameters()})):
        return False
    in_cudnn = {"conv": torch.nn.modules.conv._ConvNd, "rnn": torch.nn.RNNBase}
    cudnn = torch.backends.cudnn
    return _allows_tf32(torch.backends.cuda.matmul) or any(
        cudnn.enabled and _allows_tf32(getattr(cudnn, name, cudnn))
        for name, kind in in_cudnn.items()
        if any(isinstance(module, kind) for module in model.modules())
    )


def has_tf32(device: Any) -> bool:
    return device.type == "cuda" and tuple(torch.cuda.get_device_capability(device)) >= AMPERE


def _allows_tf32(switch: Any) -> bool:
    try:
        return bool(switch.fp32_precision == "tf32")
    except AttributeError:  # before torch 2.9
        return bool(switch.allow_tf32)
