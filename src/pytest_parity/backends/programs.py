"""The calls that made one tensor, kept so that they can be run again with a change."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field
from typing import Any, Callable, ContextManager, Dict, Iterator, Protocol

import numpy as np

from ..core.taps import Hook
from ..core.tensors import Array, Tensor

_clock = itertools.count()


@dataclass(eq=False)
class Op:
    """A call, or with no `function` a tensor that was given: a patch, a weight or an input."""

    name: str
    shape: tuple[int, ...] | None  # None if the result is not one tensor
    dtype: str = ""
    function: Callable[..., Any] | None = None
    arguments: dict[int | str, Any] = field(default_factory=dict)  # tensors are `Op`s here
    native: Any = None
    weight: str | None = None
    source: str = ""  # "file:line" of the call
    layer: str = ""  # the innermost that was running, where that is known
    signature: tuple[str, ...] = ()  # the names of its arguments in order, as far as they matter
    time: int = field(default_factory=lambda: next(_clock))

    @property
    def inputs(self) -> list[Op]:
        return list(_ops_in(list(self.arguments.values())))

    def key(self, name: str) -> int | str:
        """Under which an argument that may be given either way is found, or can be added."""
        position = self.signature.index(name) if name in self.signature else -1
        return position if position in self.arguments else name

    def argument(self, name: str, default: Any = None) -> Any:
        return self.arguments.get(self.key(name), default)

    def ancestry(self) -> list[Op]:
        """This call and all that it depends on, in the order in which they ran."""
        found, waiting = {self}, [self]
        while waiting:
            fresh = set(waiting.pop().inputs) - found
            found |= fresh
            waiting += fresh
        return sorted(found, key=lambda op: op.time)


# For each call to change: a dict of other arguments, an `Op` or an array to take its result's
# place, or a function of its result.
Edits = Dict[Op, Any]


class Natives(Protocol):
    """How a program handles its framework's tensors."""

    def export(self, native: Any) -> Tensor: ...

    def like(self, values: Array, native: Any) -> Any:
        """`values` on the device of `native`, and in its dtype if both are floats."""

    def running(self) -> ContextManager[None]: ...


class Recorder(Protocol):
    """Keeps the calls of one run of a model."""

    def intercept(self, hook: Hook) -> ContextManager[None]: ...

    def recording(self) -> ContextManager[None]:
        """Entered around the code that runs the model."""

    def passing(self, slot: str) -> Program | None:
        """The program of a tensor of the event that is being seen."""

    def program(self, native: Any) -> Program | None: ...


class Program:
    """Running it never changes the model. Only what an edit reaches is computed again."""

    def __init__(self, result: Op, natives: Natives, costly: bool = False) -> None:
        self.costly = costly  # each run is one of the whole model
        self.result, self.ops = result, result.ancestry()
        self.natives, self.reruns = natives, itertools.count()
        self._plain: dict[Op, Any] = {}

    def named(self, *names: str) -> list[Op]:
        return [op for op in self.ops if op.name in names]

    def readers(self, op: Op) -> list[Op]:
        return [each for each in self.ops if op in each.inputs]

    def value(self, op: Op) -> Array:
        if op.function is None:
            return self.natives.export(op.native).values()
        return self.run({}, op)

    def run(self, edits: Edits, until: Op | None = None) -> Array:
        until = until or self.result
        changed: dict[Op, Any] = {}
        with self.natives.running(), np.errstate(all="ignore"):
            for op in self.ops:
                if op not in self._plain:
                    self._plain[op] = self._call(op, op.arguments, {})
                if op in edits or (changed and any(each in changed for each in op.inputs)):
                    changed[op] = self._edited(op, edits.get(op), changed)
                if op is until:
                    break
        return self.natives.export(changed.get(until, self._plain[until])).values()

    def _edited(self, op: Op, edit: Any, changed: dict[Op, Any]) -> Any:
        plain = self._plain[op]
        if isinstance(edit, Op):
            return changed.get(edit, self._plain[edit])
        if isinstance(edit, np.ndarray):
            return self.natives.like(edit, plain)
        arguments = dict(op.arguments)
        for key, value in edit.items() if isinstance(edit, dict) else ():
            is_array = isinstance(value, np.ndarray)
            arguments[key] = self.natives.like(value, plain) if is_array else value
        result = self._call(op, arguments, changed)
        if callable(edit):
            return self.natives.like(edit(self.natives.export(result).values()), result)
        return result

    def _call(self, op: Op, arguments: dict[int | str, Any], changed: dict[Op, Any]) -> Any:
        if op.function is None:
            return op.native

        def native(value: Any) -> Any:
            return changed.get(value, self._plain[value]) if isinstance(value, Op) else value

        given = {key: map_nested(native, value) for key, value in arguments.items()}
        args = [given[key] for key in given if isinstance(key, int)]
        return op.function(*args, **{k: v for k, v in given.items() if isinstance(k, str)})


def map_nested(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map_nested(function, item) for item in value)
    return function(value)


def _ops_in(value: Any) -> Iterator[Op]:
    if isinstance(value, Op):
        yield value
    elif type(value) in (tuple, list):
        for item in value:
            yield from _ops_in(item)
