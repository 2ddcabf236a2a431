"""Conversion between torch tensors and neutral ones."""

from __future__ import annotations

import itertools
import math
from functools import cached_property
from typing import Any, ContextManager, Iterator

import numpy as np
import torch

from ...core.tensors import SINGLE_OR_LESS, Array, ArrayLibrary, Resident, Tensor
from ...errors import UsageError

# Our own handling of tensors must not pass through the float64 mode.
unmoded = torch._C.DisableTorchFunction


def is_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor)


def dtype_name(dtype: Any) -> str:
    return str(dtype).replace("torch.", "")


def on_accelerator(value: Any) -> bool:
    return value.device.type not in ("cpu", "meta")


def is_plain(value: Any) -> bool:
    if not isinstance(value, torch.Tensor):
        return False
    with unmoded():
        special = getattr(value, "is_nested", False) or value.is_quantized or value.is_meta
        return value.layout == torch.strided and not special


def storage_of(tensor: Any) -> int:
    with unmoded():
        storage = getattr(tensor, "untyped_storage", tensor.storage)()
        return int(storage.data_ptr())


def is_inference(tensor: Any) -> bool:
    """Whether it was made in inference mode. Before torch 1.10 there is no telling."""
    return hasattr(tensor, "is_inference") and bool(tensor.is_inference())


def version(tensor: Any) -> int:
    with unmoded():
        return 0 if is_inference(tensor) else int(tensor._version)


def writing(tensor: Any) -> ContextManager[None]:
    """A tensor that was made in inference mode can be written to only there."""
    mode: ContextManager[None] = torch.inference_mode() if is_inference(tensor) else torch.no_grad()
    return mode


def holds_float64(device: Any) -> bool:
    try:
        with unmoded():
            torch.zeros(1, dtype=torch.float64, device="cpu").to(device)
    except TypeError:  # as MPS raises
        return False
    return True


def fitted(tensor: Any, device: Any) -> Any:
    """A host tensor in a dtype that the device has."""
    return tensor.float() if tensor.dtype == torch.float64 and not holds_float64(device) else tensor


def export(value: Any) -> Tensor:
    with unmoded():
        if value.is_meta:
            raise UsageError("a tensor on the meta device has no values; load the model's weights")
        value = value.detach()
        if hasattr(value, "full_tensor"):  # a DTensor, which every rank must then ask for
            value = value.full_tensor()
        if getattr(value, "is_nested", False):
            value = torch.nested.to_padded_tensor(value, 0.0)
        if value.is_quantized:
            value = value.dequantize()
        if value.layout != torch.strided:
            value = value.to_dense()
        if on_accelerator(value) and dtype_name(value.dtype) in ("float64", *SINGLE_OR_LESS):
            return _TorchResident(value)
        return _to_host(value)


def _to_host(value: Any) -> Tensor:
    with unmoded():
        value = value.cpu()
        if hasattr(value, "resolve_conj"):  # from torch 1.10
            value = value.resolve_conj().resolve_neg()
        if value.dtype == torch.bfloat16:
            return Tensor(value.view(torch.int16).numpy().view(np.uint16), "bfloat16")
        if dtype_name(value.dtype).startswith("float8"):
            value = value.float()
        return Tensor.of(value.numpy())


class _TorchResident(Resident):
    arithmetic = ArrayLibrary(
        torch,
        total=lambda values: float(values.sum()),
        squares=lambda rows: (rows * rows).sum(1),
        fetch=lambda values: _to_host(values).data,
        send=lambda values, beside: torch.tensor(values, device=beside.device),
    )
    _native: Any

    def __init__(self, native: Any) -> None:
        vars(self).update(_native=native, dtype=dtype_name(native.dtype))  # the class is frozen

    @cached_property
    def data(self) -> Array:
        return _to_host(self._native).data

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._native.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def beside(self, other: Resident) -> bool:
        return isinstance(other, _TorchResident) and other._native.device == self._native.device

    def flat(self, dtype: str) -> Any:
        return self._native.reshape(-1).to(getattr(torch, dtype))

    def copy(self) -> Tensor:
        return _to_host(self._native).copy()

    def part(self, index: tuple[slice, ...]) -> Tensor:
        return _TorchResident(self._native[index])

    def take(self, flat: Array) -> Tensor:
        # By an index on each axis: not every device has `take`, and flattening may copy it all.
        native = torch.atleast_1d(self._native)
        by_axis = np.unravel_index(flat, tuple(native.shape))
        index = tuple(torch.tensor(positions, device=native.device) for positions in by_axis)
        return _to_host(native[index])

    def rows(self, mask: Array) -> Tensor:
        return _TorchResident(self._native[torch.tensor(mask, device=self._native.device)])


def borrow(tensor: Tensor) -> Any:
    """A torch tensor that may share the neutral one's memory."""
    data = tensor.data
    if not data.flags.writeable or min(data.strides, default=0) < 0 or not data.dtype.isnative:
        data = data.astype(data.dtype.newbyteorder("="), order="C")
    with unmoded():
        if tensor.dtype == "bfloat16":
            return torch.from_numpy(data.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(data)


def adopt(tensor: Tensor, model: Any = None) -> Any:
    if tensor.data.dtype.kind not in "biufc":  # torch has no strings or dates
        return tensor.data.copy()
    with unmoded():
        device = next((device for device in devices_of(model) if device.type != "meta"), "cpu")
        values = fitted(borrow(tensor), device)
        return values.to(device, copy=True, memory_format=torch.contiguous_format)


def devices_of(model: Any) -> Iterator[Any]:
    """Of a tensor or of a model's weights. First, where accelerate brings offloaded ones."""
    if model is None:
        return
    if is_tensor(model):
        yield model.device
        return
    for module in model.modules():
        for hook in accelerate_hooks(module):
            device = getattr(hook, "execution_device", None)
            if device is not None:
                yield torch.device(device)
    for weight in itertools.chain(model.parameters(), model.buffers()):
        yield weight.device


def accelerate_hooks(module: Any) -> list[Any]:
    """It keeps one hook on a module, which may be a chain of several."""
    hook = vars(module).get("_hf_hook")
    return [] if hook is None else list(getattr(hook, "hooks", [hook]))


def copy(value: Any) -> Any:
    with unmoded():
        return value.detach().clone()


def held(model: Any) -> Iterator[Any]:
    """Its weights, and every other attribute of its modules."""
    attributes = (value for module in model.modules() for value in vars(module).values())
    return itertools.chain(model.parameters(), model.buffers(), attributes)
