"""Records the operations of Keras's backend, and a layer's call with its settings."""

from __future__ import annotations

from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Callable, ContextManager, Iterator, NamedTuple

import keras

from ...core.modules import join
from ...core.taps import Event, Hook, Tap
from ...core.tensors import Tensor
from ...core.trees import leaves
from ..introspection import patched
from ..programs import Op, Program, map_nested
from ..recording import BaseOpRecorder
from ..sketches import WholeRun
from .hooks import intercept, is_concrete, wrapping
from .releases import library_of
from .structure import layer_settings, sublayers, variables
from .tensors import adopt, dtype_of, export

# A two-way LSTM has five. A block of more has patches inside, which a second call would lack.
MAX_LAYERS = 5


class _LayerCall(NamedTuple):
    path: str
    function: Callable[..., Any]
    args: Any
    kwargs: Any


class KerasOpRecorder:
    """The `calls` of each program are one step, whose arguments include the layer's settings."""

    def __init__(self, model: Any, upcast_from: str | None, cuts: set[Tap]) -> None:
        weights = {name: _backend_variable(variable) for name, variable in variables(model).items()}
        self._operations = _backend_recorder()(
            partial(intercept, model), weights, upcast_from, cuts
        )
        self._model = model
        self._layers = dict(sublayers(model))
        self._returned: _LayerCall | None = None  # unless another layer was entered since

    @contextmanager
    def intercept(self, hook: Hook, reading: object = None) -> Iterator[None]:
        def around(path: str, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            result = call(*args, **kwargs)
            self._returned = _LayerCall(path, call, args, kwargs)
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

    def for_a_sketch(self) -> None:
        self._operations.for_a_sketch()

    def whole_run(self, native: Any) -> WholeRun | None:
        return self._operations.whole_run(native)

    def whole_run_passing(self, slot: str) -> WholeRun | None:
        return self._operations.whole_run_passing(slot)

    def passing(self, slot: str) -> Program | None:
        program = self._operations.passing(slot)
        if program:
            program.calls = self._last_call(slot)
        return program

    def _last_call(self, slot: str) -> Program | None:
        """The call that has just returned, as a program of one step."""
        call = self._returned
        if call is None:
            return None
        layer = self._layers[call.path]
        if len(list(sublayers(layer))) > MAX_LAYERS:
            return None
        rerun = _LayerRerun(layer, call, slot)
        op = Op(type(layer).__name__, None, "", rerun, rerun.arguments())
        return Program(op, self._operations)


class _LayerRerun:
    """Calls a layer again. Its weights and its settings are arguments, so a trial can edit them."""

    def __init__(self, layer: Any, call: _LayerCall, slot: str) -> None:
        self._call, self._slot = call, slot
        self._holder = getattr(layer, "cell", layer)  # a recurrent layer's settings are its cell's
        self._weights = {join(call.path, role): held for role, held in variables(layer).items()}
        settings = layer_settings(self._holder)
        self._settings = {name: settings[name] for name in settings if name not in call.kwargs}

    def arguments(self) -> dict[int | str, Any]:
        """As they were in the true call."""
        given = {**dict(enumerate(self._call.args)), **self._call.kwargs}
        arguments = {key: map_nested(_given, value) for key, value in given.items()}
        arguments["weights_now"] = [_leaf(held, name) for name, held in self._weights.items()]
        return {**arguments, **self._settings}

    def __call__(self, *args: Any, weights_now: list[Any], **named: Any) -> Any:
        kwargs = {name: value for name, value in named.items() if name not in self._settings}
        with ExitStack() as undo:
            for name, original in self._settings.items():
                if named[name] != original:
                    setting = _native(self._holder, name, named[name])
                    undo.enter_context(patched(self._holder, name, setting))
            for variable, values in zip(self._weights.values(), weights_now):
                if values is not variable:
                    undo.callback(variable.assign, adopt(export(variable).copy()))
                    variable.assign(values)
            return leaves(self._call.function(*args, **kwargs))[self._slot]


def _backend_recorder() -> type[BaseOpRecorder]:
    backend = keras.backend.backend()
    if backend == "torch":
        from ..torch.recording import TorchOpRecorder

        return TorchOpRecorder
    if backend == "jax":
        from ..jax.recording import JaxOpRecorder

        return JaxOpRecorder
    from .operations import TensorFlowOpRecorder

    return TensorFlowOpRecorder


def _backend_variable(variable: Any) -> Any:
    """Keras 3 wraps it. Keras 2 has TensorFlow's own, whose `value` is a method."""
    return variable if callable(variable.value) else variable.value


def _given(value: Any) -> Any:
    return _leaf(value, None) if is_concrete(value) else value


def _leaf(value: Any, weight: str | None) -> Op:
    dtype = dtype_of(value)
    return Op("given", tuple(value.shape), dtype, native=value, weight=weight)


def _native(holder: Any, name: str, value: Any) -> Any:
    return library_of(holder).activations.get(value) if name.endswith("activation") else value
