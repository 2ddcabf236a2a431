"""The values of a forward pass that is read and not run. Flags, counts and layers can be known."""

from __future__ import annotations

import operator
from typing import Any, Callable, Iterable

NOTHING: frozenset[str] = frozenset()

# No model has more layers in one list; a longer loop is over time steps.
_MAX_ITEMS = 512


class StaticValue:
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


def fold(operation: str, operands: list[Any]) -> StaticValue | None:
    """The result of a builtin or of an operator (by its name in `ast`), if it can be known."""
    if operation not in _OPERATIONS:
        return None
    if not all(isinstance(operand, StaticValue) for operand in operands):
        return None
    values = [operand.value for operand in operands]
    # Never compute with a weight. Only `weight is None` is safe to ask.
    if any(hasattr(value, "shape") for value in values) and not operation.startswith("Is"):
        return None
    try:
        return StaticValue(_OPERATIONS[operation](*values))
    except Exception:  # the model would not get here with these values
        return None


def sources(values: Iterable[Any]) -> frozenset[str]:
    """The weighted layers that any of these values came from."""
    layers = NOTHING
    for value in values:
        if isinstance(value, list):
            layers |= sources(value)
        elif isinstance(value, frozenset):
            layers |= value
    return layers


def merge(first: Any, second: Any) -> Any:
    """The value of something that may be either. None stands for one that was never set."""
    if first is None:
        return second
    if second is None or first is second:
        return first
    if isinstance(first, list) and isinstance(second, list) and len(first) == len(second):
        return [merge(*items) for items in zip(first, second)]
    return sources([first, second])


def items_of(value: Any) -> list[Any]:
    """What a loop over it sees. If its length is unknown, that is one item."""
    if isinstance(value, list):
        return value
    listed = fold("list", [value])
    return [StaticValue(item) for item in listed.value] if listed else [sources([value])]


def zipped(args: list[Any]) -> list[Any]:
    """As `zip`. A value of unknown length limits nothing, and gives its one item in every row."""
    columns = [items_of(arg) for arg in args]
    lengths = [len(column) for arg, column in zip(args, columns) if not isinstance(arg, frozenset)]
    rows = []
    for row in range(min(lengths, default=1)):
        rows.append([column[min(row, len(column) - 1)] for column in columns])
    return rows


def enumerated(value: Any) -> list[Any]:
    return zipped([StaticValue(range(len(items_of(value)))), value])


def picked(items: list[Any], index: list[Any]) -> Any:
    """One of the items if its position is known, or else what any of them came from."""
    position = fold("Subscript", [StaticValue(range(len(items))), *index])
    if position and isinstance(position.value, int):
        return items[position.value]
    return sources(items)
