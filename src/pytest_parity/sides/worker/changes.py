"""What a call did to its own copy of the arguments, so that the same is done to the caller's."""

from __future__ import annotations

from contextlib import suppress
from typing import Any, Iterator, List, MutableMapping, Optional, Tuple

from ... import backends
from ...core.tensors import Tensor
from ...core.trees import MAX_DEPTH, children

# The keys that lead from the arguments to a value in them.
KeyPath = Tuple[Any, ...]
# One item of a container that was changed, in one of two forms:
#   (key, old path, None)  an object that the arguments held before the call, at that path
#   (key, None, value)     an object that is new
NewItem = Tuple[Any, Optional[KeyPath], Any]
# The path of each thing that changed, with a tensor's new values or a container's `NewItem`s.
# Recordings hold these, so they must stay plain tuples.
Changes = List[Tuple[KeyPath, Any]]


class Watch:
    """Make it before the call, and ask for its `changes` afterwards."""

    def __init__(self, arguments: Any) -> None:
        self._nodes = dict(_nodes(arguments))
        self._bytes_before: dict[KeyPath, bytes] = {}
        self._items_before: dict[KeyPath, dict[Any, Any]] = {}
        for path, node in self._nodes.items():
            if backends.of_tensor(node):
                self._bytes_before[path] = _bytes_of(node)
            elif isinstance(node, (list, dict)):
                self._items_before[path] = _items_of(node)

    def changes(self) -> Changes:
        paths_by_id = {id(node): path for path, node in self._nodes.items()}
        changes: Changes = []
        for path, node in self._nodes.items():
            if path in self._bytes_before:
                if _bytes_of(node) != self._bytes_before[path]:
                    changes.append((path, backends.export(node)))
            elif path in self._items_before:
                items = _items_of(node)
                if _identities(items) != _identities(self._items_before[path]):
                    changes.append((path, _new_items(items, paths_by_id)))
        return changes


def _new_items(items: dict[Any, Any], paths_by_id: dict[int, KeyPath]) -> list[NewItem]:
    """An object that only moved is given by its path, so that the caller keeps its own."""
    new_items: list[NewItem] = []
    for key, value in items.items():
        if id(value) in paths_by_id:
            new_items.append((key, paths_by_id[id(value)], None))
        else:
            new_items.append((key, None, value))
    return new_items


def apply(arguments: Any, changes: Changes) -> None:
    if not changes:
        return
    nodes = dict(_nodes(arguments))
    for path, new in changes:
        if isinstance(new, Tensor):
            _overwrite(nodes.get(path), new)
        else:
            _refill(nodes.get(path), new, nodes)


def _overwrite(tensor: Any, values: Tensor) -> None:
    adapter = backends.of_tensor(tensor)
    if adapter:
        with suppress(TypeError, ValueError):  # the caller's kind cannot be written to
            adapter.assign(tensor, values)


def _refill(container: Any, new_items: list[NewItem], nodes: dict[KeyPath, Any]) -> None:
    items = {}
    for key, old_path, value in new_items:
        items[key] = value if old_path is None else nodes.get(old_path)
    if isinstance(container, list):
        container[:] = items.values()
    elif isinstance(container, MutableMapping):
        container.clear()
        container.update(items)


def _nodes(value: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """The value and all that is nested in it. A model is not opened."""
    yield path, value
    if len(path) >= MAX_DEPTH or backends.of_model(value):
        return
    for key, item in _items_of(value).items():
        yield from _nodes(item, (*path, key))


def _bytes_of(tensor: Any) -> bytes:
    return backends.export(tensor).data.tobytes()


def _items_of(value: Any) -> dict[Any, Any]:
    return children(value) or {}


def _identities(items: dict[Any, Any]) -> list[tuple[Any, int]]:
    return [(key, id(value)) for key, value in items.items()]
