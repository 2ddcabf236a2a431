"""Seeded draws that do not depend on the dtype or the device that they are made for."""

from __future__ import annotations

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

DRAWS = frozenset("rand randn rand_like randn_like normal normal_ uniform_ exponential_".split())  # noqa: SIM905
CHOICES = frozenset(["bernoulli", "multinomial"])


class SameDraws(TorchFunctionMode):  # type: ignore[misc]
    """One seed gives other numbers in float64 or bfloat16, or on a GPU, so all are float32's."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name not in DRAWS | CHOICES or kwargs.get("out") is not None:
            return func(*args, **kwargs)
        given = [each for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor)]
        dtype = kwargs.get("dtype") or (given[0].dtype if given else torch.get_default_dtype())
        if not dtype.is_floating_point:
            return func(*args, **kwargs)
        device = kwargs.get("device") or (given[0].device if given else torch.empty(0).device)
        where = getattr(kwargs.get("generator"), "device", "cpu")

        def single(value: Any) -> Any:
            return value.to(where, torch.float32) if isinstance(value, torch.Tensor) else value

        keywords = {key: single(value) for key, value in kwargs.items()}
        if not given or name.endswith("_like"):
            keywords.update(dtype=torch.float32, device=where)
        drawn = func(*map(single, args), **keywords)
        if name.endswith("_"):
            return args[0].copy_(drawn)
        return drawn.to(device, dtype if drawn.is_floating_point() else drawn.dtype)
