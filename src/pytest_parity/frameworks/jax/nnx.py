"""Flax nnx models, whose layers and variables are attributes."""

from __future__ import annotations

import functools
from contextlib import ExitStack, contextmanager
from typing import Any, Iterator

import numpy as np
from flax import nnx

from ..dataflow import Flow
from ..flow_values import sources
from ..introspection import join, patched
from .parts import Around, Held, Part, describe
from .tensors import is_array

# nnx.jit and the other transforms run a copy of a module, which has its attributes but not its id.
_MARK = "_parity_place"
_MAPPINGS: Any = (dict, getattr(nnx, "Dict", dict))
_SEQUENCES: Any = (list, tuple, getattr(nnx, "List", list))
_CONTAINERS: Any = (_MAPPINGS, _SEQUENCES)


def _members(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """The modules and variables that a module holds, directly or in lists and dicts."""
    if (
        name
        and isinstance(value, (nnx.Variable, nnx.Module))
        and not isinstance(value, _CONTAINERS)
    ):
        yield name, value
        return
    items: Any = ()
    if isinstance(value, _MAPPINGS):
        items = value.items()
    elif isinstance(value, _SEQUENCES):
        items = enumerate(value)
    elif not name:
        items = vars(value).items()
    for key, item in items:
        yield from _members(item, join(name, str(key)))


def _modules(model: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    seen: set[int] = set()

    def walk(path: str, module: Any) -> None:
        found[path] = module
        seen.add(id(module))
        for name, member in _members(module):
            if isinstance(member, nnx.Module) and id(member) not in seen:
                walk(join(path, name), member)

    walk("", model)
    return found


def _value(variable: Any) -> Any:
    return variable.get_raw_value() if hasattr(variable, "get_raw_value") else variable.raw_value


def _set(variable: Any, value: Any) -> None:
    if hasattr(variable, "set_raw_value"):
        variable.set_raw_value(value)
    else:  # before Flax 0.12.1
        variable.raw_value = value


def _weights(module: Any) -> dict[str, Any]:
    passing = (nnx.RngState, nnx.Intermediate, nnx.Cache)
    return {
        role: member
        for role, member in _members(module)
        if isinstance(member, nnx.Variable) and not isinstance(member, passing)
        if is_array(_value(member)) or isinstance(_value(member), np.ndarray)
    }


def parts(model: Any) -> dict[str, Part]:
    found = {}
    for path, module in _modules(model).items():
        found[path] = describe(module)
        found[path].held = tuple(
            Held(role, _value(variable), isinstance(variable, nnx.Param), id(variable))
            for role, variable in _weights(module).items()
        )
    return found


class _Wiring(Flow):
    method = "__call__"

    def weighted(self, layer: Any) -> list[str] | None:
        if not isinstance(layer, nnx.Module) or isinstance(layer, _CONTAINERS):
            return None
        return [self.paths[id(each)] for each in _modules(layer).values() if id(each) in self.paths]

    def built_in(self, layer: Any, inputs: frozenset[str]) -> Any:
        if type(layer).__call__ is not nnx.Sequential.__call__:
            return None
        for child in layer.layers:
            inputs = sources([self.apply(child, [inputs])])
        return inputs


def wiring(model: Any) -> dict[str, tuple[str, ...]]:
    return _Wiring({id(m): path for path, m in _modules(model).items() if _weights(m)}).run(model)


def _find(model: Any, name: str) -> Any:
    for key, member in _members(model):
        if key == name:
            return member
        if name.startswith(f"{key}."):
            return _find(member, name[len(key) + 1 :])
    raise KeyError(name)


def get(model: Any, name: str) -> Any:
    return _value(_find(model, name))


def put(model: Any, name: str, value: Any) -> None:
    _set(_find(model, name), value)


def twin(model: Any) -> Any:
    return nnx.clone(model)


@contextmanager
def wrapping(model: Any, around: Around) -> Iterator[None]:
    """Python looks `__call__` up on the class, so that is where it is replaced."""
    owner, active = f"{id(model)}:", [None]

    def wrap(call: Any) -> Any:
        @functools.wraps(call)
        def wrapper(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            mark = vars(module).get(_MARK, "")
            if not mark.startswith(owner) or active[-1] == mark:  # the second is super().__call__
                return call(module, *args, **kwargs)
            active.append(mark)
            try:
                return around(mark[len(owner) :], functools.partial(call, module), args, kwargs)
            finally:
                active.pop()

        return wrapper

    modules = _modules(model)
    with ExitStack() as stack:
        for path, module in modules.items():
            stack.enter_context(patched(module, _MARK, owner + path))
        classes: set[Any] = {cls for module in modules.values() for cls in type(module).__mro__}
        for cls in classes:
            if "__call__" in vars(cls) and issubclass(cls, nnx.Module):
                stack.callback(setattr, cls, "__call__", vars(cls)["__call__"])
                cls.__call__ = wrap(vars(cls)["__call__"])
        yield


@contextmanager
def keeping_state(model: Any) -> Iterator[None]:
    """Statistics, caches and the counters of random streams."""
    saved = [
        (variable, _value(variable))
        for _, variable in nnx.iter_graph(model)
        if isinstance(variable, nnx.Variable) and not isinstance(variable, nnx.Param)
    ]
    try:
        yield
    finally:
        for variable, value in saved:
            _set(variable, value)
