"""Records the operations of Keras's backend, and a layer's call with its settings."""

from __future__ import annotations

import importlib
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Callable, ContextManager, Iterator

import keras

from ...core.modules import join
from ...core.taps import Event, Hook, Tap
from ...core.tensors import Tensor
from ...core.trees import leaves
from .. import recording
from ..introspection import patched
from ..programs import Op, Program, map_nested
from .hooks import intercept, is_concrete, wrapping
from .releases import library_of
from .structure import _settings, sublayers, variables
from .tensors import adopt, dtype_of, export

# A two-way LSTM has five. A block of more has patches inside, which a second call would lack.
MAX_LAYERS = 5


class Recording:
    """The `calls` of each program are one step, whose arguments include the layer's settings."""

    def __init__(self, model: Any, upcast_from: str | None, cuts: set[Tap]) -> None:
        weights = {
            name: each if callable(each.value) else each.value  # a method in TensorFlow's own
            for name, each in variables(model).items()
        }
        self._operations = _of_the_backend()(partial(intercept, model), weights, upcast_from, cuts)
        self._model = model
        self._layers = dict(sublayers(model))
        self._returned: tuple[str, Callable[..., Any], Any, Any] | None = None

    @contextmanager
    def intercept(self, hook: Hook, reading: object = None) -> Iterator[None]:
        def around(path: str, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            result = call(*args, **kwargs)
            self._returned = path, call, args, kwargs
            return result

        def inner_hook(event: Event) -> dict[str, Tensor] | None:
            if event.edge == "in":
                self._returned = None
            return hook(event)

        # Ours is the inner wrapper, so that it sees the arguments once they are patched.
        with wrapping(self._model, around), self._operations.intercept(inner_hook):
            yield

    def recording(self) -> ContextManager[None]:
        return self._operations.recording()

    def program(self, native: Any) -> Program | None:
        return self._operations.program(native)

    def passing(self, slot: str) -> Program | None:
        program = self._operations.passing(slot)
        if program:
            program.calls = self._last_call(slot)
        return program

    def _last_call(self, slot: str) -> Program | None:
        if self._returned is None:
            return None
        path, call, args, kwargs = self._returned
        layer = self._layers[path]
        if len(list(sublayers(layer))) > MAX_LAYERS:
            return None
        holder = getattr(layer, "cell", layer)
        weights = {join(path, name): each for name, each in variables(layer).items()}
        settings = {k: v for k, v in _settings(holder).items() if k not in kwargs}

        def again(*given: Any, weights_now: list[Any], **named: Any) -> Any:
            with ExitStack() as undo:
                for name, value in settings.items():
                    if named[name] != value:
                        undo.enter_context(
                            patched(holder, name, _native(holder, name, named[name]))
                        )
                for variable, value in zip(weights.values(), weights_now):
                    if value is not variable:
                        undo.callback(variable.assign, adopt(export(variable).copy()))
                        variable.assign(value)
                rest = {name: named[name] for name in named if name not in settings}
                return leaves(call(*given, **rest))[slot]

        arguments = {
            k: map_nested(_given, v) for k, v in {**dict(enumerate(args)), **kwargs}.items()
        }
        arguments["weights_now"] = [_leaf(each, name) for name, each in weights.items()]
        arguments.update(settings.items())
        return Program(Op(type(layer).__name__, None, "", again, arguments), self._operations)


def _of_the_backend() -> type[recording.Recording]:
    backend = keras.backend.backend()
    home = f"..{backend}.recording" if backend in ("torch", "jax") else ".operations"
    found: type[recording.Recording] = importlib.import_module(home, __package__).Recording
    return found


def _given(value: Any) -> Any:
    return _leaf(value, None) if is_concrete(value) else value


def _leaf(value: Any, weight: str | None) -> Op:
    dtype = dtype_of(value)
    return Op("given", tuple(value.shape), dtype, native=value, weight=weight)


def _native(holder: Any, name: str, value: Any) -> Any:
    return library_of(holder).activations.get(value) if name.endswith("activation") else value
