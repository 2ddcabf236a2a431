"""Flax linen models, bound to their variables.

A compact module makes its layers anew in each call. Until a check has seen it run, all that is
known of them is their names and their variables.
"""

from __future__ import annotations

import re
import weakref
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Iterator, Mapping

import jax
from flax import linen
from flax.core import FrozenDict, Scope, meta, unfreeze

from ...core.modules import join
from ...errors import UsageError
from .parts import Around, Held, Part, describe, kind_named

_PASSING = ("intermediates", "cache", "perturbations")
_AUTOMATIC = re.compile(r"([A-Z]\w*)_\d+")
_PROJECTIONS = {"query", "key", "value", "out"}

# By a model's id: the layers that it was seen to call, in order.
_seen: dict[int, dict[str, Part]] = {}


def _require_bound(model: Any) -> None:
    if model.scope is None:
        name = type(model).__name__
        raise UsageError(f"this linen {name} has no variables; pass module.bind(variables)")


def _collections(model: Any) -> dict[str, Any]:
    """Each collection's tree for this module, which may be a part of a larger model."""
    found = {}
    for name, tree in model.scope.root._variables.items():
        for key in model.scope.path:
            tree = tree.get(key, {})
        if name not in _PASSING and isinstance(tree, Mapping):
            found[name] = tree
    return found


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


def parts(model: Any) -> dict[str, Part]:
    if model.scope is None and id(model) in _seen:  # a stage that calls `apply` itself
        return {"": describe(model)}
    _require_bound(model)
    held: dict[str, list[Held]] = {"": []}
    for collection, whole in _collections(model).items():
        for path, tree in _trees(whole):
            values = ((k, meta.unbox(v)) for k, v in tree.items() if not isinstance(v, Mapping))
            held.setdefault(path, []).extend(
                Held(role, value, collection == "params", (collection, path, role))
                for role, value in values
                if hasattr(value, "dtype")
            )
    known = dict(_seen.get(id(model), {}))
    for path, module in _declared(clone(model)):  # a clone, since `setup` keeps what it reads
        known[path] = describe(module)
        module._try_setup()
    rank = {
        path: i for i, path in enumerate({"": None, **_seen.get(id(model), {}), **held, **known})
    }

    def lineage(path: str) -> list[int]:
        keys = path.split(".") if path else []
        return [rank.get(".".join(keys[: n + 1]), 0) for n in range(len(keys))]

    return {
        path: replace(known.get(path) or _guess(path, held), held=tuple(held.get(path, ())))
        for path in sorted(rank, key=lineage)
    }


def _guess(path: str, held: dict[str, list[Held]]) -> Part:
    parent, _, name = path.rpartition(".")
    automatic = _AUTOMATIC.fullmatch(name)
    if automatic and kind_named(automatic[1]) != "other":
        return Part(automatic[1], kind_named(automatic[1]))
    ranks = {each.role: each.value.ndim for each in held[path]}
    if name in _PROJECTIONS and all(join(parent, each) in held for each in _PROJECTIONS):
        axis = (-2, -1) if name == "out" and ranks.get("kernel") == 3 else -1
        return Part("DenseGeneral", "dense", {"axis": axis})
    if "kernel" in ranks and set(ranks) <= {"kernel", "bias"}:
        stock = "Conv" if ranks["kernel"] > 2 and ranks.get("bias", 1) == 1 else "Dense"
    elif set(ranks) == {"embedding"}:
        stock = "Embed"
    elif {"mean", "var"} <= set(ranks):
        stock = "BatchNorm"
    elif "scale" in ranks and set(ranks) <= {"scale", "bias"}:
        stock = "LayerNorm"
    else:
        return Part(automatic[1] if automatic else "Module")
    return Part(stock, kind_named(stock))


def wiring(model: Any) -> dict[str, tuple[str, ...]]:
    """Not known. If the variables were sorted by name, not even their order is a clue."""
    if model.scope is None or _seen.get(id(model)):
        return {}
    trees = dict(_trees(_collections(model).get("params", {})))
    chosen = [
        {re.sub(r"\d+", "", k) for k in tree if join(path, k) in trees and not _AUTOMATIC.match(k)}
        for path, tree in trees.items()
    ]
    is_sorted = all(list(tree) == sorted(tree) for tree in trees.values())
    return dict.fromkeys(trees, ()) if is_sorted and max(map(len, chosen)) > 1 else {}


def _locate(model: Any, name: str) -> tuple[Any, str]:
    waiting = [(tree, name) for tree in _collections(model).values()]
    for tree, rest in waiting:
        if rest in tree and not isinstance(tree[rest], Mapping):
            return tree, rest
        waiting += [(tree[key], rest[len(key) + 1 :]) for key in tree if rest.startswith(f"{key}.")]
    raise KeyError(name)


def get(model: Any, name: str) -> Any:
    tree, key = _locate(model, name)
    return meta.unbox(tree[key])


def put(model: Any, name: str, value: Any) -> None:
    top = model
    while isinstance(top.parent, linen.Module):
        top = top.parent
    modules = [module for _, module in _declared(top)]
    variables = top.scope._variables
    for collection in [key for key, tree in variables.items() if isinstance(tree, FrozenDict)]:
        variables[collection] = unfreeze(variables[collection])
        for module in modules[1:]:  # a layer's scope remembers its part of the collection
            module.scope._variables.pop(collection, None)
    tree, key = _locate(model, name)
    old = meta.unbox(tree[key])
    tree[key] = meta.replace_boxed(tree[key], value)
    for module in modules:  # a parameter that `setup` declared is an attribute too
        if join(*module.scope.path[len(model.scope.path) :], key) == name:
            for attribute, held in vars(module).items():
                if any(leaf is old for leaf in jax.tree.leaves(held)):
                    vars(module)[attribute] = jax.tree.map(lambda x: value if x is old else x, held)


def _copied(tree: Any) -> Any:
    return {k: _copied(v) for k, v in tree.items()} if isinstance(tree, Mapping) else tree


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
        ours = len(active) > 1 or scope.root._variables is model.scope.root._variables
        if not ours or scope.path[: len(prefix)] != prefix or scope.path == active[-1]:
            return function(*args, **kwargs)
        active.append(scope.path)
        try:
            return route(join(*scope.path[len(prefix) :]), context.module, function, args, kwargs)
        finally:
            active.pop()

    with linen.intercept_methods(interceptor):
        yield


def _notes(model: Any) -> dict[str, Part]:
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
    saved = [(tree, _copied(tree)) for tree in [scope.rng_counters] * rng + mutable]
    try:
        with wrapping(model, lambda path, function, args, kwargs: function(*args, **kwargs)):
            yield
    finally:
        for tree, values in saved:
            _restore(tree, values)
