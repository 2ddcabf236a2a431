"""The calls that made one tensor, kept so that they can be run again with a change."""

from __future__ import annotations

import copy
import itertools
import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import (
    Any,
    Callable,
    ContextManager,
    Dict,
    Iterator,
    Mapping,
    NamedTuple,
    Protocol,
    Tuple,
)

import numpy as np

from ..core.taps import Hook
from ..core.tensors import Array, Tensor

# A larger result is listed without its values, as the logits of a long input are.
MAX_LISTED = 1 << 22
MAX_LISTED_WEIGHT = 1 << 16
_clock = itertools.count()


class Frame(NamedTuple):
    """A line that was running."""

    file: str
    number: int
    offset: int = 0  # tells apart the calls on one line
    text: str | None = None  # where the file does not hold it


Stack = Tuple[Frame, ...]  # the innermost first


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
    stack: Stack = ()  # of the call; for a tensor that was given, of the call that made it
    layer: str = ""  # the innermost that was running, where that is known
    signature: tuple[str, ...] = ()  # the names of its arguments in order, as far as they matter
    time: int = field(default_factory=lambda: next(_clock))

    @cached_property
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


class Step(NamedTuple):
    """A call with its result, as plain data. A fused call is also listed by its parts."""

    name: str
    inputs: tuple[int, ...]  # earlier steps
    value: Tensor | None
    stack: Stack
    layer: str
    weight: str | None
    literals: dict[int | str, Any]  # its other arguments, by name where that is known
    op: int | None  # its index in the program, unless it is a part of a call


# For each call to change: a dict of other arguments, an `Op` or an array to take its result's
# place, a function of its result, or a `Computed`.
Edits = Dict[Op, Any]


class Computed(NamedTuple):
    """In the place of a call: a function of the values of its first arguments."""

    function: Callable[..., Any]
    arity: int


class Natives(Protocol):
    """How a program handles its framework's tensors."""

    def export(self, native: Any) -> Tensor: ...

    def like(self, values: Array, native: Any) -> Any:
        """`values` on the device of `native`, and in its dtype if both are floats."""

    def running(self) -> ContextManager[None]: ...

    def parts(self, op: Op, call: Callable[[], Any]) -> list[tuple[str, list[Any], Any]]:
        """The name, the tensor arguments and the result of each operation inside a fused one."""


class Listing(Protocol):
    """All that is known here of a program in another interpreter."""

    def steps(self, masks: Mapping[int, Tensor]) -> list[Step]:
        """With each given tensor in `masks`, by its index, set to zero where its mask is false."""


class Recorder(Protocol):
    """Keeps the calls of one run of a model."""

    def intercept(self, hook: Hook, reading: set[str] | None = None) -> ContextManager[None]: ...

    def recording(self) -> ContextManager[None]:
        """Entered around the code that runs the model."""

    def passing(self, slot: str) -> Listing | None:
        """The program of a tensor of the event that is being seen."""

    def program(self, native: Any) -> Listing | None: ...


class Program:
    """Running it never changes the model. Only what an edit reaches is computed again."""

    def __init__(self, result: Op, natives: Natives, costly: bool = False) -> None:
        self.costly = costly  # each run is one of the whole model
        self.result, self.ops = result, result.ancestry()
        self.natives, self.reruns = natives, itertools.count()
        self._plain: dict[Op, Any] = {}
        # The same work in calls that the named causes know: torch's, or one Keras layer.
        self.calls: Program | None = None

    def named(self, *names: str) -> list[Op]:
        return [op for op in self.ops if op.name in names]

    def readers(self, op: Op) -> list[Op]:
        return [each for each in self.ops if op in each.inputs]

    def value(self, op: Op) -> Array:
        if op.function is None:
            return self.natives.export(op.native).values()
        if op in self._plain:
            return self.natives.export(self._plain[op]).values()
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

    def steps(self, masks: Mapping[int, Tensor]) -> list[Step]:
        if masks:
            return self._zeroed(masks).steps({})
        self.run({})
        steps: list[Step] = []
        index: dict[Op, int] = {}
        with self.natives.running(), np.errstate(all="ignore"):
            for number, op in enumerate(self.ops):
                inputs = self._add_parts(op, steps, index) or [index[each] for each in op.inputs]
                most = MAX_LISTED_WEIGHT if op.weight else MAX_LISTED
                small = op.shape is not None and math.prod(op.shape) <= most
                value = self.natives.export(self._plain[op]) if small else None
                names: dict[Any, Any] = {
                    at: name for at, name in enumerate(op.signature) if name != "_"
                }
                given = {names.get(k, k): v for k, v in op.arguments.items() if is_literal(v)}
                index[op] = len(steps)
                steps.append(
                    Step(op.name, (*inputs,), value, op.stack, op.layer, op.weight, given, number)
                )
        return steps

    def _zeroed(self, masks: Mapping[int, Tensor]) -> Program:
        other = copy.copy(self)
        with self.natives.running():
            other._plain = {
                (op := self.ops[index]): self.natives.like(
                    np.where(mask.data, self.value(op), 0), op.native
                )
                for index, mask in masks.items()
            }
        return other

    def _add_parts(self, op: Op, steps: list[Step], index: dict[Op, int]) -> list[int]:
        """Lists the parts of a fused call, and returns those that no other part reads."""
        known = {id(self._plain[each]): index[each] for each in op.inputs}
        last: dict[int, None] = {}
        for name, given, result in self.natives.parts(op, lambda: self._call(op, op.arguments, {})):
            inputs = tuple(known[id(each)] for each in given if id(each) in known)
            value = self.natives.export(result)
            known[id(result)] = len(steps)
            last = {at: None for at in (*last, len(steps)) if at not in inputs}
            kept = value if value.size <= MAX_LISTED else None
            steps.append(Step(name, inputs, kept, op.stack, op.layer, None, {}, None))
        return [*last]

    def _edited(self, op: Op, edit: Any, changed: dict[Op, Any]) -> Any:
        plain = self._plain[op]
        if edit is None and op.name in ("reshape", "view") and op.shape == op.inputs[0].shape:
            edit = op.inputs[0]  # it did nothing, and must not undo a change of shape
        if isinstance(edit, Op):
            return changed.get(edit, self._plain[edit])
        if isinstance(edit, np.ndarray):
            return self.natives.like(edit, plain)
        if isinstance(edit, Computed):
            given = [self._values(op.arguments[at], changed) for at in range(edit.arity)]
            return self.natives.like(np.asarray(edit.function(*given)), plain)
        arguments = dict(op.arguments)
        for key, value in edit.items() if isinstance(edit, dict) else ():
            is_array = isinstance(value, np.ndarray)
            arguments[key] = self.natives.like(value, plain) if is_array else value
        result = self._call(op, arguments, changed)
        if callable(edit):
            return self.natives.like(edit(self.natives.export(result).values()), result)
        return result

    def _values(self, value: Any, changed: dict[Op, Any]) -> Any:
        if not isinstance(value, Op):
            return value
        return self.natives.export(changed.get(value, self._plain[value])).values()

    def _call(self, op: Op, arguments: dict[int | str, Any], changed: dict[Op, Any]) -> Any:
        if op.function is None:
            return op.native

        def native(value: Any) -> Any:
            return changed.get(value, self._plain[value]) if isinstance(value, Op) else value

        given = {key: map_nested(native, value) for key, value in arguments.items()}
        args = [given[key] for key in given if isinstance(key, int)]
        return op.function(*args, **{k: v for k, v in given.items() if isinstance(k, str)})


def is_literal(value: Any) -> bool:
    items = value if type(value) in (tuple, list) else [value]
    return all(item is None or type(item) in (bool, int, float, str) for item in items)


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
