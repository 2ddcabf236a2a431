"""The layers and weights of a Flax model, and the tensors that pass between them."""

from __future__ import annotations

import importlib
import re
import sys
from contextlib import contextmanager
from typing import Any, Callable, ContextManager, Iterator, cast

import jax

from ...core.modules import Layer, Weight, join
from ...core.taps import Hook
from ...core.tensors import Tensor, kind_of
from ..introspection import commonest
from ..watcher import Watcher
from .eager import eagerly
from .parts import Flavour, FlaxLayer
from .tensors import adopt, enable_x64, export, is_concrete, is_traced


def _api(value: Any) -> str | None:
    for name in ("nnx", "linen"):
        if isinstance(value, getattr(sys.modules.get(f"flax.{name}"), "Module", ())):
            return name
    return None


def is_model(value: Any) -> bool:
    return _api(value) is not None


def flavour(model: Any) -> Flavour:
    return cast(Flavour, importlib.import_module(f"{__package__}.{_api(model)}"))


def layers(model: Any) -> list[Layer]:
    first_names: dict[Any, str] = {}
    fed_by = flavour(model).wiring(model)
    return [
        Layer(
            path=path,
            type=part.type,
            kind=part.kind,
            weights=tuple(_weights(path, part, first_names)),
            settings=part.settings if path else {**part.settings, "unobserved": "under jax.jit"},
            training=part.training,
            source=part.source,
            fed_by=fed_by.get(path),
            alias=re.sub(r"_(?=\d+(\.|$))", ".", path),  # linen's layers_0 is torch's layers.0
        )
        for path, part in flavour(model).parts(model).items()
    ]


def _weights(path: str, part: FlaxLayer, first_names: dict[Any, str]) -> Iterator[Weight]:
    for held in part.held:
        name = join(path, held.role)
        first = first_names.setdefault(held.identity, name)
        yield Weight(
            name=name,
            role=held.role,
            shape=tuple(held.value.shape),
            dtype=held.value.dtype.name,
            buffer=not held.is_parameter,
            trainable=held.is_parameter,
            tied_to=None if first == name else first,
        )


def precision(model: Any) -> str | None:
    """A layer with a `dtype` computes in that, whatever its parameters have."""
    if getattr(model, "scope", True) is None:  # a linen module that is bound to no variables
        return None
    sizes = []
    for part in flavour(model).parts(model).values():
        for held in part.held:
            dtype = part.settings.get("dtype") or held.value.dtype.name
            if held.is_parameter and kind_of(dtype) == "float":
                sizes.append((dtype, held.value.size))
    return commonest(sizes)


def read(model: Any, name: str) -> Tensor:
    return export(flavour(model).get(model, name))


def write(model: Any, name: str, tensor: Tensor) -> None:
    flavour(model).put(model, name, _like(flavour(model).get(model, name), tensor))


def _like(old: Any, new: Tensor) -> Any:
    if not isinstance(old, jax.Array):
        return new.values().astype(old.dtype)
    with enable_x64(old.dtype.itemsize >= 8):
        array = adopt(new.astype(old.dtype.name))
        return jax.device_put(array, old.sharding) if old.committed else array


def keeping_state(model: Any) -> ContextManager[None]:
    return flavour(model).keeping_state(model, rng=True)


def resetting(model: Any) -> ContextManager[None]:
    return flavour(model).keeping_state(model, rng=False)


@contextmanager
def intercept(model: Any, hook: Hook) -> Iterator[None]:
    watcher = Watcher(hook, is_concrete, export, _like)

    def around(path: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if any(map(is_traced, jax.tree.leaves((args, kwargs)))):  # as under vmap
            return function(*args, **kwargs)
        return watcher.around(path, function, args, kwargs)

    with eagerly(), flavour(model).wrapping(model, around):
        yield
