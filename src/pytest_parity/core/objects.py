"""What an ordinary object among the outputs holds, such as a cache or a distribution."""

from __future__ import annotations

import contextlib
import copy
import enum
import inspect
from typing import Any, Callable, Iterator

from .trees import children, is_frame, is_series, leaves, map_leaves

# From a cache to the tensors of one of its layers takes two.
MAX_NESTING = 4

IsTensor = Callable[[Any], bool]


def attributes_of(value: Any) -> dict[str, Any] | None:
    """The state of an ordinary object, in its `__dict__` or its slots."""
    if hasattr(type(value), "__parity_attributes__"):
        declared: dict[str, Any] | None = value.__parity_attributes__()
        return declared
    if callable(value) or isinstance(value, (Iterator, enum.Enum)):
        return None
    return _state(value) or None


def _state(value: Any) -> dict[str, Any]:
    state = dict(getattr(value, "__dict__", {}))
    for name, slot in _slots(type(value)):
        with contextlib.suppress(AttributeError):  # never set
            state[name] = slot.__get__(value)
    return state


def _slots(cls: type) -> Iterator[tuple[str, Any]]:
    for base in cls.__mro__:
        if "__slots__" not in vars(base):
            continue
        for name, member in vars(base).items():
            if inspect.ismemberdescriptor(member) and not name.startswith("__"):
                yield name, member


def holds_tensors(value: Any, is_tensor: IsTensor, nesting: int = MAX_NESTING) -> bool:
    """Also for an object that can be called, such as a transform with its parameters."""
    if is_tensor(value):
        return True
    if not nesting or inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value):
        return False
    inner = leaves(_state(value) if children(value) is None else value).values()
    return any(holds_tensors(leaf, is_tensor, nesting - 1) for leaf in inner if leaf is not value)


def beside_items(container: Any, is_tensor: IsTensor) -> dict[str, Any]:
    """The tensors that were set on a container as attributes, and are none of its items."""
    if not getattr(container, "__dict__", None):
        return {}
    listed = set(map(id, leaves(container).values()))

    def has_other_tensors(value: Any) -> bool:
        return any(is_tensor(leaf) and id(leaf) not in listed for leaf in leaves(value).values())

    public = {name: value for name, value in vars(container).items() if not name.startswith("_")}
    return {name: value for name, value in public.items() if has_other_tensors(value)}


def behaviour_of(value: Any) -> str | None:
    """The name of an object's class, if it has methods and so is more than its attributes."""
    if hasattr(type(value), "__parity_class__"):
        return str(value.__parity_class__())
    classes = type(value).__mro__[:-1]  # but for `object`
    return type(value).__name__ if any(map(_has_public_methods, classes)) else None


def _has_public_methods(cls: type) -> bool:
    public = (member for name, member in vars(cls).items() if not name.startswith("_"))
    return any(inspect.isfunction(member) or isinstance(member, property) for member in public)


def is_sealed(value: Any) -> bool:
    """Whether an object keeps its state where Python cannot see it, as an extension's does."""
    kind = type(value)
    return not (kind is object or hasattr(value, "__dict__") or hasattr(kind, "__slots__"))


def with_own_tensors(
    tree: Any, is_tensor: IsTensor, keep: Callable[[Any], Any], nesting: int = MAX_NESTING
) -> Any:
    """A copy of the tree and the objects in it, with `keep(tensor)` for leaf tensor."""

    def copied(path: str, value: Any) -> Any:
        if is_tensor(value):
            return keep(value)
        if callable(value) or is_frame(value) or is_series(value):
            return value
        if not holds_tensors(value, is_tensor, nesting):
            return value
        clone = copy.copy(value)
        if clone is value:
            return value
        for name, item in _state(value).items():
            object.__setattr__(clone, name, with_own_tensors(item, is_tensor, keep, nesting - 1))
        return clone

    return map_leaves(copied, tree, fresh=True)
