"""Results as strict JSON data, and back."""

from __future__ import annotations

import dataclasses
import math
import types
import typing
from functools import cache
from typing import Any

from ..results import Check
from .terminal import render

_hints = cache(typing.get_type_hints)
_NON_FINITE = ("nan", "inf", "-inf")


def to_data(value: Any) -> Any:
    """The outputs themselves are left out. A float that JSON lacks is "nan", "inf" or "-inf"."""
    if dataclasses.is_dataclass(value):
        kept = [field.name for field in dataclasses.fields(value) if field.compare]
        return {name: to_data(getattr(value, name)) for name in kept}
    if isinstance(value, (tuple, list)):
        return [to_data(item) for item in value]
    value = value.item() if hasattr(value, "item") else value
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def check_from(data: dict[str, Any]) -> Check:
    check: Check = _build(Check, data)
    return dataclasses.replace(check, _render=render)


def _build(kind: Any, data: Any) -> Any:
    union = typing.get_origin(kind) in (typing.Union, types.UnionType)
    options = typing.get_args(kind) if union else (kind,)
    if isinstance(data, dict):
        cls: Any = next(option for option in options if dataclasses.is_dataclass(option))
        hints = _hints(cls)
        return cls(**{k: _build(hints[k], v) for k, v in data.items() if k in hints})
    if isinstance(data, list):
        item = next(typing.get_args(o)[0] for o in options if typing.get_origin(o) is tuple)
        return tuple(_build(item, each) for each in data)
    return float(data) if float in options and data in _NON_FINITE else data
