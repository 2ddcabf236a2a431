"""Flax nnx models, whose layers and variables are attributes."""

from __future__ import annotations

import functools
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Iterator

import numpy as np
from flax import nnx

from ...core.modules import join
from ..dataflow import Flow
from ..flow_values import sources
from ..introspection import patched
from .parts import Around, Held, Part, describe
from .tensors import is_array, is_traced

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


def _is_numbers(value: Any) -> bool:
    return is_array(value) or isinstance(value, np.ndarray)


def _weights(module: Any) -> dict[str, Any]:
    passing = (nnx.RngState, nnx.Intermediate, nnx.Cache)
    return {
        role: member
        for role, member in _members(module)
        if isinstance(member, nnx.Variable) and not isinstance(member, passing)
        if _is_numbers(_value(member))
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
    nodes = [node for _, node in nnx.iter_graph(model)]
    left = nnx.Param if rng else (nnx.Param, nnx.RngState)
    variables = [each for each in nodes if isinstance(each, nnx.Variable)]
    saved = [(each, _value(each)) for each in variables if not isinstance(each, left)]
    tables = [vars(node) for node in nodes if isinstance(node, nnx.Module)]
    arrays = [(table, {k: v for k, v in table.items() if is_array(v)}) for table in tables]
    try:
        yield
    finally:
        for variable, value in saved:
            _set(variable, value)
        for table, held in arrays:  # but for one whose memory was given to a jitted function
            table.update({name: array for name, array in held.items() if not array.is_deleted()})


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
