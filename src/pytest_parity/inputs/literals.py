"""An input as source code that a test can keep."""

from __future__ import annotations

from typing import Any

from .. import backends
from ..core.trees import leaves, map_leaves
from ..sides.inputs import Inputs

MAX_ELEMENTS = 80
WHERE = "the input is in check.inputs, and its mask in check.mask"


class _Code(str):
    def __repr__(self) -> str:
        return str(self)


def as_arguments(inputs: Inputs, mask: Any) -> str:
    """A small input of integers in full. Each side is given arrays in its own framework."""
    given = inputs.as_given()
    values = [each for each in leaves((given, mask)).values() if each is not None]
    tensors = [backends.export(each) for each in values if backends.is_tensor(each)]
    plain = len(tensors) == len(values) and not any("float" in each.dtype for each in tensors)
    if not plain or sum(each.size for each in tensors) > MAX_ELEMENTS:
        return WHERE if mask is not None else WHERE.partition(",")[0]

    def code(path: str, value: Any) -> _Code:
        tensor = backends.export(value)
        dtype = "" if tensor.dtype == "int64" else f", {tensor.dtype!r}"
        return _Code(f"np.array({tensor.values().astype(int).tolist()}{dtype})")

    masked = "" if mask is None else f", mask={map_leaves(code, mask)!r}"
    return f"to keep it as a test, give bisect inputs={map_leaves(code, given)!r}{masked}"
