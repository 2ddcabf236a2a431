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


class CodeReader:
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
            return self._function(value)
        if isinstance(value, (MethodType, staticmethod, classmethod)):
            return [value.__func__]
        if isinstance(value, property):
            return [value.fget]
        if isinstance(value, (functools.partial, functools.cached_property)):
            return [value.func]
        if isinstance(value, (dict, list, tuple)):
            return self._table(value)
        if isinstance(value, type):
            return self._class(value)
        if inspect.ismodule(value):
            return []
        return [type(value), inspect.getattr_static(value, "__wrapped__", None)]

    def _table(self, table: Any) -> list[Any]:
        # Past a subclass's own `values`, which may import all that it lists.
        items = list(dict.values(table) if isinstance(table, dict) else table)
        self.names.update(item for item in items[:LARGEST_TABLE] if isinstance(item, str))
        return items if len(items) <= LARGEST_TABLE else []

    def _class(self, kind: type) -> list[Any]:
        if package_of(kind) not in self._packages or self._is_apart(kind):
            return []
        members = [member for name, member in vars(kind).items() if name not in _LISTS_OF_FIELDS]
        return [*members, *kind.__bases__]

    def _function(self, function: FunctionType) -> list[Any]:
        if package_of(function) not in self._packages:
            # Another package's decorator, such as `torch.no_grad`, may hold one of ours.
            return [value for value in _closed_over(function) if isinstance(value, FunctionType)]
        # A name that it passes over still counts if other code has mentioned it.
        not_to_add = set(self._passed_over(function)) - self.names
        mentioned = self._code(function.__code__)
        self.names -= not_to_add
        reached = self._globals_named(function, mentioned)
        reached += [*_closed_over(function), *(function.__defaults__ or ())]
        numbers = [value for value in reached if isinstance(value, (int, float))]
        self._facts.add(f"{function.__qualname__}{numbers}")
        return reached

    def _globals_named(self, function: FunctionType, names: set[str]) -> list[Any]:
        """With the members of modules that have these names, as in `utils.rotate`."""
        values = [function.__globals__.get(name) for name in sorted(names)]
        for module in list(filter(inspect.ismodule, values)):
            if module.__name__.partition(".")[0] in self._packages:
                values += [vars(module).get(name) for name in sorted(names)]
        return values

    def _code(self, code: CodeType) -> set[str]:
        """The globals and attributes that it names, with those of the functions inside it."""
        mentioned = set(code.co_names)
        constants: list[Any] = []
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                mentioned |= self._code(constant)
            elif isinstance(constant, tuple):
                constants += constant
            elif isinstance(constant, frozenset):  # its order differs between interpreters
                constants += sorted(constant, key=repr)
            else:
                constants.append(constant)
        self.names |= mentioned
        self.names.update(text for text in constants if isinstance(text, str))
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
    defined_in = value.__globals__.get("__name__") if isinstance(value, FunctionType) else None
    return str(defined_in or getattr(value, "__module__", "")).partition(".")[0]


def digest_of(facts: Iterable[Any]) -> str:
    return hashlib.sha256(repr(list(facts)).encode(errors="replace")).hexdigest()
