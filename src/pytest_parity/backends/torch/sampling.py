"""Seeded draws that do not depend on the dtype or the device that they are made for."""

from __future__ import annotations

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

DRAWS = frozenset("rand randn rand_like randn_like normal normal_ uniform_ exponential_".split())  # noqa: SIM905
CHOICES = frozenset(["bernoulli", "multinomial"])
# One seed gives these the same numbers whatever the model's dtype.
INTEGER_DRAWS = frozenset(["randint", "randint_like", "randperm", "random_"])


class SameDraws(TorchFunctionMode):  # type: ignore[misc]
    """One seed gives other numbers in float64 or bfloat16, or on a GPU, so all are float32's."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name not in DRAWS | CHOICES or kwargs.get("out") is not None:
            return func(*args, **kwargs)
        template = _first_tensor([*args, *kwargs.values()])
        dtype, device = _asked_for(template, kwargs)
        if not dtype.is_floating_point:
            return func(*args, **kwargs)
        takes_a_dtype = template is None or name.endswith("_like")
        drawn = _drawn_in_float32(func, args, kwargs, takes_a_dtype)
        if name.endswith("_"):
            return args[0].copy_(drawn)
        if not drawn.is_floating_point():  # the indices that `multinomial` chose
            return drawn.to(device, drawn.dtype)
        return drawn.to(device, dtype)


def _first_tensor(values: list[Any]) -> Any:
    return next((value for value in values if isinstance(value, torch.Tensor)), None)


def _asked_for(template: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """The dtype and the device of a draw: its keywords', else its tensor's, else the default."""
    if template is None:
        dtype = kwargs.get("dtype") or torch.get_default_dtype()
        return dtype, kwargs.get("device") or torch.empty(0).device
    return kwargs.get("dtype") or template.dtype, kwargs.get("device") or template.device


def _drawn_in_float32(func: Any, args: Any, kwargs: dict[str, Any], takes_a_dtype: bool) -> Any:
    """On the CPU, unless the call has a generator of its own elsewhere."""
    device = getattr(kwargs.get("generator"), "device", "cpu")

    def in_float32(value: Any) -> Any:
        return value.to(device, torch.float32) if isinstance(value, torch.Tensor) else value

    keywords = {key: in_float32(value) for key, value in kwargs.items()}
    if takes_a_dtype:
        keywords.update(dtype=torch.float32, device=device)
    return func(*map(in_float32, args), **keywords)
