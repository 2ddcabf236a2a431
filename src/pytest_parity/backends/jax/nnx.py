"""Flax nnx models, whose layers and variables are attributes."""

from __future__ import annotations

import functools
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Iterator

import numpy as np
from flax import nnx

from ...core.modules import join
from ..dataflow import Flow
from ..introspection import patched
from .parts import Around, FlaxLayer, Held, describe
from .tensors import is_array, is_traced

# nnx.jit and the other transforms run a copy of a module, which has its attributes but not its id.
_MARK = "_parity_place"
_MAPPINGS: Any = (dict, getattr(nnx, "Dict", dict))
_SEQUENCES: Any = (list, tuple, getattr(nnx, "List", list))
_CONTAINERS: Any = (_MAPPINGS, _SEQUENCES)


def _members(module: Any) -> Iterator[tuple[str, Any]]:
    """The modules and variables that a module holds, directly or in lists and dicts."""
    items = _items_of(module) if isinstance(module, _CONTAINERS) else vars(module).items()
    for key, item in items:
        yield from _members_at(str(key), item)


def _members_at(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, _CONTAINERS):
        for key, item in _items_of(value):
            yield from _members_at(join(name, str(key)), item)
    elif isinstance(value, (nnx.Variable, nnx.Module)):
        yield name, value


def _items_of(container: Any) -> Any:
    return container.items() if isinstance(container, _MAPPINGS) else enumerate(container)


def _modules(model: Any) -> dict[str, Any]:
    by_path: dict[str, Any] = {}
    seen: set[int] = set()

    def walk(path: str, module: Any) -> None:
        by_path[path] = module
        seen.add(id(module))
        for name, member in _members(module):
            if isinstance(member, nnx.Module) and id(member) not in seen:
                walk(join(path, name), member)

    walk("", model)
    return by_path


def _value(variable: Any) -> Any:
    return variable.get_raw_value() if hasattr(variable, "get_raw_value") else variable.raw_value


def _set(variable: Any, value: Any) -> None:
    if hasattr(variable, "set_raw_value"):
        variable.set_raw_value(value)
    else:  # before Flax 0.12.1
        variable.raw_value = value


def _is_numbers(value: Any) -> bool:
    return is_array(value) or isinstance(value, np.ndarray)


def _weights(module: Any) -> dict[str, Any]:
    return {role: member for role, member in _members(module) if _is_weight(member)}


def _is_weight(member: Any) -> bool:
    passing = (nnx.RngState, nnx.Intermediate, nnx.Cache)
    if not isinstance(member, nnx.Variable) or isinstance(member, passing):
        return False
    return _is_numbers(_value(member))


def parts(model: Any) -> dict[str, FlaxLayer]:
    by_path = {}
    for path, module in _modules(model).items():
        by_path[path] = describe(module)
        by_path[path].held = tuple(
            Held(role, _value(variable), isinstance(variable, nnx.Param), id(variable))
            for role, variable in _weights(module).items()
        )
    return by_path


class _NnxFlow(Flow):
    method = "__call__"

    def weighted(self, layer: Any) -> list[str] | None:
        if not isinstance(layer, nnx.Module) or isinstance(layer, _CONTAINERS):
            return None
        return self.paths_among(_modules(layer).values())

    def built_in(self, layer: Any, inputs: frozenset[str]) -> Any:
        if type(layer).__call__ is not nnx.Sequential.__call__:
            return None
        return self.in_turn(layer.layers, inputs)


def wiring(model: Any) -> dict[str, tuple[str, ...]]:
    weighted = {id(module): path for path, module in _modules(model).items() if _weights(module)}
    return _NnxFlow(weighted).run(model)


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


def clone(model: Any) -> Any:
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
def keeping_state(model: Any, rng: bool) -> Iterator[None]:
    """Statistics, caches, the counters of random streams, and arrays that are plain attributes."""
    left_alone = nnx.Param if rng else (nnx.Param, nnx.RngState)
    values, attributes = [], []
    for _, node in nnx.iter_graph(model):
        if isinstance(node, nnx.Variable) and not isinstance(node, left_alone):
            values.append((node, _value(node)))
        elif isinstance(node, nnx.Module):
            attributes.append((node, _plain_arrays(node)))
    try:
        yield
    finally:
        for variable, value in values:
            _set(variable, value)
        for module, arrays in attributes:
            _put_back(module, arrays)


def _plain_arrays(module: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if is_array(value)}


def _put_back(module: Any, arrays: dict[str, Any]) -> None:
    for name, array in arrays.items():
        if not array.is_deleted():  # as when its memory was given to a jitted function
            vars(module)[name] = array


@contextmanager
def keeping_dtypes() -> Iterator[None]:
    """A transform writes every variable back, which after a float64 run is a float64 copy.

    It is the class that is watched, since a check may not know of every model that it runs.
    """
    slot = "_raw_value" if hasattr(nnx.Variable, "get_raw_value") else "raw_value"
    first: dict[int, tuple[Any, Any]] = {}

    def noting(write: Any) -> Any:
        def noted(variable: Any, /, *args: Any, **kwargs: Any) -> Any:
            with suppress(AttributeError):  # a new one has no value yet
                value = object.__getattribute__(variable, slot)
                if not is_traced(value) and _is_numbers(value) and value.dtype.name != "float64":
                    first.setdefault(id(variable), (variable, value))
            return write(variable, *args, **kwargs)

        return noted

    def restore() -> None:
        for variable, value in first.values():
            if getattr(_value(variable), "dtype", None) != value.dtype:
                object.__setattr__(variable, slot, value)

    with ExitStack() as stack:
        stack.callback(restore)
        for name in ("__setattr__", "update_from_state", "copy_from"):
            stack.callback(setattr, nnx.Variable, name, getattr(nnx.Variable, name))
            setattr(nnx.Variable, name, noting(getattr(nnx.Variable, name)))
        yield
