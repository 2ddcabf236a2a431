"""A copy of a user's function with state of its own, so that a rerun leaves its cache alone."""

from __future__ import annotations

import contextlib
import copy
import functools
import math
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

from .. import backends
from .discovery import MAX_ITEMS, is_of_a_library, mentioned
from .proxy import Proxy

# From a function through its cache object and that one's layers to a tensor, with room to spare.
MAX_STEPS = 10
# A larger tensor is a weight, or a cache that is written by position, which a rerun only refills.
MAX_ELEMENTS = 1 << 20


def fork(function: Any) -> Any:
    """Closures, globals, attributes and containers are copied. Models and proxies are shared."""
    return _Copier().copy(function, steps=0)


class _Copier:
    """Copies each value once, so that what two functions shared is shared by their copies."""

    def __init__(self) -> None:
        self._copies: dict[int, Any] = {}  # by the id of the original
        self._originals: list[Any] = []  # held, so that no other value can get one of those ids

    def copy(self, value: Any, steps: int) -> Any:
        if id(value) in self._copies:
            return self._copies[id(value)]
        if steps > MAX_STEPS or _is_shared(value):
            return value
        adapter = backends.of_tensor(value)
        if adapter:
            return self._remember(value, adapter.copy(value) if _may_be_cache(value) else value)
        return self._copy_with_parts(value, steps + 1)

    def _remember(self, original: Any, duplicate: Any) -> Any:
        """The copy of `original` from now on, which is an earlier one if there is any."""
        self._originals.append(original)
        return self._copies.setdefault(id(original), duplicate)

    def _copy_with_parts(self, value: Any, steps: int) -> Any:
        if isinstance(value, FunctionType):
            return self._copy_function(value, steps)
        if isinstance(value, MethodType):
            return MethodType(value.__func__, self.copy(value.__self__, steps))
        if isinstance(value, functools.partial):
            function = self.copy(value.func, steps)
            args = self.copy(value.args, steps)
            keywords = self.copy(value.keywords, steps)
            return functools.partial(function, *args, **keywords)
        if type(value) is tuple and len(value) <= MAX_ITEMS:
            return tuple(self.copy(item, steps) for item in value)
        return self._copy_object(value, steps)

    def _copy_object(self, value: Any, steps: int) -> Any:
        if not _should_copy(value):
            return value
        try:
            duplicate = copy.copy(value)
        except Exception:  # the user's own `__copy__` may raise anything
            duplicate = value
        duplicate = self._remember(value, duplicate)
        if duplicate is not value:
            self._replace_items(duplicate, steps)
            self._replace_items(getattr(duplicate, "__dict__", None), steps)
        return duplicate

    def _replace_items(self, container: Any, steps: int) -> None:
        """Puts a copy of each item in its place, if this is a small dict or list."""
        if not isinstance(container, (dict, list)) or len(container) > MAX_ITEMS:
            return
        keys = list(container) if isinstance(container, dict) else range(len(container))
        for key in keys:
            container[key] = self.copy(container[key], steps)

    def _copy_function(self, old: FunctionType, steps: int) -> Any:
        old_cells = old.__closure__ or ()
        if is_of_a_library(old) and not old_cells:  # it can hold no state of the user's
            return old
        cells_to_fill = [cell for cell in old_cells if id(cell) not in self._copies]

        # The function is made before its cells and globals are filled, as they may lead back to it.
        new_globals = self._remember(old.__globals__, dict(old.__globals__))
        new_cells = tuple(self._remember(cell, CellType()) for cell in old_cells)
        new = FunctionType(old.__code__, new_globals, old.__name__, closure=new_cells)
        self._remember(old, new)

        for cell in cells_to_fill:
            with contextlib.suppress(ValueError):  # not yet bound
                self._copies[id(cell)].cell_contents = self.copy(cell.cell_contents, steps)
        if not is_of_a_library(old):
            for name in sorted(mentioned(old.__code__) & old.__globals__.keys()):
                new_globals[name] = self.copy(old.__globals__[name], steps)
        new.__defaults__ = self.copy(old.__defaults__, steps)
        new.__kwdefaults__ = self.copy(old.__kwdefaults__, steps)
        vars(new).update(self.copy(vars(old), steps))
        return new


def _is_shared(value: Any) -> bool:
    return isinstance(value, (Proxy, ModuleType, type)) or backends.of_model(value) is not None


def _may_be_cache(tensor: Any) -> bool:
    is_small = math.prod(tensor.shape) <= MAX_ELEMENTS
    return is_small and not hasattr(tensor, "assign")  # which a variable of Keras has


def _should_copy(value: Any) -> bool:
    if type(value) in (dict, list, set):
        return True
    if not hasattr(value, "__dict__"):
        return False
    # A copy that is collected would close the file or session that the original still needs.
    return not hasattr(value, "__del__")
