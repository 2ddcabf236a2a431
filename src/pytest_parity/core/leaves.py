"""Walks two outputs in step, and pairs the values at their ends."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from types import SimpleNamespace
from typing import Any, Callable, Iterable, Iterator, Mapping

import numpy as np

from .objects import attributes_of, behaviour_of, beside_items, holds_tensors, is_sealed
from .tensors import Array
from .trees import child_path, children, descend, is_frame, is_series, leaves

_NUMBERS = (bool, int, float, complex)
# Lists of numbers that are nested deeper than this are compared row by row.
MAX_RANK = 8
# The path, inside an object, of its class.
CLASS = "__class__"


@dataclass(frozen=True)
class LeafPair:
    path: str
    ref: Any
    cand: Any
    problem: str = ""  # why the two cannot be compared, if they cannot
    cell: bool = False  # part of a table or a ragged list, where an empty value is ordinary
    absent: str | None = None  # the side that has nothing at this path
    visible: Array | None = None  # of two masked arrays, the elements that neither hides


@dataclass
class Pairing:
    pairs: list[LeafPair] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)
    valueless: list[str] = field(default_factory=list)  # None or empty on both sides, and the like


def matches(path: str, patterns: Iterable[str]) -> bool:
    """Whether a glob names this path or a container above it."""
    return any(
        path == glob or fnmatchcase(path, glob) or fnmatchcase(path, f"{glob}.*")
        for glob in patterns
    )


def pair_leaves(
    ref: Any, cand: Any, is_tensor: Callable[[Any], bool], ignore: Iterable[str] = ()
) -> Pairing:
    pairer = _Pairer(is_tensor, tuple(ignore))
    pairer.visit(ref, cand, _Position())
    return pairer.pairing


@dataclass(frozen=True)
class _Position:
    path: str = ""
    ref_parents: tuple[int, ...] = ()
    cand_parents: tuple[int, ...] = ()
    cell: bool = False
    loose: bool = False  # inside an ordinary object, which holds more than outputs

    def at(self, key: Any) -> _Position:
        return replace(self, path=child_path(self.path, key))

    def inside(self, ref: Any, cand: Any) -> _Position:
        """Among the items of these two."""
        is_container = children(ref) is not None or is_frame(ref)
        return _Position(
            self.path,
            descend(ref, self.path, self.ref_parents),
            descend(cand, self.path, self.cand_parents),
            cell=self.cell or is_frame(ref) or isinstance(ref, list),
            loose=self.loose or not is_container,
        )


class _Pairer:
    def __init__(self, is_tensor: Callable[[Any], bool], ignore: tuple[str, ...]) -> None:
        self.is_tensor = is_tensor
        self.ignore = ignore
        self.pairing = Pairing()

    def visit(self, ref: Any, cand: Any, here: _Position) -> None:
        if self._ignores(here.path):
            return
        if here.loose and _is_placement(ref) and _is_placement(cand):
            return  # the tensors beside it show their own
        if _labels_differ(ref, cand):
            index = replace(here.at("index"), cell=True)
            self.visit(ref.index.to_numpy(), cand.index.to_numpy(), index)
        ref, cand = _unwrap(ref), _unwrap(cand)
        if ref is None and cand is None:
            self.pairing.valueless.append(here.path)
            return
        ref_numbers, cand_numbers = self._numeric(ref), self._numeric(cand)
        if ref_numbers is not None and cand_numbers is not None:
            self.pairing.pairs.append(_tensor_pair(ref_numbers, cand_numbers, here))
        elif items := self._items_of_both(ref, cand):
            self._containers(ref, cand, *items, here)
        else:
            self._leaf(ref, cand, here)

    def _items_of_both(self, ref: Any, cand: Any) -> tuple[dict[Any, Any], dict[Any, Any]] | None:
        """None unless both have items, and both go by position or neither does."""
        are_named_tuples = all(hasattr(type(side), "_fields") for side in (ref, cand))
        ref_items = self._items(ref, are_named_tuples)
        cand_items = self._items(cand, are_named_tuples)
        if ref_items is None or cand_items is None or _is_sequence(ref) != _is_sequence(cand):
            return None
        return ref_items, cand_items

    def _containers(
        self,
        ref: Any,
        cand: Any,
        ref_items: dict[Any, Any],
        cand_items: dict[Any, Any],
        here: _Position,
    ) -> None:
        if not isinstance(ref, (Mapping, tuple, list)) and not is_frame(ref):
            self._classes(ref, cand, here.at(CLASS).path)
        if not ref_items and not cand_items:
            self.pairing.valueless.append(here.path)
        inside = here.inside(ref, cand)
        for key in {**ref_items, **cand_items}:
            if key not in cand_items:
                self._one_sided(inside.at(key).path, has="reference", lacks="candidate")
            elif key not in ref_items:
                self._one_sided(inside.at(key).path, has="candidate", lacks="reference")
            else:
                self.visit(ref_items[key], cand_items[key], inside.at(key))

    def _classes(self, ref: Any, cand: Any, path: str) -> None:
        """A normal and a Laplace distribution have the same attributes."""
        if isinstance(ref, Mapping) or isinstance(cand, Mapping):
            return
        ref_class, cand_class = behaviour_of(ref), behaviour_of(cand)
        if ref_class and cand_class and ref_class != cand_class and not self._ignores(path):
            problem = (
                f"the reference gives {self._describe(ref)} and the candidate "
                f"{self._describe(cand)}; if the two do the same, name {path!r} in ignore="
            )
            self.pairing.pairs.append(LeafPair(path, None, None, problem))

    def _one_sided(self, path: str, *, has: str, lacks: str) -> None:
        if not self._ignores(path):
            problem = f"only the {has} has {path!r}; if that is expected, name it in ignore="
            self.pairing.pairs.append(LeafPair(path, None, None, problem, absent=lacks))

    def _ignores(self, path: str) -> bool:
        ignored = matches(path, self.ignore)
        if ignored:
            self.pairing.ignored.append(path)
        return ignored

    def _numeric(self, value: Any) -> Any:
        """A tensor as it is, a number or regular lists of them as an array, or else None."""
        if self.is_tensor(value):
            return value
        if not (isinstance(value, _NUMBERS) or _is_list_of_numbers(value)):
            return None
        array = np.asarray(value)
        return None if array.dtype.kind == "O" else array  # an integer may be too large for it

    def _items(self, value: Any, is_named_tuple: bool) -> dict[Any, Any] | None:
        if self.is_tensor(value):
            # Lets an array meet a list that is ragged, empty or made of strings.
            return dict(enumerate(value)) if isinstance(value, np.ndarray) and value.ndim else None
        if is_frame(value):
            return _columns(value)
        if is_named_tuple:
            return dict(value._asdict())
        items = children(value)
        if items is not None:
            return {**beside_items(value, self.is_tensor), **items}
        return self._attributes(value)

    def _attributes(self, value: Any) -> dict[str, Any] | None:
        """None for an object that its own `==` compares better."""
        attributes = attributes_of(value)
        if attributes is None or not _has_equality(value) or isinstance(value, SimpleNamespace):
            return attributes
        # Its `==` would ask a tensor for one truth value, and knows no tolerance.
        return attributes if any(map(self.is_tensor, leaves(attributes).values())) else None

    def _leaf(self, ref: Any, cand: Any, here: _Position) -> None:
        if here.loose and self._are_machinery(ref, cand):
            self.pairing.valueless.append(here.path)
        else:
            self.pairing.pairs.append(LeafPair(here.path, ref, cand, self._problem(ref, cand)))

    def _are_machinery(self, ref: Any, cand: Any) -> bool:
        """An ordinary object may hold functions and helpers that have no value to compare."""
        for side in (ref, cand):
            if isinstance(side, Iterator) or holds_tensors(side, self.is_tensor):
                return False
        if callable(ref) and callable(cand):
            return True
        are_alike = self._describe(ref) == self._describe(cand)
        return are_alike and not _is_plain_value(ref) and not is_sealed(ref)

    def _problem(self, ref: Any, cand: Any) -> str:
        """Why `==` cannot compare the two, if it cannot."""
        if isinstance(ref, Iterator) or isinstance(cand, Iterator):
            return "a generator has no values yet; wrap it in list()"
        ref_kind, cand_kind = self._describe(ref), self._describe(cand)
        if ref_kind != cand_kind:
            return f"the reference gives {ref_kind} and the candidate {cand_kind}"
        if _is_plain_value(ref):
            return ""
        return f"{ref_kind} cannot be compared; return its tensors, or name it in ignore="

    def _describe(self, value: Any) -> str:
        if value is None:
            return "None"
        if isinstance(value, str):
            return "a string"
        if self.is_tensor(value):
            return f"a tensor of shape {tuple(value.shape)}"
        if isinstance(value, Mapping):
            return f"a mapping of {', '.join(map(str, list(value)[:6]))}"
        size = f" of {len(value)}" if isinstance(value, (tuple, list)) else ""
        name = behaviour_of(value) or type(value).__name__
        return f"{'an' if name[0] in 'aeiouAEIO' else 'a'} {name}{size}"


def _tensor_pair(ref: Any, cand: Any, here: _Position) -> LeafPair:
    pair = LeafPair(here.path, ref, cand, cell=here.cell)
    masked = any(hasattr(side, "filled") and np.ma.is_masked(side) for side in (ref, cand))
    if not masked or tuple(ref.shape) != tuple(cand.shape):
        return pair
    ref_hidden, cand_hidden = (
        np.broadcast_to(np.ma.getmask(side), ref.shape) for side in (ref, cand)
    )
    differing = np.count_nonzero(ref_hidden != cand_hidden)
    if differing:
        problem = f"the masks of these masked arrays differ at {differing:,} of their elements"
        return replace(pair, problem=problem)
    return replace(pair, visible=~ref_hidden)


def _is_sequence(value: Any) -> bool:
    return isinstance(value, (tuple, list, np.ndarray))


def _is_placement(value: Any) -> bool:
    """Whether this is a framework's dtype or device."""
    return isinstance(value, np.dtype) or type(value).__name__.lower() in ("dtype", "device")


def _labels_differ(ref: Any, cand: Any) -> bool:
    """Whether two tables, or two columns, of one length name their rows differently."""
    labelled = all(is_frame(side) or is_series(side) for side in (ref, cand))
    return labelled and len(ref) == len(cand) and not ref.index.equals(cand.index)


def _is_list_of_numbers(value: Any) -> bool:
    """Flat, or nested with no ragged row."""
    if not isinstance(value, list) or not value:
        return False
    if all(isinstance(item, (*_NUMBERS, np.number, np.bool_)) for item in value):
        return True
    first: Any = value
    depth = 0
    while isinstance(first, list) and first and depth < MAX_RANK:
        first, depth = first[0], depth + 1
    return isinstance(first, _NUMBERS) and _is_rectangular(value, depth)


def _is_rectangular(value: Any, depth: int) -> bool:
    level = [value]
    for _ in range(depth):
        if not all(isinstance(row, list) and len(row) == len(level[0]) for row in level):
            return False
        level = [item for row in level for item in row]
    return all(isinstance(item, _NUMBERS) for item in level)


def _columns(frame: Any) -> dict[Any, Any]:
    """pandas lets two columns have one name. The later one gets its position too."""
    names = list(frame.columns)
    columns = {}
    for position, name in enumerate(names):
        key = name if names.index(name) == position else f"{name}#{position}"
        columns[key] = _cells(frame.iloc[:, position])
    return columns


def _cells(column: Any) -> Any:
    """A pandas column's values. A missing string or integer is None, where a float's is NaN."""
    if not isinstance(column.dtype, np.dtype) and column.hasnans:
        return column.astype(object).where(column.notna(), None).to_numpy()
    return column.to_numpy()


def _unwrap(value: Any) -> Any:
    """A pandas column as its values, and an array of objects as lists."""
    if is_series(value):
        value = _cells(value)
    if isinstance(value, np.str_):
        return str(value)
    if isinstance(value, np.ndarray) and value.dtype.kind == "O":
        return value.tolist()
    return value


def _is_plain_value(value: Any) -> bool:
    return _has_equality(value) and children(value) is None


def _has_equality(value: Any) -> bool:
    """Whether `==` on this object says something about its value."""
    if hasattr(type(value), "__parity_attributes__") or callable(value):
        return False
    by_identity = isinstance(value, enum.Enum) or _is_placement(value)
    return by_identity or any("__eq__" in vars(kind) for kind in type(value).__mro__[:-1])
