"""What a model returned, flattened to named values that can be paired with another model's."""

from __future__ import annotations

from typing import Any

import numpy as np

from .. import backends
from ..core.trees import child_path, children, descend, leaves

_NUMBERS = (bool, int, float)
_PLAIN = (*_NUMBERS, str, bytes)
# The key that stands for a value which nothing can compare. Its type's name goes with it.
OPAQUE = "<opaque>"


def values_in(output: Any, path: str = "", parents: tuple[int, ...] = ()) -> dict[str, Any]:
    """Tensors, and plain values. A table of numbers becomes an array, so that it can be masked."""
    if backends.is_tensor(output):
        return {path: output}
    if output is None or type(output).__name__.endswith("Cache"):  # decoding judges a cache
        return {}
    items = children(output)
    has_named_fields = items is not None and not isinstance(output, (list, tuple))
    if not has_named_fields:
        elements = list(leaves(output).values())
        if _are_all(elements, _PLAIN):
            return {path: _as_array(output, elements)}
    if items is None:
        return {path: {OPAQUE: type(output).__name__}}
    values: dict[str, Any] = {}
    for key, item in items.items():
        values.update(values_in(item, child_path(path, key), descend(output, path, parents)))
    return values


def opaque_type(value: Any) -> str | None:
    return value.get(OPAQUE) if isinstance(value, dict) else None


def _are_all(elements: list[Any], types: tuple[type, ...]) -> bool:
    return all(isinstance(element, types) for element in elements)


def _as_array(output: Any, elements: list[Any]) -> Any:
    """If it is a number or a table of them. Anything else stays as it is."""
    if not elements or not _are_all(elements, _NUMBERS):
        return output
    try:
        array = np.array(output)
    except ValueError:  # its rows have several lengths
        return output
    return output if array.dtype == object else array
