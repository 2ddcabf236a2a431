"""Follows Python functions to all that they may call, for the names that they mention.

It errs towards too many names: a setting counts as harmless only if none of them is its own.
"""

from __future__ import annotations

import functools
import hashlib
import inspect
from types import CodeType, FunctionType, MethodType
from typing import Any, Callable, Collection, Iterable

# A table of functions, such as those for each kind of rope, is far smaller than this.
LARGEST_TABLE = 200
# In these Python lists a class's own fields, which reads none of a config's.
_LISTS_OF_FIELDS = ("__match_args__", "__static_attributes__", "__slots__")
_PLAIN = (bool, int, float, str, bytes, type(None))

# For a function, the names that it is known to look up elsewhere than in a model's config.
PassedOver = Callable[[FunctionType], Collection[str]]


class Reader:
    """It enters only the code of `packages`, and no class for which `is_apart` is true."""

    def __init__(
        self,
        packages: Iterable[str],
        is_apart: Callable[[type], bool],
        passed_over: PassedOver = lambda function: (),
    ) -> None:
        self.names: set[str] = set()
        self._packages, self._is_apart = set(packages), is_apart
        self._passed_over = passed_over
        self._facts: set[str] = set()
        self._seen: dict[int, Any] = {}  # which keeps each alive, so that no id comes twice

    @property
    def digest(self) -> str:
        return digest_of(sorted(self._facts))

    def read(self, *roots: Any) -> None:
        waiting = list(roots)
        while waiting:
            value = waiting.pop()
            if not isinstance(value, _PLAIN) and id(value) not in self._seen:
                self._seen[id(value)] = value
                waiting += self._reached_from(value)

    def _reached_from(self, value: Any) -> list[Any]:
        if isinstance(value, FunctionType):
            return self._function(value) if package_of(value) in self._packages else []
        if isinstance(value, (MethodType, staticmethod, classmethod)):
            return [value.__func__]
        if isinstance(value, property):
            return [value.fget]
        if isinstance(value, (functools.partial, functools.cached_property)):
            return [value.func]
        if isinstance(value, (dict, list, tuple)):
            # Past a subclass's own `values`, which may import all that it lists.
            items = list(dict.values(value) if isinstance(value, dict) else value)
            self.names.update(each for each in items[:LARGEST_TABLE] if isinstance(each, str))
            return items if len(items) <= LARGEST_TABLE else []
        if isinstance(value, type):
            if package_of(value) not in self._packages or self._is_apart(value):
                return []
            members = [each for name, each in vars(value).items() if name not in _LISTS_OF_FIELDS]
            return [*members, *value.__bases__]
        if inspect.ismodule(value):
            return []
        return [type(value), inspect.getattr_static(value, "__wrapped__", None)]

    def _function(self, function: FunctionType) -> list[Any]:
        unmentioned = set(self._passed_over(function)) - self.names
        mentioned = self._code(function.__code__)
        self.names -= unmentioned
        reached = [function.__globals__.get(name) for name in sorted(mentioned)]
        for module in [each for each in reached if inspect.ismodule(each)]:  # as in `utils.rotate`
            if module.__name__.partition(".")[0] in self._packages:
                reached += [vars(module).get(name) for name in mentioned]
        reached += [*_closed_over(function), *(function.__defaults__ or ())]
        numbers = [each for each in reached if isinstance(each, (int, float))]
        self._facts.add(f"{function.__qualname__}{numbers}")
        return reached

    def _code(self, code: CodeType) -> set[str]:
        """The globals and attributes that it names, with those of the functions inside it."""
        mentioned, constants = set(code.co_names), []
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                mentioned |= self._code(constant)
            elif isinstance(constant, (tuple, frozenset)):
                constants += (
                    list(constant) if isinstance(constant, tuple) else sorted(constant, key=repr)
                )
            else:
                constants.append(constant)
        self.names |= mentioned | {each for each in constants if isinstance(each, str)}
        self._facts.add(digest_of([code.co_name, code.co_code, code.co_names, constants]))
        return mentioned


def _closed_over(function: FunctionType) -> list[Any]:
    values = []
    for cell in function.__closure__ or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:  # it was never set
            continue
    return values


def package_of(value: Any) -> str:
    """Of a function or a class. A wrapper has the name of what it wraps, but not its globals."""
    own = value.__globals__.get("__name__") if isinstance(value, FunctionType) else None
    return str(own or getattr(value, "__module__", "")).partition(".")[0]


def digest_of(facts: Iterable[Any]) -> str:
    return hashlib.sha256(repr(list(facts)).encode(errors="replace")).hexdigest()
