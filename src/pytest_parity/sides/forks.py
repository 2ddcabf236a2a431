"""A copy of a user's function with state of its own, so that a rerun leaves its cache alone."""

from __future__ import annotations

import contextlib
import copy
import functools
import math
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

from .. import backends
from .discovery import MAX_ITEMS, mentioned
from .proxy import Proxy

# From a function through its cache object and that one's layers to a tensor, with room to spare.
MAX_STEPS = 10
# A larger tensor is a weight, or a cache that is written by position, which a rerun only refills.
MAX_ELEMENTS = 1 << 20


def fork(function: Any) -> Any:
    """Closures, globals, attributes and containers are copied. Models and proxies are shared."""
    return _Fork().of(function, 0)


class _Fork:
    def __init__(self) -> None:
        # With each copy its original, so that the id stays its own.
        self._made: dict[int, tuple[Any, Any]] = {}

    def of(self, value: Any, steps: int) -> Any:
        if id(value) in self._made:
            return self._made[id(value)][1]
        if steps > MAX_STEPS or isinstance(value, (Proxy, ModuleType, type)):
            return value
        if backends.of_model(value):
            return value
        if own := backends.of_tensor(value):
            small = math.prod(value.shape) <= MAX_ELEMENTS and not hasattr(value, "assign")
            return self._keep(value, own.copy(value) if small else value)
        if isinstance(value, FunctionType):
            return self._function(value, steps + 1)
        if isinstance(value, MethodType):
            return MethodType(value.__func__, self.of(value.__self__, steps + 1))
        if isinstance(value, functools.partial):
            parts = [self.of(part, steps + 1) for part in (value.func, value.args, value.keywords)]
            return functools.partial(parts[0], *parts[1], **parts[2])
        if type(value) is tuple and len(value) <= MAX_ITEMS:
            return tuple(self.of(item, steps + 1) for item in value)
        return self._object(value, steps + 1)

    def _keep(self, value: Any, made: Any) -> Any:
        return self._made.setdefault(id(value), (value, made))[1]

    def _object(self, value: Any, steps: int) -> Any:
        plain = type(value) in (dict, list, set)
        # A copy that is collected would close the file or session that the original still needs.
        if not plain and (not hasattr(value, "__dict__") or hasattr(value, "__del__")):
            return value
        try:
            made = self._keep(value, copy.copy(value))
        except Exception:
            return self._keep(value, value)
        for table in (made, getattr(made, "__dict__", None)) if made is not value else ():
            if isinstance(table, (dict, list)) and len(table) <= MAX_ITEMS:
                for key in list(table) if isinstance(table, dict) else range(len(table)):
                    table[key] = self.of(table[key], steps)
        return made

    def _function(self, old: FunctionType, steps: int) -> Any:
        if "site-packages" in old.__code__.co_filename and not old.__closure__:
            return old
        cells = old.__closure__ or ()
        unfilled = [cell for cell in cells if id(cell) not in self._made]
        scope = self._keep(old.__globals__, dict(old.__globals__))
        closure = tuple(self._keep(cell, CellType()) for cell in cells)
        new = self._keep(old, FunctionType(old.__code__, scope, old.__name__, None, closure))
        for cell in unfilled:
            with contextlib.suppress(ValueError):  # not yet bound
                self.of(cell, steps).cell_contents = self.of(cell.cell_contents, steps)
        if "site-packages" not in old.__code__.co_filename:
            for name in sorted(mentioned(old.__code__) & old.__globals__.keys()):
                scope[name] = self.of(old.__globals__[name], steps)
        new.__defaults__ = self.of(old.__defaults__, steps)
        new.__kwdefaults__ = self.of(old.__kwdefaults__, steps)
        vars(new).update(self.of(vars(old), steps))
        return new
