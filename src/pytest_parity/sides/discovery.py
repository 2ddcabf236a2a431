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
    found: list[Any] = []
    seen: dict[int, Any] = {}

    def search(value: Any, names: frozenset[Any], steps: int) -> None:
        if id(value) in seen or steps > MAX_STEPS:
            return
        seen[id(value)] = value
        if isinstance(value, Proxy):
            remote = remote_of(value)
            if remote.framework:
                if not any(value == each for each in found):  # one object may have many proxies
                    found.append(value)
            elif remote.method:
                search(remote.owner, names, steps)
        elif backends.of_model(value):
            found.append(value)
        else:
            if inspect.ismethod(value):
                names = mentioned(getattr(value.__func__, "__code__", None))
            elif isinstance(value, FunctionType):
                names = mentioned(value.__code__)
            elif steps == 0:
                names = mentioned(getattr(type(value).__call__, "__code__", None))
            for each in _reachable(value, names):
                search(each, names, steps + 1)

    search(function, frozenset(), 0)
    return found


def mentioned(code: CodeType | None) -> frozenset[Any]:
    """The globals, attributes and keys that code mentions."""
    if code is None:
        return frozenset()
    nested = [mentioned(each) for each in code.co_consts if isinstance(each, CodeType)]
    keys = [each for each in code.co_consts if isinstance(each, str)]
    return frozenset([*code.co_names, *keys]).union(*nested)


def _reachable(value: Any, names: frozenset[Any]) -> Iterator[Any]:
    if inspect.ismethod(value):
        yield value.__self__
    elif isinstance(value, functools.partial):
        yield from (value.func, *value.args, *value.keywords.values())
    elif isinstance(value, FunctionType):
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # not yet bound
                yield cell.cell_contents
        yield from (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
        if "site-packages" not in value.__code__.co_filename:
            yield from (value.__globals__[n] for n in sorted(names) if n in value.__globals__)
    elif isinstance(value, dict):
        yield from (value[key] for key in sorted(names) if key in value)
    elif isinstance(value, (list, tuple)) and not hasattr(value, "_fields"):
        if len(value) <= MAX_ITEMS:
            yield from value
    elif not isinstance(value, (ModuleType, type)) and not backends.is_tensor(value):
        for name in sorted(names):
            if isinstance(value, tuple) and name in getattr(value, "_fields", ()):
                yield getattr(value, name)
            elif name in getattr(value, "__dict__", ()):
                yield vars(value)[name]
