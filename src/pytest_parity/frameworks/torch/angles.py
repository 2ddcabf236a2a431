"""Notices angles that 16 bits cannot hold, which a rerun in float64 would hide."""

from __future__ import annotations

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ...numerics.tensors import HALF, roundoff
from .tensors import dtype_name

# An angle whose rounding can turn it by this many radians has lost more than its sine would.
COARSE_RADIANS = 1 / 32


class CoarseAngles(TorchFunctionMode):  # type: ignore[misc]
    largest = 0.0  # of the 16-bit angles that were too large

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in ("sin", "cos") and args and torch.is_tensor(args[0]):
            dtype = dtype_name(args[0].dtype)
            top = float(args[0].abs().max()) if dtype in HALF and args[0].numel() else 0.0
            if top * roundoff(dtype) > COARSE_RADIANS:
                self.largest = max(self.largest, top)
        return func(*args, **(kwargs or {}))
