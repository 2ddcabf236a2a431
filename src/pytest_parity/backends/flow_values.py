"""The values of a forward pass that is read and not run. Flags, counts and layers can be known."""

from __future__ import annotations

import operator
from typing import Any, Callable, Iterable

NOTHING: frozenset[str] = frozenset()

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


def sources(values: Iterable[Any]) -> frozenset[str]:
    parts = (sources(value) if isinstance(value, list) else value for value in values)
    return NOTHING.union(*(part for part in parts if isinstance(part, frozenset)))


def merge(one: Any, other: Any) -> Any:
    if one is None or other is None or one is other:
        return other if one is None else one
    if isinstance(one, list) and isinstance(other, list) and len(one) == len(other):
        return [merge(a, b) for a, b in zip(one, other)]
    return sources([one, other])


def items_of(value: Any) -> list[Any]:
    if isinstance(value, list):
        return value
    listed = fold("list", [value])
    return [Known(item) for item in listed.value] if listed else [sources([value])]


def zipped(args: list[Any]) -> list[Any]:
    columns = [items_of(arg) for arg in args]
    lengths = [len(column) for arg, column in zip(args, columns) if not isinstance(arg, frozenset)]
    rows = range(min(lengths, default=1))
    return [[column[min(row, len(column) - 1)] for column in columns] for row in rows]
