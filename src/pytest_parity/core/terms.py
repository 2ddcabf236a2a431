"""The one formula for a weight that is made from others.

A term stands in for an array, so a layout or a user's rule builds one by plain numpy code:
`Term.read("fc.weight", (6, 4))[:3].T`. Nothing is read or computed until `values` is called.
`weights/formulas/` inverts a term, and writes it as code or in words.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Callable, Iterator, Optional, Sequence, Tuple, Union

import numpy as np

from .tensors import Array

Shape = Tuple[int, ...]
Read = Callable[[str], Array]
"""Gives the values of a weight, by its name."""
Index = Tuple[Union[int, Tuple[Optional[int], Optional[int], Optional[int]]], ...]
"""For each axis a position, or the start, stop and step of a slice, which cannot be hashed."""
WHOLE_AXIS = (None, None, None)


@dataclass(frozen=True)
class Term:
    """One step, and the terms that it is made from.

    | `op`               | `how`                                             |
    |--------------------|---------------------------------------------------|
    | read               | The name of a weight                              |
    | number, full       | The value                                         |
    | transpose          | The order of the axes                             |
    | index              | An `Index`                                        |
    | concatenate, stack | The axis                                          |
    | ufunc              | Its name in numpy                                 |
    | label              | Words for what the steps inside it do             |
    | call               | A function of arrays, whose steps are not known   |
    | reshape, norm      | Nothing: the term's shape says it all             |
    | zeros_like         | Nothing                                           |
    """

    op: str
    shape: Shape
    args: tuple[Term, ...] = ()
    how: Any = None

    @classmethod
    def read(cls, name: str, shape: Shape) -> Term:
        return cls("read", shape, how=name)

    @classmethod
    def full(cls, shape: Shape, value: float) -> Term:
        return cls("full", shape, how=value)

    def named(self, label: str) -> Term:
        """The same values. A script calls the function that makes them by this label."""
        return Term("label", self.shape, (self,), label)

    def values(self, read: Read) -> Array:
        """Each weight is read once, however many steps use it."""
        weights = {name: read(name) for name in self.sources}
        return np.asarray(_computed(self, weights))

    def walk(self) -> Iterator[Term]:
        """Each step once, those that it is made from first."""
        steps: list[Term] = []
        for arg in self.args:
            steps.extend(arg.walk())
        return iter(dict.fromkeys([*steps, self]))

    @cached_property
    def sources(self) -> tuple[str, ...]:
        return tuple(step.how for step in self.walk() if step.op == "read")

    def rewritten(self, change: Callable[[Term], Term | None]) -> Term:
        """With `change(step)` for each outermost step at which that is not None."""
        changed = change(self)
        if changed is not None:
            return changed
        return replace(self, args=tuple(arg.rewritten(change) for arg in self.args))

    def reading(self, term_for: Callable[[str], Term | None]) -> Term:
        """With `term_for(name)` in the place of each weight for which that is not None."""
        return self.rewritten(lambda step: term_for(step.how) if step.op == "read" else None)

    # The rest is as much of an array's interface as layouts and rules use.

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def T(self) -> Term:
        return self.transpose()

    def __len__(self) -> int:
        return self.shape[0]

    def reshape(self, *shape: Any) -> Term:
        new_shape = _blank(self.shape).reshape(*shape).shape
        if self.op == "full":
            return replace(self, shape=new_shape)
        inner = self.args[0] if self.op == "reshape" else self
        if inner.shape == new_shape:
            return inner
        return Term("reshape", new_shape, (inner,))

    def ravel(self) -> Term:
        return self.reshape(-1)

    def squeeze(self, axis: Any = None) -> Term:
        return self.reshape(_blank(self.shape).squeeze(axis).shape)

    def transpose(self, *axes: Any) -> Term:
        if len(axes) == 1 and not isinstance(axes[0], int):
            axes = axes[0]
        order = tuple(int(axis) % self.ndim for axis in axes or reversed(range(self.ndim)))
        shape = tuple(self.shape[axis] for axis in order)
        inner = self
        if self.op == "transpose":
            inner = self.args[0]
            order = tuple(self.how[axis] for axis in order)
        long_axes = [axis for axis in order if inner.shape[axis] > 1]
        moves_no_value = long_axes == sorted(long_axes) or self.op == "full"
        if moves_no_value:
            return inner.reshape(shape)
        return Term("transpose", shape, (inner,), order)

    def swapaxes(self, first: int, second: int) -> Term:
        order = list(range(self.ndim))
        order[first], order[second] = order[second], order[first]
        return self.transpose(order)

    def __getitem__(self, key: Any) -> Term:
        shape = _blank(self.shape)[key].shape
        index = _as_index(key, self.ndim)
        picked = _blank(self.shape)[as_key(index)].shape
        has_plain_slices = all(not isinstance(item, int) and not item[2] for item in index)
        if has_plain_slices and picked == self.shape:
            return self.reshape(shape)
        return Term("index", picked, (self,), index).reshape(shape)

    def __add__(self, other: Any) -> Term:
        return ufunc("add", self, other)

    def __sub__(self, other: Any) -> Term:
        return ufunc("subtract", self, other)

    def __mul__(self, other: Any) -> Term:
        return ufunc("multiply", self, other)

    def __truediv__(self, other: Any) -> Term:
        return ufunc("divide", self, other)

    def __neg__(self) -> Term:
        return ufunc("negative", self)

    __radd__ = __add__
    __rmul__ = __mul__

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        known = _NUMPY_FUNCTIONS.get(function.__name__)
        return known(*args, **kwargs) if known else NotImplemented

    def __array_ufunc__(self, function: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        if method != "__call__" or kwargs:
            return NotImplemented
        return ufunc(function.__name__, *args)


def ufunc(name: str, *operands: Any) -> Term:
    """numpy's function of that name, of terms and numbers."""
    terms = tuple(
        operand if isinstance(operand, Term) else Term("number", (), how=float(operand))
        for operand in operands
    )
    shape = np.broadcast(*(_blank(term.shape) for term in terms)).shape
    return Term("ufunc", shape, terms, name)


def concatenate(parts: Sequence[Term], axis: int = 0) -> Term:
    first = parts[0]
    axis %= first.ndim
    if len(parts) == 1:
        return first
    length = sum(part.shape[axis] for part in parts)
    shape = (*first.shape[:axis], length, *first.shape[axis + 1 :])
    return Term("concatenate", shape, tuple(parts), axis)


def stack(parts: Sequence[Term], axis: int = 0) -> Term:
    first = parts[0]
    axis %= first.ndim + 1
    shape = (*first.shape[:axis], len(parts), *first.shape[axis:])
    return Term("stack", shape, tuple(parts), axis)


def blocks(term: Term, lengths: Sequence[int], axis: int = 0) -> list[Term]:
    """The blocks of these lengths that lie end to end along an axis."""
    earlier_axes = (slice(None),) * (axis % term.ndim)
    cut = []
    start = 0
    for length in lengths:
        cut.append(term[(*earlier_axes, slice(start, start + length))])
        start += length
    return cut


def moveaxis(term: Term, source: Any, destination: Any) -> Term:
    # Each axis is given its number as its length, so the new shape tells where it went.
    marked = _blank(tuple(range(1, term.ndim + 1)))
    return term.transpose([length - 1 for length in np.moveaxis(marked, source, destination).shape])


def flip(term: Term, axis: int | tuple[int, ...]) -> Term:
    index = [slice(None)] * term.ndim
    for flipped in axis if isinstance(axis, tuple) else (axis,):
        index[flipped] = slice(None, None, -1)
    return term[tuple(index)]


def norm_of(direction: Term, shape: Shape) -> Term:
    """Weight norm's norm, over the axes that a gain of this shape does not keep."""
    return Term("norm", shape, (direction,))


def summed_axes(norm: Term) -> tuple[int, ...]:
    axes = range(norm.args[0].ndim)
    if not norm.shape:
        return tuple(axes)
    return tuple(axis for axis in axes if norm.shape[axis] == 1)


def as_key(index: Index) -> tuple[int | slice, ...]:
    return tuple(item if isinstance(item, int) else slice(*item) for item in index)


def _as_index(key: Any, ndim: int) -> Index:
    """Without new axes, which a reshape adds afterwards, and with `...` spelled out."""
    given = key if isinstance(key, tuple) else (key,)
    items = [item for item in given if item is not None]
    if ... in items:
        at = items.index(...)
        items[at : at + 1] = [slice(None)] * (ndim - len(items) + 1)
    return tuple(
        (item.start, item.stop, item.step) if isinstance(item, slice) else int(item)
        for item in items
    )


def _blank(shape: Shape) -> Array:
    """An array that takes no memory, on which numpy works out a step's shape."""
    return np.broadcast_to(np.uint8(0), shape)


def _split(term: Term, sections: Any, axis: int = 0) -> list[Term]:
    earlier_axes = (slice(None),) * (axis % term.ndim)
    runs = np.split(np.arange(term.shape[axis]), sections)
    return [term[(*earlier_axes, slice(int(run[0]), int(run[-1]) + 1))] for run in runs]


_NUMPY_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "concatenate": concatenate,
    "stack": stack,
    "transpose": lambda term, axes=(): term.transpose(axes),
    "swapaxes": Term.swapaxes,
    "reshape": Term.reshape,
    "moveaxis": moveaxis,
    "flip": flip,
    "split": _split,
    "squeeze": Term.squeeze,
    "ravel": Term.ravel,
    "zeros_like": lambda term: Term.full(term.shape, 0.0),
    "ascontiguousarray": lambda term: term,
}


def _computed(term: Term, weights: dict[str, Array]) -> Any:
    if term.op == "read":
        return weights[term.how]
    return _COMPUTE[term.op](term, *(_computed(arg, weights) for arg in term.args))


def _norm(term: Term, direction: Array) -> Array:
    squares = np.square(direction, dtype=np.float64).sum(summed_axes(term), keepdims=True)
    return np.asarray(np.sqrt(squares).reshape(term.shape))


# Each is given the step, and the values of its arguments.
_COMPUTE: dict[str, Callable[..., Any]] = {
    "number": lambda term: term.how,
    "full": lambda term: np.full(term.shape, term.how, np.float32),
    "zeros_like": lambda term, array: np.zeros_like(array),
    "label": lambda term, array: array,
    "reshape": lambda term, array: array.reshape(term.shape),
    "transpose": lambda term, array: array.transpose(term.how),
    "index": lambda term, array: array[as_key(term.how)],
    "concatenate": lambda term, *arrays: np.concatenate(arrays, term.how),
    "stack": lambda term, *arrays: np.stack(arrays, term.how),
    "norm": _norm,
    "ufunc": lambda term, *arrays: getattr(np, term.how)(*arrays),
    "call": lambda term, *arrays: term.how(*arrays),
}
