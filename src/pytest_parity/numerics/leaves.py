"""Walks two outputs in step, and pairs the values at their ends."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, Callable, Iterable, Iterator, Mapping

import numpy as np

from .trees import child_path, children, descend, is_frame

_NUMBERS = (bool, int, float, complex)


@dataclass(frozen=True)
class Pair:
    path: str
    ref: Any
    cand: Any
    problem: str = ""  # why the two cannot be compared, if they cannot
    cell: bool = False  # part of a table or a ragged list, where an empty value is ordinary
    absent: str | None = None  # the side that has nothing at this path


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


def attributes_of(value: Any) -> dict[str, Any] | None:
    """The state of an ordinary object, such as a decoder's cache."""
    if hasattr(type(value), "__parity_attributes__"):
        found: dict[str, Any] | None = value.__parity_attributes__()
        return found
    if callable(value) or isinstance(value, (Iterator, enum.Enum)):
        return None
    return dict(getattr(value, "__dict__", {})) or None


def pair_leaves(
    ref: Any, cand: Any, is_tensor: Callable[[Any], bool], ignore: Iterable[str] = ()
) -> Pairing:
    walk = _Walk(is_tensor, tuple(ignore))
    walk.visit(ref, cand, "", (), (), cell=False, loose=False)
    return walk.found


class _Walk:
    def __init__(self, is_tensor: Callable[[Any], bool], ignore: tuple[str, ...]) -> None:
        self.is_tensor = is_tensor
        self.ignore = ignore
        self.found = Pairing()

    def visit(
        self,
        ref: Any,
        cand: Any,
        path: str,
        ref_parents: tuple[int, ...],
        cand_parents: tuple[int, ...],
        *,
        cell: bool,
        loose: bool,
    ) -> None:
        """`loose` is true inside an ordinary object, which holds more than outputs."""
        if self._ignores(path):
            return
        if ref is None and cand is None:
            self.found.valueless.append(path)
            return
        ref, cand = _unwrap(ref), _unwrap(cand)
        numeric = self._numeric(ref), self._numeric(cand)
        if numeric[0] is not None and numeric[1] is not None:
            self.found.pairs.append(Pair(path, *numeric, cell=cell))
            return
        named = all(hasattr(type(side), "_fields") for side in (ref, cand))
        ours, theirs = self._items(ref, named), self._items(cand, named)
        if ours is None or theirs is None or ((0 in ours) != (0 in theirs) and ours and theirs):
            self._leaf(ref, cand, path, loose)
            return
        parents = descend(ref, path, ref_parents), descend(cand, path, cand_parents)
        table = is_frame(ref)
        if table and is_frame(cand) and len(ref) == len(cand) and not ref.index.equals(cand.index):
            index = child_path(path, "index")
            self.visit(
                ref.index.to_numpy(), cand.index.to_numpy(), index, *parents, cell=True, loose=loose
            )
        if not ours and not theirs:
            self.found.valueless.append(path)
        cell = cell or table or isinstance(ref, list)
        loose = loose or (children(ref) is None and not table)
        for key in {**ours, **theirs}:
            inner = child_path(path, key)
            if key in ours and key in theirs:
                self.visit(ours[key], theirs[key], inner, *parents, cell=cell, loose=loose)
            elif not self._ignores(inner):
                side, absent = ("reference", "candidate")[:: 1 if key in ours else -1]
                problem = f"only the {side} has {inner!r}; if that is expected, name it in ignore="
                self.found.pairs.append(Pair(inner, None, None, problem, absent=absent))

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

    def _stacked(self, rows: list[Any], depth: int = 0) -> Any:
        """Nested lists of numbers as one array, unless they are ragged."""
        first: Any = rows
        while isinstance(first, list) and first and depth < 8:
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
                name if names.index(name) == i else f"{name}#{i}": value.iloc[:, i]
                for i, name in enumerate(names)
            }
        if named:
            return dict(value._asdict())
        items = children(value)
        return attributes_of(value) if items is None and not _has_equality(value) else items

    def _leaf(self, ref: Any, cand: Any, path: str, loose: bool) -> None:
        kinds = self._describe(ref), self._describe(cand)
        if any(isinstance(side, Iterator) for side in (ref, cand)):
            problem = "a generator has no values yet; wrap it in list()"
        elif kinds[0] != kinds[1]:
            problem = f"the reference gives {kinds[0]} and the candidate {kinds[1]}"
        elif _has_equality(ref) and children(ref) is None:
            problem = ""
        elif loose:
            self.found.valueless.append(path)
            return
        else:
            problem = f"{kinds[0]} cannot be compared; return its tensors, or name it in ignore="
        self.found.pairs.append(Pair(path, ref, cand, problem))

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
        return f"a {type(value).__name__}{size}"


def _rectangular(value: Any, depth: int) -> bool:
    level = [value]
    for _ in range(depth):
        if not all(isinstance(row, list) and len(row) == len(level[0]) for row in level):
            return False
        level = [item for row in level for item in row]
    return all(isinstance(item, _NUMBERS) for item in level)


def _unwrap(value: Any) -> Any:
    """A pandas column as its values, and an array of objects as lists."""
    if type(value).__name__ == "Series" and hasattr(value, "to_numpy"):
        value = value.to_numpy()
    if isinstance(value, np.str_):
        return str(value)
    if isinstance(value, np.ndarray) and value.dtype.kind == "O":
        return value.tolist()
    return value


def _has_equality(value: Any) -> bool:
    """Whether `==` on this object says something about its value."""
    if hasattr(type(value), "__parity_attributes__") or callable(value):
        return False
    return isinstance(value, enum.Enum) or type(value).__eq__ is not object.__eq__
