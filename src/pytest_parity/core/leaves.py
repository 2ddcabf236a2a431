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
class Pair:
    path: str
    ref: Any
    cand: Any
    problem: str = ""  # why the two cannot be compared, if they cannot
    cell: bool = False  # part of a table or a ragged list, where an empty value is ordinary
    absent: str | None = None  # the side that has nothing at this path
    visible: Array | None = None  # of two masked arrays, the elements that neither hides


@dataclass
class Pairing:
    pairs: list[Pair] = field(default_factory=list)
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
    walk = _Walk(is_tensor, tuple(ignore))
    walk.visit(ref, cand, _Position())
    return walk.found


@dataclass(frozen=True)
class _Position:
    path: str = ""
    ref_parents: tuple[int, ...] = ()
    cand_parents: tuple[int, ...] = ()
    cell: bool = False
    loose: bool = False  # inside an ordinary object, which holds more than outputs

    def at(self, key: Any) -> _Position:
        return replace(self, path=child_path(self.path, key))


class _Walk:
    def __init__(self, is_tensor: Callable[[Any], bool], ignore: tuple[str, ...]) -> None:
        self.is_tensor = is_tensor
        self.ignore = ignore
        self.found = Pairing()

    def visit(self, ref: Any, cand: Any, here: _Position) -> None:
        if self._ignores(here.path):
            return
        if here.loose and _is_placement(ref) and _is_placement(cand):
            return  # the tensors beside it show their own
        if _labels_differ(ref, cand):
            labels = ref.index.to_numpy(), cand.index.to_numpy()
            self.visit(labels[0], labels[1], replace(here.at("index"), cell=True))
        ref, cand = _unwrap(ref), _unwrap(cand)
        if ref is None and cand is None:
            self.found.valueless.append(here.path)
            return
        numeric = self._numeric(ref), self._numeric(cand)
        if numeric[0] is not None and numeric[1] is not None:
            self.found.pairs.append(_tensor_pair(numeric[0], numeric[1], here))
            return
        named = all(hasattr(type(side), "_fields") for side in (ref, cand))
        of_ref, of_cand = self._items(ref, named), self._items(cand, named)
        if of_ref is None or of_cand is None or _is_sequence(ref) != _is_sequence(cand):
            self._leaf(ref, cand, here)
            return
        if not isinstance(ref, (Mapping, tuple, list)) and not is_frame(ref):
            self._classes(ref, cand, here.at(CLASS).path)
        if not of_ref and not of_cand:
            self.found.valueless.append(here.path)
        inside = _Position(
            here.path,
            descend(ref, here.path, here.ref_parents),
            descend(cand, here.path, here.cand_parents),
            cell=here.cell or is_frame(ref) or isinstance(ref, list),
            loose=here.loose or not (children(ref) is not None or is_frame(ref)),
        )
        for key in {**of_ref, **of_cand}:
            if key in of_ref and key in of_cand:
                self.visit(of_ref[key], of_cand[key], inside.at(key))
            else:
                self._one_sided(inside.at(key).path, in_reference=key in of_ref)

    def _classes(self, ref: Any, cand: Any, path: str) -> None:
        """A normal and a Laplace distribution have the same attributes."""
        of_ref, of_cand = (None if isinstance(s, Mapping) else behaviour_of(s) for s in (ref, cand))
        if of_ref and of_cand and of_ref != of_cand and not self._ignores(path):
            problem = (
                f"the reference gives {self._describe(ref)} and the candidate "
                f"{self._describe(cand)}; if the two do the same, name {path!r} in ignore="
            )
            self.found.pairs.append(Pair(path, None, None, problem))

    def _one_sided(self, path: str, *, in_reference: bool) -> None:
        if not self._ignores(path):
            has, lacks = ("reference", "candidate") if in_reference else ("candidate", "reference")
            problem = f"only the {has} has {path!r}; if that is expected, name it in ignore="
            self.found.pairs.append(Pair(path, None, None, problem, absent=lacks))

    def _ignores(self, path: str) -> bool:
        ignored = matches(path, self.ignore)
        if ignored:
            self.found.ignored.append(path)
        return ignored

    def _numeric(self, value: Any) -> Any:
        """A tensor as it is, numbers and flat lists of them as an array, or else None."""
        if self.is_tensor(value):
            return value
        if isinstance(value, list) and value:
            if not all(isinstance(item, (*_NUMBERS, np.number, np.bool_)) for item in value):
                return self._stacked(value)
        elif not isinstance(value, _NUMBERS):
            return None
        array = np.asarray(value)
        return None if array.dtype.kind == "O" else array

    def _stacked(self, rows: list[Any]) -> Any:
        """Nested lists of numbers as one array, unless they are ragged."""
        first: Any = rows
        depth = 0
        while isinstance(first, list) and first and depth < MAX_RANK:
            first, depth = first[0], depth + 1
        if not isinstance(first, _NUMBERS) or not _rectangular(rows, depth):
            return None
        array = np.asarray(rows)
        return None if array.dtype.kind == "O" else array

    def _items(self, value: Any, named: bool) -> dict[Any, Any] | None:
        if self.is_tensor(value):
            # Lets an array meet a list that is ragged, empty or made of strings.
            return dict(enumerate(value)) if isinstance(value, np.ndarray) and value.ndim else None
        if is_frame(value):
            names = list(value.columns)
            return {
                name if names.index(name) == i else f"{name}#{i}": _cells(value.iloc[:, i])
                for i, name in enumerate(names)
            }
        if named:
            return dict(value._asdict())
        items = children(value)
        if items is not None:
            return {**beside_items(value, self.is_tensor), **items}
        attributes = attributes_of(value)
        if attributes is None or not _has_equality(value) or isinstance(value, SimpleNamespace):
            return attributes
        # Its `==` would ask a tensor for one truth value, and knows no tolerance.
        return attributes if any(map(self.is_tensor, leaves(attributes).values())) else None

    def _leaf(self, ref: Any, cand: Any, here: _Position) -> None:
        kinds = self._describe(ref), self._describe(cand)
        hidden = any(holds_tensors(side, self.is_tensor) for side in (ref, cand))
        if any(isinstance(side, Iterator) for side in (ref, cand)):
            problem = "a generator has no values yet; wrap it in list()"
        elif here.loose and callable(ref) and callable(cand) and not hidden:
            self.found.valueless.append(here.path)
            return
        elif kinds[0] != kinds[1]:
            problem = f"the reference gives {kinds[0]} and the candidate {kinds[1]}"
        elif _has_equality(ref) and children(ref) is None:
            problem = ""
        elif here.loose and not hidden and not is_sealed(ref):
            self.found.valueless.append(here.path)
            return
        else:
            problem = f"{kinds[0]} cannot be compared; return its tensors, or name it in ignore="
        self.found.pairs.append(Pair(here.path, ref, cand, problem))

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


def _tensor_pair(ref: Any, cand: Any, here: _Position) -> Pair:
    pair = Pair(here.path, ref, cand, cell=here.cell)
    masked = any(hasattr(side, "filled") and np.ma.is_masked(side) for side in (ref, cand))
    if not masked or tuple(ref.shape) != tuple(cand.shape):
        return pair
    of_ref, of_cand = (np.broadcast_to(np.ma.getmask(side), ref.shape) for side in (ref, cand))
    differing = np.count_nonzero(of_ref != of_cand)
    if differing:
        problem = f"the masks of these masked arrays differ at {differing:,} of their elements"
        return replace(pair, problem=problem)
    return replace(pair, visible=~of_ref)


def _is_sequence(value: Any) -> bool:
    return isinstance(value, (tuple, list, np.ndarray))


def _is_placement(value: Any) -> bool:
    """Whether this is a framework's dtype or device."""
    return isinstance(value, np.dtype) or type(value).__name__.lower() in ("dtype", "device")


def _labels_differ(ref: Any, cand: Any) -> bool:
    """Whether two tables, or two columns, of one length name their rows differently."""
    labelled = all(is_frame(side) or is_series(side) for side in (ref, cand))
    return labelled and len(ref) == len(cand) and not ref.index.equals(cand.index)


def _rectangular(value: Any, depth: int) -> bool:
    level = [value]
    for _ in range(depth):
        if not all(isinstance(row, list) and len(row) == len(level[0]) for row in level):
            return False
        level = [item for row in level for item in row]
    return all(isinstance(item, _NUMBERS) for item in level)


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


def _has_equality(value: Any) -> bool:
    """Whether `==` on this object says something about its value."""
    if hasattr(type(value), "__parity_attributes__") or callable(value):
        return False
    by_identity = isinstance(value, enum.Enum) or _is_placement(value)
    return by_identity or any("__eq__" in vars(kind) for kind in type(value).__mro__[:-1])
