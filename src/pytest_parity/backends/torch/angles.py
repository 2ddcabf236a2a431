"""Notices angles that 16 bits cannot hold, which a rerun in float64 would hide."""

from __future__ import annotations

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ...core.tensors import HALF, roundoff
from ...core.thresholds import COARSE_RADIANS
from .tensors import dtype_name


class CoarseAngles(TorchFunctionMode):  # type: ignore[misc]
    largest = 0.0  # of the 16-bit angles that were too large

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        angle = _largest_angle(func, args)
        if angle:
            dtype = dtype_name(args[0].dtype)
            if dtype in HALF and angle * roundoff(dtype) > COARSE_RADIANS:
                self.largest = max(self.largest, angle)
        return func(*args, **(kwargs or {}))


class RoundedAngles(TorchFunctionMode):  # type: ignore[misc]
    """In a run in float64, rounds the angles that are small enough for `dtype` to hold."""

    def __init__(self, dtype: str) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if 0 < _largest_angle(func, args) * roundoff(self._dtype) <= COARSE_RADIANS:
            args = args[0].to(getattr(torch, self._dtype)).to(args[0].dtype), *args[1:]
        return func(*args, **(kwargs or {}))


def _largest_angle(func: Any, args: Any) -> float:
    """0 unless this call takes the sine or the cosine of some floats."""
    if getattr(func, "__name__", "") not in ("sin", "cos") or not args:
        return 0.0
    angles = args[0]
    if not torch.is_tensor(angles) or not angles.is_floating_point() or not angles.numel():
        return 0.0
    return float(angles.abs().max())
