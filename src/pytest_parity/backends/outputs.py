"""What a model returned, flattened to named values that can be paired with another model's."""

from __future__ import annotations

from typing import Any

import numpy as np

from .. import backends
from ..core.trees import child_path, children, descend, leaves

_NUMBERS = (bool, int, float)
_PLAIN = (*_NUMBERS, str, bytes)
# A value that cannot be compared is replaced by `{OPAQUE: the name of its type}`.
OPAQUE = "<opaque>"


def values_in(output: Any, path: str = "", parents: tuple[int, ...] = ()) -> dict[str, Any]:
    """Each tensor and plain value in the output, by its path.

    A list of plain values stays whole, under one path. If it is a table of numbers, it becomes an
    array, so that it can be masked. `parents` has the ids of the containers above, to find a cycle.
    """
    if backends.is_tensor(output):
        return {path: output}
    is_cache = type(output).__name__.endswith("Cache")  # left to the check of decoding
    if output is None or is_cache:
        return {}
    items = children(output)
    has_named_fields = items is not None and not isinstance(output, (list, tuple))
    if not has_named_fields:
        elements = list(leaves(output).values())
        if _are_all(elements, _PLAIN):
            return {path: _as_array_if_numeric(output, elements)}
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


def _as_array_if_numeric(output: Any, elements: list[Any]) -> Any:
    """A number, or a table of numbers, becomes an array. Anything else stays as it is."""
    if not elements or not _are_all(elements, _NUMBERS):
        return output
    try:
        array = np.array(output)
    except ValueError:  # its rows have several lengths
        return output
    return output if array.dtype == object else array
