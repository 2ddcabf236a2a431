"""What every adapter asks of a layer object: its settings, its source, a passing patch."""

from __future__ import annotations

import inspect
from collections import Counter
from contextlib import contextmanager
from typing import Any, Iterable, Iterator

import numpy as np

# Longer sequences are data, not settings.
MAX_SETTING_LENGTH = 8


def settings_of(attributes: dict[str, Any]) -> dict[str, Any]:
    """The attributes that are plain numbers, strings or flags, or short tuples of them."""
    settings = {}
    for name, value in attributes.items():
        if isinstance(value, (np.floating, np.integer)):
            value = value.item()
        if isinstance(value, (tuple, list)):
            if 0 < len(value) <= MAX_SETTING_LENGTH and all(map(_is_plain, value)):
                settings[name] = tuple(value)
        elif _is_plain(value):
            settings[name] = value
    return settings


def _is_plain(value: Any) -> bool:
    return type(value) in (bool, int, float, str)


def source_of(function: Any) -> str | None:
    function = getattr(function, "__func__", function)
    if not function:
        return None
    code = getattr(inspect.unwrap(function), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else None


def commonest(sizes: Iterable[tuple[str, int]]) -> str | None:
    """The dtype that holds the most elements."""
    totals: Counter[str] = Counter()
    for dtype, size in sizes:
        totals[dtype] += size
    return totals.most_common(1)[0][0] if totals else None


@contextmanager
def patched(instance: Any, name: str, value: Any) -> Iterator[None]:
    """Shadow an attribute on one instance, behind the back of its `__setattr__`."""
    attributes = vars(instance)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        attributes.pop(name, None)
        attributes.update(before)
