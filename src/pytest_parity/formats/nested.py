"""Finds the state dict among everything else that a training checkpoint holds."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from ..phrases import listed
from .checkpoint import Checkpoint, Constant, Entry, Unread, by_name, held
from .dtypes import Array
from .limits import (
    NODES,
    REPEATED_NODES,
    VALUES,
    Budget,
    Damaged,
    check_name,
    check_nesting,
    name_budget,
)
from .training import Place, has_weights, is_progress, is_training_key, is_training_state

WHOLE = "."
"""The key that means every tensor in the file."""
MODELS = "*"
"""The key that means every tensor but the training state."""
MODULE = "module"
"""The kind of program that a pickled module is."""

_MODEL = re.compile(
    r"(.*[_-])?(model|state_dict|module|net|network|weights|params|ema)([_-].*|\d*)", re.IGNORECASE
)


class Ambiguous(Damaged):
    """A file holds several state dicts, and no key was given."""


class Tree(Protocol):
    """How to read nested objects, which may be in memory or in a pickle."""

    def is_tensor(self, node: Any) -> bool: ...

    def is_module(self, node: Any) -> bool: ...

    def children(self, node: Any) -> Mapping[Any, Any] | None: ...

    def attributes(self, node: Any) -> Mapping[Any, Any]:
        """What a module or a tensor carries that a state dict would leave out."""

    def scalar(self, node: Any) -> Any:
        """The number that a node stands for, None for a tensor, and anything else as it is."""

    def read(self, name: str, tensor: Any) -> list[Entry | Unread]: ...


def read_tree(root: Any, key: str | None, tree: Tree, label: str, format: str) -> Checkpoint:
    """The state dict's tensors under their own names, and those beside it under their paths."""
    found = _Contents(tree)
    found.gather(root)
    places = list(found.tensors)
    path = _choose(places, found.modules) if key is None else _follow(places, key)
    skipped = _left_out(places, path, key, found.modules)
    kept = [place for place in places if not _is_under(place, skipped)]
    inside = {".".join(place[len(path) :]) for place in kept if place[: len(path)] == path}

    def name_of(place: Place) -> str:
        if place[: len(path)] == path:
            return ".".join(place[len(path) :]) or "tensor"
        return "../" * (".".join(place) in inside) + ".".join(place)

    def wanted(place: Place) -> bool:
        return (place[: len(path)] == path or key is None) and not _is_under(place, skipped)

    checkpoint = Checkpoint(
        label, format, {}, ".".join(path) or None, tuple(map(".".join, skipped))
    )
    checkpoint.programs = {MODULE} if found.modules else set()
    for place in kept:
        checkpoint.add(tree.read(name_of(place), found.tensors[place]))
    for place, tensor in found.attributes.items():
        if wanted(place):
            checkpoint.add(_as_constants(tree.read(name_of(place), tensor)))
    for place, array in found.numbers.items():
        # A list of floats, or bytes, may be a weight. A shape or a count is not.
        bulk = array.size > 1 and array.dtype.kind in "fcu"
        if wanted(place) and not any(_is_the_runs(part, bulk=bulk) for part in place):
            entry = held(name_of(place), array, array.dtype.name)
            in_state_dict = place[: len(path)] == path and not _is_under(place, found.modules)
            is_weight = in_state_dict and (bulk or "." in "".join(place[-1:]))
            checkpoint.add([entry if is_weight else by_name(entry)])
    return checkpoint


def _is_the_runs(name: str, *, bulk: bool) -> bool:
    return is_training_state(name, []) or (not bulk and is_training_key(name))


def _as_constants(read: list[Entry | Unread]) -> Iterator[Constant | Unread]:
    return (by_name(each, MODULE) if isinstance(each, Entry) else each for each in read)


def _is_under(place: Place, tops: Mapping[Place, None]) -> bool:
    return any(place[:depth] in tops for depth in range(len(place) + 1))


@dataclass
class _Contents:
    """Everything in a tree that holds values, by its place."""

    tree: Tree
    tensors: dict[Place, Any] = field(default_factory=dict)
    attributes: dict[Place, Any] = field(default_factory=dict)
    numbers: dict[Place, Array] = field(default_factory=dict)
    modules: dict[Place, None] = field(default_factory=dict)
    _carried: list[tuple[Any, Place]] = field(default_factory=list)
    _seen: dict[int, Any] = field(default_factory=dict)  # keeps each alive, so its id stays its own
    _above: list[int] = field(default_factory=list)
    _objects: Budget = field(default_factory=lambda: Budget(NODES, "objects"))
    _repeats: Budget = field(default_factory=lambda: Budget(REPEATED_NODES, "repeated objects"))
    _listed_numbers: Budget = field(default_factory=lambda: Budget(VALUES, "numbers in lists"))
    _names: Budget = field(default_factory=name_budget)

    def gather(self, root: Any) -> None:
        self._visit(root, (), carried=False)
        # Attributes come last, as many only point again at what has a better name.
        for node, place in self._carried:
            self._visit(node, place, carried=True)

    def _visit(self, node: Any, place: Place, *, carried: bool) -> None:
        if (array := _as_numbers(self.tree.scalar(node))) is not None:
            if isinstance(node, (list, tuple)):  # which are copied each time that they are met
                self._listed_numbers.spend(array.size)
            self._count_name(place)
            self.numbers[place] = array
            return
        if id(node) in (self._seen if carried else self._above):  # configurations hold cycles
            return
        is_repeat = id(node) in self._seen
        self._seen[id(node)] = node
        attributes = self.tree.attributes(node)
        self._carried += [(each, _below(place, name, 0)) for name, each in attributes.items()]
        if self.tree.is_module(node):
            self.modules[place] = None
        is_tensor = self.tree.is_tensor(node)
        if is_tensor:
            self._count_name(place)
        below = {} if is_tensor else self.tree.children(node) or {}
        if (
            is_tensor
            and (self.attributes if carried else self.tensors).setdefault(place, node) is not node
        ):
            raise Damaged(f"two of its tensors are both named {'.'.join(place)!r}")
        if below:
            check_nesting(len(place) + 1)
        self._objects.spend(len(below) + len(attributes))
        if is_repeat:
            self._repeats.spend(len(below) + len(attributes))
        self._above.append(id(node))
        for index, (name, child) in enumerate(below.items()):
            self._visit(child, _below(place, name, index), carried=carried)
        self._above.pop()

    def _count_name(self, place: Place) -> None:
        length = sum(map(len, place))
        check_name(length)
        self._names.spend(length)


def _below(place: Place, name: Any, index: int) -> Place:
    return (*place, str(name if isinstance(name, (str, int)) else index))


def _as_numbers(node: Any) -> Array | None:
    if isinstance(node, (bytes, bytearray)):
        return np.frombuffer(node, np.uint8)
    if isinstance(node, np.generic):
        return np.asarray(node) if node.dtype.kind in "biufc" else None
    items = node if isinstance(node, (list, tuple)) and node else [node]
    if not all(type(item) in (bool, int, float, complex) for item in items):
        return None
    array = np.array(node)
    return np.frombuffer(repr(node).encode(), np.uint8) if array.dtype == object else array


def _left_out(
    places: list[Place], path: Place, key: str | None, modules: Mapping[Place, None]
) -> dict[Place, None]:
    """What a given key leaves out, or else the training state."""
    branches: dict[Place, list[Place]] = {}
    for place in places:
        depth = next((n for n, part in enumerate(path) if place[n : n + 1] != (part,)), None)
        if depth is not None:
            branches.setdefault(place[: depth + 1], []).append(place[depth:])
        elif not path and len(place) > 1 and key in (None, MODELS) and () not in modules:
            branches.setdefault(place[:1], []).append(place)
    return {
        top: None
        for top, below in branches.items()
        if key not in (None, MODELS) or is_training_state(top[-1], below)
    }


def _groups(places: list[Place]) -> dict[str, list[Place]]:
    groups: dict[str, list[Place]] = {}
    for place in places:
        if len(place) > 1:
            groups.setdefault(place[0], []).append(place[1:])
    return groups


def _choose(places: list[Place], modules: Mapping[Place, None], above: Place = ()) -> Place:
    groups = _groups(places)
    models = [name for name in groups if not is_training_key(name) and not is_progress(name)]
    if "batch_stats" in groups:  # Flax keeps these beside the parameters of the same model
        return ()
    # Dotted names beside a nested entry mean that this level is the state dict already.
    flat = any(len(place) == 1 and "." in place[0] for place in places)
    if above in modules or flat or not models or all(has_weights([(name,)]) for name in models):
        return ()
    named = {name: None for name in models if _MODEL.fullmatch(name)}
    copies = _copies([groups[name] for name in models])
    rivals = models
    if named:
        # Beside the one model there may be statistics or tables, which are no rival to it.
        model = set(groups[next(iter(named))])
        rivals = [name for name in models if name in named or _is_state_dict(groups[name], model)]
    if len(rivals) == 1 and not copies:
        loose = sum(len(place) == 1 for place in places)
        if named or not loose or len(groups) > 1:
            (name,), inner = rivals, groups[rivals[0]]
            # It goes on down only through names such as `state_dict`, never through a layer's.
            wraps = any(map(_MODEL.fullmatch, _groups(inner)))
            return (name, *(_choose(inner, modules, (*above, name)) if wraps else ()))
    elif named or copies:
        raise Ambiguous(
            f"it holds {len(models)} possible state dicts, {_listed(models)}; choose one with "
            f"key={models[0]!r} (--key {models[0]} on the command line), or {MODELS!r} for all"
        )
    return ()


def _is_state_dict(places: list[Place], model: set[Place]) -> bool:
    return has_weights(places) or not model.isdisjoint(places)


def _copies(groups: list[list[Place]]) -> bool:
    """Whether two are state dicts of one architecture, such as a student and its teacher."""
    flat = [tuple(group) for group in groups if any("." in place[0] for place in group)]
    return len(set(flat)) < len(flat)


def _follow(places: list[Place], key: str) -> Place:
    for place in places:
        for depth in range(1, len(place)):
            if key in (".".join(place[:depth]), "/".join(place[:depth])):
                return place[:depth]
    groups = _groups(places)
    if key in (WHOLE, MODELS) or not groups:  # one key serves a nested file and a flat one
        return ()
    raise Damaged(
        f"it has no state dict under {key!r}; it has tensors under {_listed(list(groups))}"
    )


def _listed(names: list[str]) -> str:
    return listed([repr(name) for name in names], most=8)
