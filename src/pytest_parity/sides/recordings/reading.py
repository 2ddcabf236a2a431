"""Tells which fields of an output were read, so that a recording can leave out the others."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ...core.trees import Record

Reading = Callable[[Iterable[Any]], None]


class _Watched(dict):  # type: ignore[type-arg]
    _reading: Reading

    def __getitem__(self, key: Any) -> Any:
        if isinstance(self, Record) and isinstance(key, (int, slice)):
            names = list(self)[key]
            return tuple(self[name] for name in names) if isinstance(key, slice) else self[names]
        self._reading([key])
        return super().__getitem__(key)

    def __iter__(self) -> Iterator[Any]:
        return super().__iter__()  # with this overridden, dict(x) and **x go through __getitem__

    def __reduce_ex__(self, protocol: Any) -> Any:
        return Record if isinstance(self, Record) else dict, (list(self.items()),)


def _watching(name: str, keyed: bool) -> Callable[..., Any]:
    def method(self: _Watched, *args: Any) -> Any:
        self._reading(args[:1] if keyed else list(self))
        return getattr(dict, name)(self, *args)

    return method


for _name in ("get", "pop", "setdefault"):
    setattr(_Watched, _name, _watching(_name, keyed=True))
for _name in ("items", "values", "copy", "popitem", "__eq__", "__ne__"):
    setattr(_Watched, _name, _watching(_name, keyed=False))


class _WatchedRecord(_Watched, Record):
    pass


def watched(output: Any, reading: Reading) -> Any:
    """A mapping that calls `reading` with the keys that are read. Anything else, as it is."""
    kinds: dict[type, type[_Watched]] = {dict: _Watched, Record: _WatchedRecord}
    kind = kinds.get(type(output))
    if kind is None:
        return output
    mapping = kind(output)
    mapping._reading = reading
    return mapping
