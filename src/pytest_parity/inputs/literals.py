"""An input as source code that a test can keep."""

from __future__ import annotations

from typing import Any

from .. import backends
from ..core.trees import leaves, map_leaves
from ..sides.inputs import Inputs

MAX_ELEMENTS = 80


class _Verbatim(str):
    """Text that the `repr` of its container shows with no quotes."""

    def __repr__(self) -> str:
        return str(self)


def as_arguments(inputs: Inputs, mask: Any) -> str:
    """A line for the report: the input as code if it is a few integers, or else where to find it.

    The code has numpy arrays, since a check gives each side those in its own framework.
    """
    given = inputs.as_given()
    if not _can_be_written_out((given, mask)):
        where = "the input is in check.inputs"
        return where if mask is None else f"{where}, and its mask in check.mask"
    arguments = f"inputs={map_leaves(_as_code, given)!r}"
    if mask is not None:
        arguments += f", mask={map_leaves(_as_code, mask)!r}"
    return f"to keep it as a test, give bisect {arguments}"


def _can_be_written_out(tree: Any) -> bool:
    values = [leaf for leaf in leaves(tree).values() if leaf is not None]
    if not all(map(backends.is_tensor, values)):
        return False
    tensors = [backends.export(value) for value in values]
    has_floats = any("float" in tensor.dtype for tensor in tensors)
    return not has_floats and sum(tensor.size for tensor in tensors) <= MAX_ELEMENTS


def _as_code(path: str, value: Any) -> _Verbatim | None:
    if value is None:
        return None
    tensor = backends.export(value)
    dtype = "" if tensor.dtype == "int64" else f", {tensor.dtype!r}"
    return _Verbatim(f"np.array({tensor.values().astype(int).tolist()}{dtype})")
