"""Finds the models that a user's function runs."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from .. import backends
from .proxy import Proxy, remote_of

# A lambda that calls a helper that reads `self.models["ref"]` is this many steps from the model.
MAX_STEPS = 5
# A longer list is data, not a list of models.
MAX_ITEMS = 64


def models_in(function: Any) -> list[Any]:
    """The callable itself or its `__self__`, else the models in its closure and globals."""
    search = _ModelSearch()
    search.visit(function, frozenset(), steps=0)
    return search.models


class _ModelSearch:
    def __init__(self) -> None:
        self.models: list[Any] = []
        self._visited: dict[int, Any] = {}  # each value is held, so that no other can get its id

    def visit(self, value: Any, names: frozenset[str], steps: int) -> None:
        """`names` are those that the code mentions which led here. No other is followed."""
        if id(value) in self._visited or steps > MAX_STEPS:
            return
        self._visited[id(value)] = value
        if isinstance(value, Proxy):
            self._visit_proxy(value, names, steps)
        elif backends.of_model(value):
            self.models.append(value)
        else:
            self._visit_parts(value, names, steps)

    def _visit_proxy(self, proxy: Proxy, names: frozenset[str], steps: int) -> None:
        remote = remote_of(proxy)
        if remote.framework:
            is_known = any(proxy == model for model in self.models)  # a model has many proxies
            if not is_known:
                self.models.append(proxy)
        elif remote.method:
            self.visit(remote.owner, names, steps)

    def _visit_parts(self, value: Any, names: frozenset[str], steps: int) -> None:
        if inspect.ismethod(value):
            names = mentioned(_code_of(value.__func__))
        elif isinstance(value, FunctionType):
            names = mentioned(value.__code__)
        elif steps == 0:  # the user gave an object that can be called
            names = mentioned(_code_of(type(value).__call__))
        for part in _parts(value, names):
            self.visit(part, names, steps + 1)


def _code_of(function: Any) -> CodeType | None:
    """None for a function that is not written in Python."""
    return getattr(function, "__code__", None)


def mentioned(code: CodeType | None) -> frozenset[str]:
    """The globals, attributes and keys that code mentions."""
    if code is None:
        return frozenset()
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, str):
            names.add(constant)
        elif isinstance(constant, CodeType):  # of an inner function
            names |= mentioned(constant)
    return frozenset(names)


def is_of_a_library(function: FunctionType) -> bool:
    """Such a function's globals are the library's, and none of the user's."""
    return "site-packages" in function.__code__.co_filename


def _parts(value: Any, names: frozenset[str]) -> Iterator[Any]:
    """What code that mentions `names` can get from this value in one step."""
    if inspect.ismethod(value):
        yield value.__self__
    elif isinstance(value, functools.partial):
        yield value.func
        yield from value.args
        yield from value.keywords.values()
    elif isinstance(value, FunctionType):
        yield from _parts_of_function(value, names)
    elif isinstance(value, dict):
        yield from _values_at(value, names)
    elif isinstance(value, (list, tuple)) and not hasattr(value, "_fields"):
        if len(value) <= MAX_ITEMS:
            yield from value
    elif not isinstance(value, (ModuleType, type)) and not backends.is_tensor(value):
        yield from _attributes(value, names)


def _parts_of_function(function: FunctionType, names: frozenset[str]) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # not yet bound
            yield cell.cell_contents
    yield from function.__defaults__ or ()
    yield from (function.__kwdefaults__ or {}).values()
    if not is_of_a_library(function):
        yield from _values_at(function.__globals__, names)


def _values_at(table: dict[Any, Any], keys: frozenset[str]) -> Iterator[Any]:
    return (table[key] for key in sorted(keys) if key in table)


def _attributes(value: Any, names: frozenset[str]) -> Iterator[Any]:
    """Those that are stored. A property is not asked, since that would run the user's code."""
    tuple_fields = getattr(value, "_fields", ()) if isinstance(value, tuple) else ()
    for name in sorted(names):
        if name in tuple_fields:
            yield getattr(value, name)
        elif name in getattr(value, "__dict__", ()):
            yield vars(value)[name]
