"""Nested containers of values."""

from __future__ import annotations

import copy
import dataclasses
from collections import OrderedDict
from typing import Any, Callable, Mapping, MutableMapping

from ..errors import UsageError

# Far deeper than any model's output, and well inside Python's recursion limit.
MAX_DEPTH = 64


class Record(dict):  # type: ignore[type-arg]
    """Stands in for a `ModelOutput` or dataclass from another interpreter."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the output has no field {name!r}; it has {', '.join(self)}")
        return self[name]

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, (int, slice)):
            return tuple(self.values())[key]
        return super().__getitem__(key)


class Encoding(dict):  # type: ignore[type-arg]
    """Stands in for a mapping with attributes, such as a tokenizer's output, from there too."""

    def __init__(self, items: Any = (), original: Any = None) -> None:
        super().__init__(items)
        self.original = original  # a proxy, which has the methods

    def __getattr__(self, name: str) -> Any:
        if name in self:
            return self[name]
        if name.startswith("_") or name == "original":
            raise AttributeError(name)
        return getattr(self.original, name)

    def __deepcopy__(self, memo: Any) -> Encoding:
        return Encoding(copy.deepcopy(dict(self), memo), self.original)


def child_path(path: str, key: Any) -> str:
    return f"{path}.{key}" if path else str(key)


def is_frame(value: Any) -> bool:
    """Whether this is a pandas DataFrame, without importing pandas."""
    return any(cls.__name__ == "DataFrame" for cls in type(value).__mro__)


def is_series(value: Any) -> bool:
    return any(cls.__name__ == "Series" for cls in type(value).__mro__) and hasattr(value, "iloc")


def children(value: Any) -> dict[Any, Any] | None:
    """The items of a container by key or position, or None for anything else."""
    if isinstance(value, (dict, Mapping)):
        return dict(value.items())
    if isinstance(value, (tuple, list)):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not _is_ours(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def _is_ours(value: Any) -> bool:
    return isinstance(value, type) or type(value).__module__.startswith("pytest_parity.")


def descend(value: Any, path: str, parents: tuple[int, ...]) -> tuple[int, ...]:
    """The chain of containers above `value`'s items. Refuses one that would never end."""
    if id(value) in parents:
        raise UsageError(
            f"the value at {path!r} contains itself; return the tensors to compare, "
            "or name that path in ignore="
        )
    if len(parents) >= MAX_DEPTH:
        raise UsageError(f"values are nested over {MAX_DEPTH} deep; return the tensors to compare")
    return (*parents, id(value))


def map_leaves(function: Callable[[str, Any], Any], tree: Any, *, fresh: bool = False) -> Any:
    """The tree with `function(path, leaf)` for each leaf.

    A container in which nothing changed is returned itself, unless `fresh`. A cycle is left as is.
    """
    return _map(function, fresh, tree, "", ())


# Not a closure: one that calls itself would keep its tensors until the next garbage collection.
def _map(
    function: Callable[[str, Any], Any],
    fresh: bool,
    value: Any,
    path: str,
    parents: tuple[int, ...],
) -> Any:
    items = children(value)
    if items is None:
        return function(path, value)
    if id(value) in parents or len(parents) >= MAX_DEPTH:
        return value
    inner = (*parents, id(value))
    mapped = {
        key: _map(function, fresh, item, child_path(path, key), inner)
        for key, item in items.items()
    }
    if fresh or any(mapped[key] is not item for key, item in items.items()):
        return _rebuild(value, mapped)
    return value


def leaves(tree: Any) -> dict[str, Any]:
    by_path: dict[str, Any] = {}

    def collect(path: str, leaf: Any) -> Any:
        by_path[path] = leaf
        return leaf

    map_leaves(collect, tree)
    return by_path


def _rebuild(original: Any, items: dict[Any, Any]) -> Any:
    if isinstance(original, (tuple, list)):
        kind: Any = type(original)
        is_named_tuple = hasattr(kind, "_make")
        return kind._make(items.values()) if is_named_tuple else kind(items.values())
    if isinstance(original, Mapping) and not isinstance(original, MutableMapping):
        return items
    rebuilt = copy.copy(original)
    if isinstance(original, Mapping):
        _unshare_dicts(rebuilt)
    for key, item in items.items():
        if isinstance(rebuilt, MutableMapping):
            rebuilt[key] = item
        else:
            object.__setattr__(rebuilt, key, item)  # it may be frozen
    return rebuilt


def _unshare_dicts(mapping: Any) -> None:
    """A shallow copy of a mapping shares the dict that it wraps."""
    attributes = getattr(mapping, "__dict__", {})
    for name, value in attributes.items():
        if type(value) in (dict, OrderedDict):
            attributes[name] = value.copy()
