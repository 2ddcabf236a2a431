"""Flax linen models, bound to their variables.

A compact module makes its layers anew in each call. Until a check has seen it run, all that is
known of them is their names and their variables.
"""

from __future__ import annotations

import re
import weakref
from collections import deque
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Iterator, Mapping

import jax
from flax import linen
from flax.core import FrozenDict, Scope, meta, unfreeze

from ...core.modules import join
from ...errors import UsageError
from .parts import Around, FlaxLayer, Held, describe, kind_named

_PASSING = ("intermediates", "cache", "perturbations")
_AUTOMATIC = re.compile(r"([A-Z]\w*)_\d+")
_PROJECTIONS = {"query", "key", "value", "out"}

# By a model's id: the layers that it was seen to call, in order.
_seen: dict[int, dict[str, FlaxLayer]] = {}


def _require_bound(model: Any) -> None:
    if model.scope is None:
        name = type(model).__name__
        raise UsageError(f"this linen {name} has no variables; pass module.bind(variables)")


def _collections(model: Any) -> dict[str, Any]:
    """Each collection's tree for this module, which may be a part of a larger model."""
    trees = {}
    for name, tree in model.scope.root._variables.items():
        for key in model.scope.path:
            tree = tree.get(key, {})
        if name not in _PASSING and isinstance(tree, Mapping):
            trees[name] = tree
    return trees


def _trees(tree: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    yield path, tree
    keys = list(tree)
    if keys == sorted(keys):  # by jax.jit or a checkpoint, which put Dense_10 before Dense_2
        keys.sort(key=lambda key: re.sub(r"\d+", lambda digits: digits[0].zfill(9), key))
    for key in keys:
        if isinstance(tree[key], Mapping):
            yield from _trees(tree[key], join(path, key))


def _declared(module: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """The layers that `setup` has made so far, and those given as fields."""
    yield path, module
    for name, child in module._state.children.items():
        if isinstance(child, linen.Module) and child.scope is not None:
            yield from _declared(child, join(path, name))


def parts(model: Any) -> dict[str, FlaxLayer]:
    if model.scope is None and id(model) in _seen:  # a stage that calls `apply` itself
        return {"": describe(model)}
    _require_bound(model)
    held = _held_by_path(model)
    called = _seen.get(id(model), {})
    described = dict(called)
    for path, module in _declared(clone(model)):  # a clone, since `setup` keeps what it reads
        described[path] = describe(module)
        module._try_setup()
    layers = {}
    for path in _parents_first(["", *called, *held, *described]):
        layer = described.get(path) or _guess(path, held)
        layers[path] = replace(layer, held=tuple(held.get(path, ())))
    return layers


def _held_by_path(model: Any) -> dict[str, list[Held]]:
    """The variables of each layer. One that only holds other layers has an empty list."""
    held: dict[str, list[Held]] = {"": []}
    for collection, whole in _collections(model).items():
        for path, tree in _trees(whole):
            variables = held.setdefault(path, [])
            for role, boxed in tree.items():
                value = None if isinstance(boxed, Mapping) else meta.unbox(boxed)
                if hasattr(value, "dtype"):
                    identity = collection, path, role
                    variables.append(Held(role, value, collection == "params", identity))
    return held


def _parents_first(paths: list[str]) -> list[str]:
    """Each once, followed by its children. Siblings keep the order in which they first come."""
    rank = {path: position for position, path in enumerate(dict.fromkeys(paths))}

    def lineage(path: str) -> list[int]:
        keys = path.split(".") if path else []
        return [rank.get(".".join(keys[: depth + 1]), 0) for depth in range(len(keys))]

    return sorted(rank, key=lineage)


def _guess(path: str, held: dict[str, list[Held]]) -> FlaxLayer:
    """A layer that was never seen to run, by its name and its variables."""
    parent, _, name = path.rpartition(".")
    automatic = _AUTOMATIC.fullmatch(name)  # as `Dense_0`, which gives its class away
    named_class = automatic[1] if automatic else "Module"
    if kind_named(named_class) != "other":
        return FlaxLayer(named_class, kind_named(named_class))
    ranks = {variable.role: variable.value.ndim for variable in held[path]}
    is_in_attention = all(join(parent, projection) in held for projection in _PROJECTIONS)
    if name in _PROJECTIONS and is_in_attention:
        joins_heads = name == "out" and ranks.get("kernel") == 3
        return FlaxLayer("DenseGeneral", "dense", {"axis": (-2, -1) if joins_heads else -1})
    stock = _stock_class(ranks)
    return FlaxLayer(stock, kind_named(stock)) if stock else FlaxLayer(named_class)


def _stock_class(ranks: dict[str, int]) -> str | None:
    """The layer of Flax's that has variables with these names and numbers of axes."""
    roles = set(ranks)
    if roles - {"bias"} == {"kernel"}:
        # A dense layer with an axis of heads has one in its bias too.
        is_convolution = ranks["kernel"] > 2 and ranks.get("bias", 1) == 1
        return "Conv" if is_convolution else "Dense"
    if roles == {"embedding"}:
        return "Embed"
    if roles >= {"mean", "var"}:
        return "BatchNorm"
    if roles - {"bias"} == {"scale"}:
        return "LayerNorm"
    return None


def wiring(model: Any) -> dict[str, tuple[str, ...]]:
    """Not known. If the variables were sorted by name, not even their order is a clue."""
    if model.scope is None or _seen.get(id(model)):
        return {}
    trees = dict(_trees(_collections(model).get("params", {})))
    is_sorted = all(list(tree) == sorted(tree) for tree in trees.values())
    if is_sorted and any(len(_chosen_names(tree)) > 1 for tree in trees.values()):
        return dict.fromkeys(trees, ())
    return {}


def _chosen_names(tree: Any) -> set[str]:
    """Of the layers that their author named, without numbers, since those survive sorting."""
    layers = [key for key in tree if isinstance(tree[key], Mapping)]
    return {re.sub(r"\d+", "", name) for name in layers if not _AUTOMATIC.match(name)}


def _locate(model: Any, name: str) -> tuple[Any, str]:
    """The dict that holds a weight, and its key there. A key may itself have dots in it."""
    waiting = deque((tree, name) for tree in _collections(model).values())
    while waiting:
        tree, rest = waiting.popleft()
        if rest in tree and not isinstance(tree[rest], Mapping):
            return tree, rest
        for key in tree:
            if rest.startswith(f"{key}."):
                waiting.append((tree[key], rest[len(key) + 1 :]))
    raise KeyError(name)


def get(model: Any, name: str) -> Any:
    tree, key = _locate(model, name)
    return meta.unbox(tree[key])


def put(model: Any, name: str, value: Any) -> None:
    top = model
    while isinstance(top.parent, linen.Module):
        top = top.parent
    modules = [module for _, module in _declared(top)]
    _unfreeze(top, inner=modules[1:])
    tree, key = _locate(model, name)
    old = meta.unbox(tree[key])
    tree[key] = meta.replace_boxed(tree[key], value)
    for module in modules:
        if join(*module.scope.path[len(model.scope.path) :], key) == name:
            _replace_in_attributes(module, old, value)


def _unfreeze(top: Any, inner: list[Any]) -> None:
    variables = top.scope._variables
    for collection, tree in list(variables.items()):
        if isinstance(tree, FrozenDict):
            variables[collection] = unfreeze(tree)
            for module in inner:  # a layer's scope remembers its part of the collection
                module.scope._variables.pop(collection, None)


def _replace_in_attributes(module: Any, old: Any, new: Any) -> None:
    """A parameter that `setup` declared is an attribute too."""
    for attribute, tree in vars(module).items():
        if any(leaf is old for leaf in jax.tree.leaves(tree)):
            vars(module)[attribute] = jax.tree.map(lambda leaf: new if leaf is old else leaf, tree)


def _copied(tree: Any) -> Any:
    """New dicts around the same arrays."""
    if not isinstance(tree, Mapping):
        return tree
    return {key: _copied(value) for key, value in tree.items()}


def clone(model: Any) -> Any:
    _require_bound(model)
    module, _ = model.unbind()
    variables = _copied(_collections(model))
    # As `bind` does, which in Flax 0.10 refuses the random streams of a scope.
    scope = Scope(variables, rngs=dict(model.scope.rngs), mutable=model.scope.mutable)
    return module.clone(parent=scope, _deep_clone=True)


@contextmanager
def _routing(model: Any, route: Any) -> Iterator[None]:
    """Send this model's calls through `route(path, module, function, args, kwargs)`."""
    prefix, active = tuple(model.scope.path), [None]

    def interceptor(function: Any, args: Any, kwargs: Any, context: Any) -> Any:
        scope = context.module.scope
        if context.method_name != "__call__" or scope is None:
            return function(*args, **kwargs)
        # Under a lifted transform a layer has variables of its own, but its caller is ours.
        has_our_variables = len(active) > 1 or scope.root._variables is model.scope.root._variables
        is_in_model = has_our_variables and scope.path[: len(prefix)] == prefix
        if not is_in_model or scope.path == active[-1]:  # the second is super().__call__
            return function(*args, **kwargs)
        active.append(scope.path)
        try:
            return route(join(*scope.path[len(prefix) :]), context.module, function, args, kwargs)
        finally:
            active.pop()

    with linen.intercept_methods(interceptor):
        yield


def _notes(model: Any) -> dict[str, FlaxLayer]:
    if id(model) not in _seen:
        weakref.finalize(model, _seen.pop, id(model), None)
    return _seen.setdefault(id(model), {})


@contextmanager
def wrapping(model: Any, around: Around) -> Iterator[None]:
    _require_bound(model)
    notes = _notes(model)

    def route(path: str, module: Any, function: Any, args: Any, kwargs: Any) -> Any:
        if path not in notes:
            notes[path] = describe(module)
        return around(path, function, args, kwargs)

    with _routing(model, route):
        yield


def _restore(tree: Any, saved: dict[Any, Any]) -> None:
    """In place, since the scopes of the layers share these dicts."""
    for key, value in list(tree.items()):
        if isinstance(value, dict):
            _restore(value, saved.get(key, {}))
        elif key in saved:
            tree[key] = saved[key]
        elif isinstance(value, int):  # the counter of a layer that was first called meanwhile
            tree[key] = 0
        else:
            del tree[key]


@contextmanager
def keeping_state(model: Any, rng: bool) -> Iterator[None]:
    """Mutable collections and the counters of random streams. Meanwhile, it notes the layers."""
    if model.scope is None:
        outermost = id(model) not in _seen
        _seen.setdefault(id(model), {})
        try:
            yield
        finally:
            if outermost:
                del _seen[id(model)]
        return
    scope = model.scope.root
    mutable = [tree for name, tree in scope._variables.items() if scope.is_mutable_collection(name)]
    kept = [scope.rng_counters, *mutable] if rng else mutable
    saved = [(tree, _copied(tree)) for tree in kept]
    try:
        with wrapping(model, lambda path, function, args, kwargs: function(*args, **kwargs)):
            yield
    finally:
        for tree, values in saved:
            _restore(tree, values)
