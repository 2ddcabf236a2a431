"""The calls that made one tensor, kept so that they can be run again with a change."""

from __future__ import annotations

import copy
import itertools
import math
from dataclasses import dataclass, field
from functools import cached_property, partial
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

from ..core.taps import Hook, Tap
from ..core.tensors import Array, Tensor

# A larger result is listed without its values, as the logits of a long input are.
MAX_LISTED = 1 << 22
MAX_LISTED_WEIGHT = 1 << 16
_clock = itertools.count()


class SourceLine(NamedTuple):
    """A line that was running."""

    file: str
    number: int
    offset: int = 0  # tells apart the calls on one line
    text: str | None = None  # where the file does not hold it


Stack = Tuple[SourceLine, ...]  # the innermost first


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
    # For a tensor that was made or changed out of sight: the calls that it may have come from.
    after: tuple[Op, ...] = ()
    taps: tuple[Tap, ...] = ()  # for a sketch: where its result was seen
    time: int = field(default_factory=lambda: next(_clock))

    @cached_property
    def inputs(self) -> list[Op]:
        return list(_ops_in(list(self.arguments.values())))

    def key(self, name: str) -> int | str:
        """Under which an argument that may be given either way is found, or can be added."""
        if name in self.signature and self.signature.index(name) in self.arguments:
            return self.signature.index(name)
        return name

    def argument(self, name: str, default: Any = None) -> Any:
        return self.arguments.get(self.key(name), default)

    def literals(self) -> dict[int | str, Any]:
        """Its arguments that are plain values, by name where that is known."""
        names: dict[int | str, str] = {
            position: name for position, name in enumerate(self.signature) if name != "_"
        }
        return {
            names.get(key, key): value for key, value in self.arguments.items() if is_literal(value)
        }

    def ancestry(self) -> list[Op]:
        """This call and all that it depends on, in the order in which they ran."""
        ancestors, waiting = {self}, [self]
        while waiting:
            fresh = set(waiting.pop().inputs) - ancestors
            ancestors |= fresh
            waiting += fresh
        return sorted(ancestors, key=lambda op: op.time)


class ListedOp(NamedTuple):
    """A call with its result, as plain data. A fused call is also listed by its parts."""

    name: str
    inputs: tuple[int, ...]  # earlier steps
    value: Tensor | None
    stack: Stack
    layer: str
    weight: str | None
    literals: dict[int | str, Any]  # its other arguments, by name where that is known
    op: int | None  # its index in the program, unless it is a part of a call
    # Only in a sketch, whose `value` is a sample:
    shape: tuple[int, ...] | None = None
    taps: tuple[Tap, ...] = ()
    energy: float = 0.0  # the sum of the squares of its values, but for the fills of masks


# For each call to change: a dict of other arguments, an `Op` or an array to take its result's
# place, a function of its result, or a `Computed`.
Edits = Dict[Op, Any]


class Computed(NamedTuple):
    """In the place of a call: a function of the values of its first arguments."""

    function: Callable[..., Any]
    arity: int


class InnerCall(NamedTuple):
    """One operation inside a fused call, with its native tensors."""

    name: str
    given: list[Any]
    result: Any
    values: Any = None  # of the result as it was made, if a later part may write to that


class Natives(Protocol):
    """How a program handles its framework's tensors."""

    def export(self, native: Any) -> Tensor: ...

    def like(self, values: Array, native: Any) -> Any:
        """`values` on the device of `native`, and in its dtype if both are floats."""

    def running(self) -> ContextManager[None]: ...

    def parts(self, op: Op, call: Callable[[], Any]) -> list[InnerCall]:
        """The operations inside a fused one, which `call` runs. Empty for any other."""

    def finer_parts(self, op: Op, call: Callable[[], Any]) -> list[InnerCall]:
        """The same for a sketch, which wants every value that another framework may show."""


class ProgramListing(Protocol):
    """All that is known here of a program in another interpreter."""

    def steps(self, masks: Mapping[int, Tensor]) -> list[ListedOp]:
        """With each given tensor in `masks`, by its index, set to zero where its mask is false."""


class Sketchable(Protocol):
    """All that is known here of a `WholeRun` in another interpreter."""

    def sketch(self) -> list[ListedOp]: ...


class OpRecorder(Protocol):
    """Keeps the calls of one run of a model."""

    def intercept(self, hook: Hook, reading: set[str] | None = None) -> ContextManager[None]: ...

    def recording(self) -> ContextManager[None]:
        """Entered around the code that runs the model."""

    def passing(self, slot: str) -> ProgramListing | None:
        """The program of a tensor of the event that is being seen."""

    def program(self, native: Any) -> ProgramListing | None: ...

    def for_a_sketch(self) -> None:
        """Before the run, if one of the next two is to be asked."""

    def whole_run(self, native: Any) -> Sketchable | None: ...

    def whole_run_passing(self, slot: str) -> Sketchable | None: ...


class Program:
    """Running it never changes the model. Only what an edit reaches is computed again."""

    def __init__(self, result: Op, natives: Natives, costly: bool = False) -> None:
        self.costly = costly  # each run is one of the whole model
        self.result, self.ops = result, result.ancestry()
        self.natives, self.reruns = natives, itertools.count()
        self._unedited: dict[Op, Any] = {}  # each call's native result, with no edit
        # The same work in calls that the named causes know: torch's, or one Keras layer.
        self.calls: Program | None = None

    def named(self, *names: str) -> list[Op]:
        return [op for op in self.ops if op.name in names]

    def readers(self, op: Op) -> list[Op]:
        return [reader for reader in self.ops if op in reader.inputs]

    def value(self, op: Op) -> Array:
        if op.function is None:
            return self.natives.export(op.native).values()
        if op in self._unedited:
            return self.natives.export(self._unedited[op]).values()
        return self.run({}, op)

    def run(self, edits: Edits, until: Op | None = None) -> Array:
        until = until or self.result
        changed: dict[Op, Any] = {}
        with self.natives.running(), np.errstate(all="ignore"):
            for op in self.ops:
                if op not in self._unedited:
                    self._unedited[op] = self._call(op, op.arguments, {})
                reads_a_change = changed and any(source in changed for source in op.inputs)
                if op in edits or reads_a_change:
                    changed[op] = self._edited(op, edits.get(op), changed)
                if op is until:
                    break
        return self.natives.export(self._native(until, changed)).values()

    def steps(self, masks: Mapping[int, Tensor]) -> list[ListedOp]:
        if masks:
            return self._zeroed(masks).steps({})
        self.run({})
        steps: list[ListedOp] = []
        positions: dict[Op, int] = {}  # in `steps`
        with self.natives.running(), np.errstate(all="ignore"):
            for number, op in enumerate(self.ops):
                last_parts = self._add_parts(op, steps, positions)
                inputs = tuple(last_parts or [positions[source] for source in op.inputs])
                value = self._listed_value(op)
                positions[op] = len(steps)
                steps.append(
                    ListedOp(
                        op.name, inputs, value, op.stack, op.layer, op.weight, op.literals(), number
                    )
                )
        return steps

    def _listed_value(self, op: Op) -> Tensor | None:
        most = MAX_LISTED_WEIGHT if op.weight else MAX_LISTED
        if op.shape is None or math.prod(op.shape) > most:
            return None
        return self.natives.export(self._unedited[op])

    def _zeroed(self, masks: Mapping[int, Tensor]) -> Program:
        zeroed = copy.copy(self)
        zeroed._unedited = {}
        with self.natives.running():
            for number, mask in masks.items():
                op = self.ops[number]
                values = np.where(mask.data, self.value(op), 0)
                zeroed._unedited[op] = self.natives.like(values, op.native)
        return zeroed

    def _add_parts(self, op: Op, steps: list[ListedOp], positions: dict[Op, int]) -> list[int]:
        def listed(native: Any) -> tuple[Tensor | None, None]:
            value = self.natives.export(native)
            return value if value.size <= MAX_LISTED else None, None

        sources = {id(self._unedited[source]): positions[source] for source in op.inputs}
        parts = self.natives.parts(op, lambda: self._call(op, op.arguments, {}))
        return add_parts(op, parts, sources, steps, listed)

    def _edited(self, op: Op, edit: Any, changed: dict[Op, Any]) -> Any:
        """The call's native result, after one of the `Edits` or with None, on changed inputs."""
        if edit is None and op.name in ("reshape", "view") and op.shape == op.inputs[0].shape:
            edit = op.inputs[0]  # it did nothing, and must not undo a change of shape
        if isinstance(edit, Op):
            return self._native(edit, changed)
        if isinstance(edit, np.ndarray):
            return self._like_result(edit, op)
        if isinstance(edit, Computed):
            given = [self._values(op.arguments[at], changed) for at in range(edit.arity)]
            return self._like_result(np.asarray(edit.function(*given)), op)
        if isinstance(edit, dict):
            others = {key: self._like_result(value, op) for key, value in edit.items()}
            return self._call(op, {**op.arguments, **others}, changed)
        result = self._call(op, op.arguments, changed)
        if callable(edit):
            return self.natives.like(edit(self.natives.export(result).values()), result)
        return result

    def _like_result(self, value: Any, op: Op) -> Any:
        """An array as a native tensor like the call's own result. Anything else stays as it is."""
        if not isinstance(value, np.ndarray):
            return value
        return self.natives.like(value, self._unedited[op])

    def _native(self, value: Any, changed: dict[Op, Any]) -> Any:
        """A call's result as it is now. Anything else stays as it is."""
        if not isinstance(value, Op):
            return value
        return changed.get(value, self._unedited[value])

    def _values(self, value: Any, changed: dict[Op, Any]) -> Any:
        if not isinstance(value, Op):
            return value
        return self.natives.export(self._native(value, changed)).values()

    def _call(self, op: Op, arguments: dict[int | str, Any], changed: dict[Op, Any]) -> Any:
        return called(op, arguments, partial(self._native, changed=changed))


def called(op: Op, arguments: dict[int | str, Any], native: Callable[[Any], Any]) -> Any:
    """The call's result. `native` gives the tensor for an `Op`, and anything else as it is."""
    if op.function is None:
        return op.native
    args, kwargs = [], {}
    for key, value in arguments.items():
        if isinstance(key, str):
            kwargs[key] = map_nested(native, value)
        else:
            args.append(map_nested(native, value))
    return op.function(*args, **kwargs)


def add_parts(
    op: Op,
    parts: list[InnerCall],
    sources: dict[int, int],
    steps: list[ListedOp],
    listed: Callable[[Any], tuple[Tensor | None, tuple[int, ...] | None]],
) -> list[int]:
    """Lists the parts of a fused call, and returns those that no other part reads.

    `sources` has the step of each of the call's inputs, by the id of its tensor. `listed` gives the
    value and the shape to list for a tensor.
    """
    by_identity = dict(sources)
    unread: list[int] = []
    for part in parts:
        known = [native for native in part.given if id(native) in by_identity]
        inputs = tuple(by_identity[id(native)] for native in known)
        unread = [position for position in unread if position not in inputs]
        unread.append(len(steps))
        by_identity[id(part.result)] = len(steps)
        value, shape = listed(part.result if part.values is None else part.values)
        steps.append(ListedOp(part.name, inputs, value, op.stack, op.layer, None, {}, None, shape))
    return unread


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
