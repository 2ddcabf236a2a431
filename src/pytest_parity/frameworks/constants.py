"""Works out the parts of a forward pass that need no tensor: flags, counts, lists of layers."""

from __future__ import annotations

import operator
from typing import Any, Callable

# No model has more layers in one list; a longer loop is over time steps.
_MAX_ITEMS = 512


class Known:
    """A Python object whose value is known without running the model."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _listed(value: Any) -> list[Any]:
    if hasattr(value, "shape") or len(value) > _MAX_ITEMS:
        raise TypeError("a tensor, or too long to be layers")
    return list(value)


_OPERATIONS: dict[str, Callable[..., Any]] = {
    "Add": operator.add, "Sub": operator.sub, "Mult": operator.mul, "Mod": operator.mod,
    "FloorDiv": operator.floordiv, "USub": operator.neg, "Not": operator.not_,
    "Eq": operator.eq, "NotEq": operator.ne, "Lt": operator.lt, "LtE": operator.le,
    "Gt": operator.gt, "GtE": operator.ge, "Is": operator.is_, "IsNot": operator.is_not,
    "In": lambda item, group: item in group, "NotIn": lambda item, group: item not in group,
    "And": lambda *values: all(values), "Or": lambda *values: next(filter(None, values), None),
    "Subscript": operator.getitem, "Index": lambda value: value, "slice": slice,
    "JoinedStr": lambda *parts: "".join(parts), "FormattedValue": str, "str": str,
    "bool": bool, "len": len, "range": range, "getattr": getattr, "hasattr": hasattr,
    "list": _listed, "reversed": lambda value: _listed(value)[::-1],
    "items": lambda method: list(method()), "values": lambda method: list(method()),
    "children": lambda method: list(method()),
}  # fmt: skip


def fold(operation: str, operands: list[Any]) -> Known | None:
    """The result of a builtin or of an operator (by its name in `ast`), if it can be known."""
    if operation not in _OPERATIONS or not all(isinstance(each, Known) for each in operands):
        return None
    values = [each.value for each in operands]
    if any(hasattr(value, "shape") for value in values) and not operation.startswith("Is"):
        return None  # never compute with a weight
    try:
        return Known(_OPERATIONS[operation](*values))
    except Exception:  # the model would not get here with these values
        return None
