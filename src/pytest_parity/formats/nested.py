"""Reads the tensors and numbers in a tree of nested objects, such as a training checkpoint."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from ..core.tensors import Array
from .checkpoint import Checkpoint, Constant, Entry, Unread, by_name, held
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
from .state_dicts import StateDict, find_state_dict, is_under
from .training import KeyPath, is_training_key, is_training_state

MODULE = "module"
"""The kind of program that a pickled module is."""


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
    contents = _Contents(tree)
    contents.gather(root)
    state_dict = find_state_dict(list(contents.tensors), key, contents.modules)
    checkpoint = Checkpoint(label, format, {})
    checkpoint.key = ".".join(state_dict.path) or None
    checkpoint.skipped = tuple(map(".".join, state_dict.left_out))
    if contents.modules:
        checkpoint.programs.add(MODULE)

    for place, tensor in contents.tensors.items():
        if not state_dict.leaves_out(place):
            checkpoint.add(tree.read(state_dict.name_of(place), tensor))
    for place, tensor in contents.attributes.items():
        if state_dict.wants(place):
            checkpoint.add(map(_as_constant, tree.read(state_dict.name_of(place), tensor)))
    checkpoint.add(_plain_numbers(contents, state_dict))
    return checkpoint


def _plain_numbers(contents: _Contents, state_dict: StateDict) -> Iterator[Entry | Constant]:
    """Those that are no tensors, as weights or as constants, but for the training run's own."""
    for place, array in contents.numbers.items():
        # A list of floats, or bytes, may be a weight. A shape or a count is not.
        is_bulk = array.size > 1 and array.dtype.kind in "fcu"
        if not state_dict.wants(place) or _belongs_to_the_run(place, is_bulk=is_bulk):
            continue
        entry = held(state_dict.name_of(place), array, array.dtype.name)
        is_member = state_dict.holds(place) and not is_under(place, contents.modules)
        has_dotted_name = bool(place) and "." in place[-1]
        yield entry if is_member and (is_bulk or has_dotted_name) else by_name(entry)


def _belongs_to_the_run(place: KeyPath, *, is_bulk: bool) -> bool:
    if any(is_training_state(name, []) for name in place):
        return True
    return not is_bulk and any(map(is_training_key, place))


def _as_constant(item: Entry | Unread) -> Constant | Unread:
    return by_name(item, MODULE) if isinstance(item, Entry) else item


@dataclass
class _Contents:
    """Everything in a tree that holds values, by its place."""

    tree: Tree
    tensors: dict[KeyPath, Any] = field(default_factory=dict)
    attributes: dict[KeyPath, Any] = field(default_factory=dict)
    numbers: dict[KeyPath, Array] = field(default_factory=dict)
    modules: set[KeyPath] = field(default_factory=set)
    _carried: list[tuple[Any, KeyPath]] = field(default_factory=list)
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

    def _visit(self, node: Any, place: KeyPath, *, carried: bool) -> None:
        if (array := _as_numbers(self.tree.scalar(node))) is not None:
            self._keep_numbers(node, array, place)
            return
        if id(node) in (self._seen if carried else self._above):  # configurations hold cycles
            return
        attributes = self.tree.attributes(node)
        for name, attribute in attributes.items():
            self._carried.append((attribute, _below(place, name, 0)))
        if self.tree.is_module(node):
            self.modules.add(place)
        children: Mapping[Any, Any] = {}
        if self.tree.is_tensor(node):
            self._keep_tensor(node, place, self.attributes if carried else self.tensors)
        else:
            children = self.tree.children(node) or {}
        if children:
            check_nesting(len(place) + 1)
        self._count_members(node, len(children) + len(attributes))
        self._above.append(id(node))
        for index, (name, child) in enumerate(children.items()):
            self._visit(child, _below(place, name, index), carried=carried)
        self._above.pop()

    def _keep_numbers(self, node: Any, array: Array, place: KeyPath) -> None:
        if isinstance(node, (list, tuple)):  # which are copied each time that they are met
            self._listed_numbers.spend(array.size)
        self._count_name(place)
        self.numbers[place] = array

    def _keep_tensor(self, tensor: Any, place: KeyPath, table: dict[KeyPath, Any]) -> None:
        self._count_name(place)
        if table.setdefault(place, tensor) is not tensor:
            raise Damaged(f"two of its tensors are both named {'.'.join(place)!r}")

    def _count_members(self, node: Any, members: int) -> None:
        self._objects.spend(members)
        if id(node) in self._seen:
            self._repeats.spend(members)
        self._seen[id(node)] = node

    def _count_name(self, place: KeyPath) -> None:
        length = sum(map(len, place))
        check_name(length)
        self._names.spend(length)


def _below(place: KeyPath, name: Any, index: int) -> KeyPath:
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
    if array.dtype == object:  # an integer of over 64 bits is compared as its digits
        return np.frombuffer(repr(node).encode(), np.uint8)
    return array
