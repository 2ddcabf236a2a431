"""Conversion between torch tensors and neutral ones."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
import torch

from ...numerics.tensors import Tensor

# Our own handling of tensors must not pass through the float64 mode.
unmoded = torch._C.DisableTorchFunction


def is_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor)


def dtype_name(dtype: Any) -> str:
    return str(dtype).replace("torch.", "")


def export(value: Any) -> Tensor:
    with unmoded():
        value = value.detach()
        if value.is_quantized:
            value = value.dequantize()
        if value.layout != torch.strided:
            value = value.to_dense()
        value = value.cpu().resolve_conj().resolve_neg()
        if value.dtype == torch.bfloat16:
            return Tensor(value.view(torch.int16).numpy().view(np.uint16), "bfloat16")
        if dtype_name(value.dtype).startswith("float8"):
            value = value.float()
        return Tensor.of(value.numpy())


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
    if model is None or is_tensor(model):
        weights: Any = [] if model is None else [model]
    else:
        weights = itertools.chain(model.parameters(), model.buffers())
    with unmoded():
        device = next((w.device for w in weights if w.device.type != "meta"), "cpu")
        return borrow(tensor).to(device, copy=True, memory_format=torch.contiguous_format)


def copy(value: Any) -> Any:
    with unmoded():
        return value.detach().clone()
