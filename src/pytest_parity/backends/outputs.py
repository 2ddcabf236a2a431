"""What a model returned, flattened to named values that can be paired with another model's."""

from __future__ import annotations

from typing import Any

import numpy as np

from .. import backends
from ..core.trees import child_path, children, descend, leaves

_NUMBERS = (bool, int, float)
# The key that stands for a value which nothing can compare. Its type's name goes with it.
OPAQUE = "<opaque>"


def values_in(output: Any, path: str = "", parents: tuple[int, ...] = ()) -> dict[str, Any]:
    """Tensors, and plain values. A table of numbers becomes an array, so that it can be masked."""
    if backends.is_tensor(output):
        return {path: output}
    if output is None or type(output).__name__.endswith("Cache"):  # decoding judges a cache
        return {}
    items = children(output)
    if items is None or isinstance(output, (list, tuple)):
        plain = list(leaves(output).values())
        if all(isinstance(each, (*_NUMBERS, str, bytes)) for each in plain):
            return {path: _as_array(output, plain)}
    if items is None:
        return {path: {OPAQUE: type(output).__name__}}
    found: dict[str, Any] = {}
    for key, item in items.items():
        found.update(values_in(item, child_path(path, key), descend(output, path, parents)))
    return found


def opaque_type(value: Any) -> str | None:
    return value.get(OPAQUE) if isinstance(value, dict) else None


def _as_array(output: Any, plain: list[Any]) -> Any:
    if not plain or not all(isinstance(each, _NUMBERS) for each in plain):
        return output
    try:
        array = np.array(output)
    except ValueError:  # its rows have several lengths
        return output
    return output if array.dtype == object else array
