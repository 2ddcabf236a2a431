"""Tells which fields of an output were read, so that a recording can leave out the others."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ...core.trees import Record

# Is given the keys whose values are about to be read.
OnRead = Callable[[Iterable[Any]], None]


def watched(output: Any, reading: OnRead) -> Any:
    """A mapping that calls `reading` with the keys that are read. Anything else, as it is."""
    mapping: _WatchedDict
    if type(output) is dict:
        mapping = _WatchedDict(output)
    elif type(output) is Record:
        mapping = _WatchedRecord(output)
    else:
        return output
    mapping._on_read = reading
    return mapping


class _WatchedDict(dict[Any, Any]):
    """A dict's own methods do not go through `__getitem__`, so each that reads values is here."""

    _on_read: OnRead

    def __getitem__(self, key: Any) -> Any:
        self._on_read([key])
        return super().__getitem__(key)

    def get(self, key: Any, default: Any = None, /) -> Any:
        self._on_read([key])
        return super().get(key, default)

    def pop(self, key: Any, /, *default: Any) -> Any:
        self._on_read([key])
        return super().pop(key, *default)

    def setdefault(self, key: Any, default: Any = None, /) -> Any:
        self._on_read([key])
        return super().setdefault(key, default)

    def items(self) -> Any:
        self._on_read(list(self))
        return super().items()

    def values(self) -> Any:
        self._on_read(list(self))
        return super().values()

    def copy(self) -> Any:
        self._on_read(list(self))
        return super().copy()

    def popitem(self) -> Any:
        self._on_read(list(self))
        return super().popitem()

    def __eq__(self, other: object) -> bool:
        self._on_read(list(self))
        return super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        self._on_read(list(self))
        return super().__ne__(other)

    def __iter__(self) -> Iterator[Any]:
        return super().__iter__()  # with this overridden, dict(x) and **x go through __getitem__

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy or a pickle reads all of it, and is no longer watched."""
        return dict, (list(self.items()),)


class _WatchedRecord(_WatchedDict, Record):
    def __getitem__(self, key: Any) -> Any:
        """By position too. `Record` would read every value to give one."""
        if isinstance(key, slice):
            return tuple(self[name] for name in list(self)[key])
        if isinstance(key, int):
            return self[list(self)[key]]
        return super().__getitem__(key)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return Record, (list(self.items()),)
