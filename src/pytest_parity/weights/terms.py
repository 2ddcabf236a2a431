"""How a tensor is made from weights, as steps that can be computed or written as numpy code.

A term stands in for an array, so a layout's view or a rule's function builds one by being called.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ..core.tensors import Array
from .transforms import norm_like

Shape = tuple[int, ...]
Index = tuple[int | tuple[int | None, int | None, int | None], ...]
_ALL = (None, None, None)
_SIGNS = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/"}


@dataclass(frozen=True)
class Term:
    op: str
    shape: Shape
    args: tuple[Term, ...] = ()
    how: Any = None  # a weight's name, axes, an index, a number or a label

    @classmethod
    def read(cls, name: str, shape: Shape) -> Term:
        return cls("read", shape, how=name)

    @classmethod
    def full(cls, shape: Shape, value: float) -> Term:
        return cls("full", shape, how=value)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def T(self) -> Term:
        return self.transpose()

    def named(self, label: str) -> Term:
        """The same values. A script calls the function that makes them by this label."""
        return Term("label", self.shape, (self,), label)

    def reshape(self, *shape: Any) -> Term:
        new = _blank(self.shape).reshape(*shape).shape
        inner = self.args[0] if self.op == "reshape" else self
        if self.op == "full":
            return replace(self, shape=new)
        return inner if inner.shape == new else Term("reshape", new, (inner,))

    def transpose(self, *axes: Any) -> Term:
        given = axes[0] if len(axes) == 1 and not isinstance(axes[0], int) else axes
        order = tuple(int(a) % self.ndim for a in given or range(self.ndim)[::-1])
        shape, inner = tuple(self.shape[axis] for axis in order), self
        if self.op == "transpose":
            inner, order = self.args[0], tuple(self.how[axis] for axis in order)
        moved = [axis for axis in order if inner.shape[axis] > 1]
        if moved == sorted(moved) or self.op == "full":
            return inner.reshape(shape)
        return Term("transpose", shape, (inner,), order)

    def swapaxes(self, first: int, second: int) -> Term:
        order = list(range(self.ndim))
        order[first], order[second] = order[second], order[first]
        return self.transpose(order)

    def __getitem__(self, key: Any) -> Term:
        shape = _blank(self.shape)[key].shape
        items = [each for each in (key if isinstance(key, tuple) else (key,)) if each is not None]
        if ... in items:
            at = items.index(...)
            items[at : at + 1] = [slice(None)] * (self.ndim - len(items) + 1)
        index = tuple((i.start, i.stop, i.step) if isinstance(i, slice) else int(i) for i in items)
        picked = _blank(self.shape)[_key(index)].shape
        whole = picked == self.shape and all(not isinstance(i, int) and not i[2] for i in index)
        return (self if whole else Term("index", picked, (self,), index)).reshape(shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        known = _FUNCTIONS.get(function.__name__)
        return known(*args, **kwargs) if known else NotImplemented

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        if method != "__call__" or kwargs:
            return NotImplemented
        terms = tuple(a if isinstance(a, Term) else Term("number", (), how=float(a)) for a in args)
        return Term("ufunc", np.broadcast_shapes(*(t.shape for t in terms)), terms, ufunc.__name__)

    def __add__(self, other: Any) -> Term:
        return _arithmetic(np.add, self, other)

    def __sub__(self, other: Any) -> Term:
        return _arithmetic(np.subtract, self, other)

    def __mul__(self, other: Any) -> Term:
        return _arithmetic(np.multiply, self, other)

    def __truediv__(self, other: Any) -> Term:
        return _arithmetic(np.divide, self, other)

    def __neg__(self) -> Term:
        return _arithmetic(np.negative, self)

    __radd__, __rmul__ = __add__, __mul__

    def walk(self) -> Iterator[Term]:
        """Each step once, those that it is made from first."""
        return iter(dict.fromkeys((*(step for arg in self.args for step in arg.walk()), self)))

    @cached_property
    def sources(self) -> tuple[str, ...]:
        return tuple(step.how for step in self.walk() if step.op == "read")

    def rewritten(self, change: Callable[[Term], Term | None]) -> Term:
        """With `change(step)` for each outermost step at which that is not None."""
        new = change(self)
        return (
            replace(self, args=tuple(a.rewritten(change) for a in self.args))
            if new is None
            else new
        )

    def simplified(self) -> Term:
        """A part that is taken out of a join is the very part that was put in."""
        term = replace(self, args=tuple(arg.simplified() for arg in self.args))
        joined = term.args[0] if term.op == "index" and len(term.how) == 1 else None
        if joined is None or joined.op not in ("stack", "concatenate") or joined.how != 0:
            return term
        (taken,), start = term.how, 0
        for place, part in enumerate(joined.args):
            if joined.op == "stack" and taken == place:
                return part
            if joined.op == "concatenate":
                if taken == (start, start + len(part), None):
                    return part
                start += len(part)
        return term

    def values(self, read: Callable[[str], Array]) -> Any:
        given, how = [arg.values(read) for arg in self.args], self.how
        steps: dict[str, Callable[[], Any]] = {
            "read": lambda: read(how),
            "number": lambda: how,
            "label": lambda: given[0],
            "full": lambda: np.full(self.shape, how, np.float32),
            "reshape": lambda: given[0].reshape(self.shape),
            "transpose": lambda: given[0].transpose(how),
            "index": lambda: given[0][_key(how)],
            "concatenate": lambda: np.concatenate(given, how),
            "stack": lambda: np.stack(given, how),
            "norm": lambda: norm_like(self.shape, given[0]),
            "ufunc": lambda: getattr(np, how)(*given),
        }
        return steps[self.op]()

    def code(self, variables: Mapping[Term, str]) -> str:
        """An expression that computes just what `values` does. No weight's name is in it."""
        if self in variables:
            return variables[self]
        given, how = [arg.code(variables) for arg in self.args], self.how
        tight = [f"({c})" if _is_infix(a, variables) else c for a, c in zip(self.args, given)]
        if self.op == "ufunc":
            return (
                f" {_SIGNS[how]} ".join(tight) if how in _SIGNS else f"np.{how}({', '.join(given)})"
            )
        if self.op in ("concatenate", "stack"):
            return f"np.{self.op}([{', '.join(given)}]{f', axis={how}' * bool(how)})"
        if self.op == "norm":
            axes = tuple(
                i for i in range(self.args[0].ndim) if not self.shape or self.shape[i] == 1
            )
            squares = f"np.square({given[0]}, dtype=np.float64).sum({axes}, keepdims=True)"
            return f"np.sqrt({squares})" + ".reshape(())" * (not self.shape)
        steps: dict[str, Callable[[], str]] = {
            "number": lambda: _number(how),
            "label": lambda: given[0],
            "full": lambda: f"np.full({self.shape}, {_number(how)}, np.float32)",
            "reshape": lambda: f"{tight[0]}.reshape({', '.join(map(str, self.shape)) or '()'})",
            "transpose": lambda: tight[0] + (".T" if how == (1, 0) else f".transpose{how}"),
            "index": lambda: f"{tight[0]}[{', '.join(map(_index_text, how))}]",
        }
        return steps[self.op]()


def _is_infix(term: Term, variables: Mapping[Term, str]) -> bool:
    if term in variables:
        return False
    return (
        _is_infix(term.args[0], variables)
        if term.op == "label"
        else term.how in (*_SIGNS,) and term.op == "ufunc"
    )


def _number(value: float) -> str:
    return repr(value) if math.isfinite(value) else f"float('{value}')"


def _arithmetic(ufunc: Any, *args: Any) -> Term:
    term: Term = ufunc(*args)
    return term


def _blank(shape: Shape) -> Array:
    return np.broadcast_to(np.uint8(0), shape)


def _key(index: Index) -> tuple[int | slice, ...]:
    return tuple(each if isinstance(each, int) else slice(*each) for each in index)


def _index_text(item: Any) -> str:
    if isinstance(item, int):
        return str(item)
    return ":".join("" if each is None else str(each) for each in item).removesuffix(":")


def concatenate(parts: Sequence[Term], axis: int = 0) -> Term:
    axis %= parts[0].ndim
    shape = (*parts[0].shape[:axis], sum(p.shape[axis] for p in parts), *parts[0].shape[axis + 1 :])
    return parts[0] if len(parts) == 1 else Term("concatenate", shape, tuple(parts), axis)


def stack(parts: Sequence[Term], axis: int = 0) -> Term:
    axis %= parts[0].ndim + 1
    shape = (*parts[0].shape[:axis], len(parts), *parts[0].shape[axis:])
    return Term("stack", shape, tuple(parts), axis)


def norm_of(direction: Term, shape: Shape) -> Term:
    return Term("norm", shape, (direction,))


def _moveaxis(term: Term, source: Any, destination: Any) -> Term:
    # Each axis's length tells where it went.
    marked = np.broadcast_to(np.uint8(0), range(1, term.ndim + 1))
    return term.transpose([length - 1 for length in np.moveaxis(marked, source, destination).shape])


def _flip(term: Term, axis: Any) -> Term:
    axes = {each % term.ndim for each in (axis if isinstance(axis, tuple) else (axis,))}
    return term[tuple(slice(None, None, -1 if n in axes else None) for n in range(term.ndim))]


def _split(term: Term, sections: Any, axis: int = 0) -> list[Term]:
    parts = np.split(np.arange(term.shape[axis]), sections)
    before = (slice(None),) * (axis % term.ndim)
    return [term[(*before, slice(int(part[0]), int(part[-1]) + 1))] for part in parts]


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "concatenate": concatenate,
    "stack": stack,
    "transpose": lambda term, axes=(): term.transpose(axes),
    "swapaxes": Term.swapaxes,
    "reshape": Term.reshape,
    "moveaxis": _moveaxis,
    "flip": _flip,
    "split": _split,
    "squeeze": lambda term, axis=None: term.reshape(_blank(term.shape).squeeze(axis).shape),
    "ravel": lambda term: term.reshape(-1),
    "zeros_like": lambda term: Term.full(term.shape, 0.0),
    "ascontiguousarray": lambda term: term,
}


def assembled(pieces: Mapping[Term, Term]) -> Term | None:
    """A whole weight, from the values of views of it. None if they do not cover it."""
    left = dict(pieces)
    while (view := max(left, key=lambda each: len([*each.walk()]))).op != "read":
        whole, how = view.args[0], view.how
        if view.op == "transpose":
            left[whole] = left.pop(view).transpose(np.argsort(how).tolist())
        elif view.op != "index":
            left[whole] = left.pop(view).reshape(whole.shape)
        elif view.shape == whole.shape:  # a flip
            left[whole] = left.pop(view)[_key(how)]
        else:
            axis = next(n for n, item in enumerate(how) if item != _ALL)
            blocks = [each for each in left if each.op == "index" and each.args[0] == whole]
            blocks.sort(key=lambda each: np.arange(whole.shape[axis])[_key(each.how)[axis]].min())
            join = stack if isinstance(how[axis], int) else concatenate
            left[whole] = join([left.pop(each) for each in blocks], axis)
            if left[whole].shape != whole.shape:
                return None
    return left[view]


def lifted(term: Term, count: int, whole: Callable[[Term], Term | None]) -> Term:
    """The same steps for `count` members at once. `whole` gives the stack that a step is one of."""
    if (found := whole(term)) is not None:
        return found
    if term.op == "number":
        return term
    args, shape = [lifted(arg, count, whole) for arg in term.args], (count, *term.shape)
    if term.op == "reshape":
        return args[0].reshape(shape)
    if term.op == "transpose":
        return args[0].transpose(0, *(axis + 1 for axis in term.how))
    if term.op in ("concatenate", "stack"):
        return Term(term.op, shape, tuple(args), term.how + 1)
    return Term(term.op, shape, tuple(args), (_ALL, *term.how) if term.op == "index" else term.how)
