"""What a call did to its own copy of the arguments, so that the same is done to the caller's."""

from __future__ import annotations

from contextlib import suppress
from typing import Any, Iterator, List, MutableMapping, Tuple

from ... import backends
from ...core.tensors import Tensor
from ...core.trees import MAX_DEPTH, children

Path = Tuple[Any, ...]
# A tensor's new values, or a container's new items as (key, path of an old item or None, value).
Changes = List[Tuple[Path, Any]]


class Watch:
    def __init__(self, arguments: Any) -> None:
        self._nodes = dict(_nodes(arguments))
        self._before = {path: _content(node) for path, node in self._nodes.items()}

    def changes(self) -> Changes:
        known = {id(node): path for path, node in self._nodes.items()}
        found: Changes = []
        for path, node in self._nodes.items():
            before = self._before[path]
            if isinstance(before, bytes):
                found += [(path, backends.export(node))] if before != _content(node) else []
            elif before is not None and _identities(before) != _identities(now := _content(node)):
                items = [(k, known.get(id(v)), None if id(v) in known else v) for k, v in now]
                found.append((path, items))
        return found


def apply(arguments: Any, changes: Changes) -> None:
    nodes = dict(_nodes(arguments)) if changes else {}
    for path, new in changes:
        node = nodes.get(path)
        if isinstance(new, Tensor):
            if adapter := backends.of_tensor(node):
                with suppress(TypeError, ValueError):  # the caller's kind cannot be written to
                    adapter.assign(node, new)
            continue
        items = {key: value if old is None else nodes.get(old) for key, old, value in new}
        if isinstance(node, list):
            node[:] = items.values()
        elif isinstance(node, MutableMapping):
            node.clear()
            node.update(items)


def _nodes(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    yield path, value
    opened = len(path) < MAX_DEPTH and not backends.of_model(value)
    for key, item in ((children(value) if opened else None) or {}).items():
        yield from _nodes(item, (*path, key))


def _content(node: Any) -> Any:
    if backends.of_tensor(node):
        return backends.export(node).data.tobytes()
    return [*(children(node) or {}).items()] if isinstance(node, (list, dict)) else None


def _identities(items: list[tuple[Any, Any]]) -> list[tuple[Any, int]]:
    return [(key, id(value)) for key, value in items]
