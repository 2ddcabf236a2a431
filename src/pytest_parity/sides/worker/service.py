"""The operations that a proxy can ask for on the objects that it stands for."""

from __future__ import annotations

import itertools
from contextlib import ExitStack, nullcontext
from typing import Any, Callable

import numpy as np

from ... import backends
from ...backends import loaders, runs
from ...backends.local import LocalModel, held_by, local_model
from ...backends.runs import RunLog, RunOptions
from ...core.objects import attributes_of
from ...core.trees import leaves, map_leaves
from ...errors import UsageError
from . import changes
from .codec import CURRENT_NAMES
from .relay import sending


class Service:
    """Holds objects by handle. Each public method but `hold` is an operation on the wire.

    Recordings are keyed by the names of the operations, so those must not change.
    """

    def __init__(self, ask: Callable[[int, Any], Any]) -> None:
        self.ask = ask  # calls back a function on the other side, by its number
        self.objects: dict[int, Any] = {}
        self.root: LocalModel | None = None  # the model that was loaded
        self.changes: changes.Changes = []  # that the last call made to its arguments
        self._tape: list[Any] | None = None  # under `gradient_masks`, the tensors that calls gave
        self._handles = itertools.count()

    def hold(self, value: Any) -> dict[str, Any]:
        """Keep an object here, and describe it for its proxy."""
        handle = next(self._handles)
        self.objects[handle] = value
        adapter = backends.of_model(value)
        return {
            "handle": handle,
            "identity": id(value),
            "type": type(value).__name__,
            "framework": adapter.name if adapter else None,
            "method": adapter is None and _is_bound_method(value),
        }

    def load(self, scheme: str, target: str, options: dict[str, Any]) -> tuple[Any, list[str]]:
        model, warnings = loaders.load(scheme, target, options)
        self.root = local_model(model) or local_model(held_by(model))
        return model, warnings

    def resolve(self, target: str) -> Any:
        return loaders.resolve(CURRENT_NAMES.get(target, target))

    def getattr(self, value: Any, name: str) -> tuple[bool, Any]:
        """Whether there is such an attribute, and its value."""
        if not hasattr(value, name):
            return False, None
        return True, getattr(value, name)

    def setattr(self, value: Any, name: str, new: Any) -> None:
        setattr(value, name, new)

    def getitem(self, value: Any, key: Any) -> Any:
        return value[key]

    def len(self, value: Any) -> int:
        return len(value)

    def items(self, value: Any) -> list[Any]:
        return list(value)

    def attributes(self, value: Any) -> dict[str, Any] | None:
        return None if backends.of_model(value) else attributes_of(value)

    def call(self, function: Any, args: Any, kwargs: Any, upcast_from: str | None) -> Any:
        model = local_model(function) or self.root
        if model:
            args, kwargs = _adopted_by(model, (args, kwargs))
            runs.current().log.tf32 |= model.uses_tf32()
        watch = changes.Watch((args, kwargs))
        # A wrapper's own methods, such as one that trains, decide for themselves about gradients.
        is_a_run = bool(model or upcast_from)
        with backends.running(upcast_from) if is_a_run else nullcontext():
            result = function(*args, **kwargs)
        self.changes = watch.changes()
        if self._tape is not None:
            self._tape += filter(backends.is_tensor, leaves(result).values())
        return result

    def logged(self, options: RunOptions, operation: str, args: Any) -> tuple[Any, ...]:
        """Another operation, as part of a side's run: its result, its log and its changes."""
        log = RunLog()
        with runs.logged(options, log):
            result = getattr(self, operation)(*args)
        edits = self.changes
        self.changes = []
        return result, log, edits

    def gradients(
        self, value: Any, loss: Any, args: Any, kwargs: Any, upcast_from: str | None
    ) -> Any:
        model = _require_model(value)
        args, kwargs = _adopted_by(model, (args, kwargs))
        return model.gradients(loss, args, kwargs, upcast_from)

    def gradient_masks(self, value: Any, callback: int) -> Any:
        """The other side makes its calls, then gives a cotangent for each tensor that they gave."""
        tape: list[Any] = []

        def run() -> list[tuple[Any, Any]]:
            pairs = zip(tape, self.ask(callback, None))
            return [(output, cotangent) for output, cotangent in pairs if cotangent is not None]

        self._tape = tape
        try:
            return _require_model(value).gradient_masks(run)
        finally:
            self._tape = None

    def model(self, value: Any, method: str, args: Any) -> Any:
        """Call a method of the `Model` protocol."""
        return getattr(_require_model(value), CURRENT_NAMES.get(method, method))(*args)

    def enter(self, value: Any, method: str, args: Any) -> ExitStack:
        """Enter a context manager of the `Model` protocol."""
        stack = ExitStack()
        if method == "keeping_state":
            stack.enter_context(backends.keeping_rng())
        stack.enter_context(self.model(value, method, args))
        return stack

    def exit(self, stack: ExitStack) -> None:
        stack.close()

    def intercept(self, value: Any, callback: int, reading: set[str] | None) -> ExitStack:
        hook = sending(lambda event: self.ask(callback, event), reading)
        return self.enter(value, "intercept", [hook])

    def record(
        self, value: Any, recorder: Any, callback: int, reading: set[str] | None
    ) -> ExitStack:
        with ExitStack() as stack:
            hook = sending(lambda event: self.ask(callback, event), reading)
            stack.enter_context(recorder.intercept(hook))
            stack.enter_context(recorder.recording())
            return stack.pop_all()

    def method(self, value: Any, name: str, args: Any) -> Any:
        """Of one of our own objects, which `call` would take for a part of the model."""
        return getattr(value, name)(*args)


def _is_bound_method(value: Any) -> bool:
    return callable(value) and getattr(value, "__self__", None) is not None


def _adopted_by(model: LocalModel, tree: Any) -> Any:
    """With each tensor in the model's framework and on its device. Scalars stay as they are."""

    def adopt(path: str, value: Any) -> Any:
        if not backends.is_tensor(value) or isinstance(value, np.generic):
            return value
        return model.adopt(backends.export(value))

    return map_leaves(adopt, tree)


def _require_model(value: Any) -> LocalModel:
    model = local_model(value)
    if model is None:
        raise UsageError(f"a {type(value).__name__} is not a model of a supported framework")
    return model
