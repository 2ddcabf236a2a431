"""Stand-ins for objects that live in another interpreter."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol

from .. import backends
from ..backends import loaders, runs
from ..backends.programs import ListedOp, SourceLine
from ..backends.protocol import Capability, Gradients, Rounding, Seeded
from ..core.modules import Layer
from ..core.taps import Hook, Tap
from ..core.tensors import Array, Tensor
from ..core.trees import map_leaves
from ..errors import UsageError
from .recordings.archive import Archive
from .recordings.scopes import Unavailable, if_recorded, is_own_module
from .worker.codec import stored
from .worker.relay import receiving


class Channel(Protocol):
    """Carries the operations of `worker.service.Service`."""

    @property
    def alive(self) -> bool: ...

    @property
    def is_remote(self) -> bool:
        """Whether the objects are in another interpreter, where no function of this one can go."""

    @property
    def is_recording(self) -> bool:
        """Whether it writes a recording, or reads one."""

    def archive(self, model: Proxy) -> Archive: ...

    def request(self, operation: str, *args: Any, path: str = "") -> Any:
        """`path` is what to call any proxies in the answer."""

    def offering(self, function: Callable[[Any], Any]) -> AbstractContextManager[int]:
        """A number by which the other side can call `function` back."""


@dataclass(eq=False)
class Remote:
    """What is known here of an object there."""

    channel: Channel
    path: str
    handle: int
    identity: int
    type: str
    framework: str | None  # if it is a model
    method: bool
    owner: Proxy | None = None  # the object that it is an attribute of


class Proxy:
    """Forwards attributes, indexing and calls. Tensors and plain values come back as copies."""

    __slots__ = ("__weakref__", "_parity_remote")

    def __init__(self, remote: Remote) -> None:
        object.__setattr__(self, "_parity_remote", remote)

    def __getattr__(self, name: str) -> Any:
        __tracebackhide__ = True
        if name.startswith("__") or name == "_parity_remote":  # probes by inspect and pytest
            raise AttributeError(name)
        reader = sys._getframe(1).f_globals.get("__name__", "")
        if is_own_module(reader):
            found, value = _attribute_for_a_check(self, name)
        else:
            found, value = _request(self, "getattr", f".{name}", name)
        if not found:
            raise AttributeError(f"{self!r} has no attribute {name!r}")
        if isinstance(value, Proxy):
            remote_of(value).owner = self
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        _request(self, "setattr", "", name, value)

    def __getitem__(self, key: Any) -> Any:
        __tracebackhide__ = True
        return _request(self, "getitem", f"[{key!r}]", key)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        result = _request(self, "call", "()", args, kwargs, runs.current().options.upcast_from)
        tape = TAPE.get()
        return result if tape is None else tape.watch(result)

    def __len__(self) -> int:
        return int(_request(self, "len", ""))

    def __iter__(self) -> Iterator[Any]:
        items: list[Any] = _request(self, "items", "[...]")
        return iter(items)

    def __bool__(self) -> bool:
        return True

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Proxy) and _key(self) == _key(other)

    def __hash__(self) -> int:
        return hash(_key(self))

    def __repr__(self) -> str:
        return f"<{remote_of(self).type} at {remote_of(self).path}>"

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise UsageError(
            f"{self!r} cannot be copied, as it is recorded or in another interpreter; load a "
            "second model instead"
        )

    def __parity_class__(self) -> str:
        return remote_of(self).type

    def __parity_attributes__(self) -> dict[str, Any] | None:
        found: dict[str, Any] | None = _request(self, "attributes", "")
        return found


def remote_of(proxy: Proxy) -> Remote:
    remote: Remote = object.__getattribute__(proxy, "_parity_remote")
    return remote


def _key(proxy: Proxy) -> tuple[int, int]:
    return id(remote_of(proxy).channel), remote_of(proxy).identity


def _request(proxy: Proxy, operation: str, step: str, *args: Any) -> Any:
    __tracebackhide__ = True
    remote = remote_of(proxy)
    return remote.channel.request(operation, proxy, *args, path=remote.path + step)


def _attribute_for_a_check(proxy: Proxy, name: str) -> tuple[bool, Any]:
    """One that a recording lacks counts as absent. If the test itself reads it, that is stale."""
    try:
        with if_recorded():
            found, value = _request(proxy, "getattr", f".{name}", name)
    except Unavailable:
        return False, None
    return found, value


def remote_model(proxy: Proxy) -> RemoteModel | None:
    framework = remote_of(proxy).framework
    return RemoteModel(proxy, framework) if framework else None


class RemoteModel:
    """The `Model` behind a proxy."""

    def __init__(self, proxy: Proxy, framework: str) -> None:
        self.native, self.channel = proxy, remote_of(proxy).channel
        self.backend = backends.backend_named(framework)
        self.can = self.backend.can
        if self.channel.is_recording:  # which has no source
            self.can &= ~Capability.RECORD_OPS

    def adopt(self, tensor: Tensor) -> Any:
        name = self.backend.name
        return backends.named(name if backends.installed(name) else "numpy").adopt(tensor)

    def uses_tf32(self) -> bool:
        return False  # the log of each run tells

    def is_quantised(self) -> bool:
        # No recording holds this.
        return not self.channel.is_recording and bool(self._ask("is_quantised"))

    def memory(self) -> Array | None:
        return None

    def recorder(self, upcast_from: str | None, cuts: set[Tap]) -> _RemoteRecorder:
        return _RemoteRecorder(self, self._ask("recorder", upcast_from, cuts))

    def watching_angles(self, rounded_to: str | None = None) -> AbstractContextManager[None]:
        return nullcontext()

    def precision(self) -> str | None:
        try:
            dtype: str | None = self._ask("precision")
        except Unavailable:
            return None  # as for a model that does not say
        return dtype

    def layers(self) -> list[Layer]:
        return list(self._ask("layers"))

    def read(self, name: str) -> Tensor:
        tensor: Tensor = self._ask("read", name)
        return tensor

    def write(self, name: str, tensor: Tensor) -> None:
        self._ask("write", name, tensor)

    @contextmanager
    def intercept(self, hook: Hook, reading: set[str] | None = None) -> Iterator[None]:
        with (
            self.channel.offering(receiving(hook, reading)) as number,
            self._within("intercept", number, reading),
        ):
            yield

    def gradient_masks(self, run: Seeded) -> dict[Tap, Tensor] | None:
        def cotangents(_: None) -> list[Tensor | None]:
            tape = Tape()
            token = TAPE.set(tape)
            try:
                return tape.pull_back(run())
            finally:
                TAPE.reset(token)

        with self.channel.offering(cotangents) as number:
            masks: dict[Tap, Tensor] | None = self.channel.request(
                "gradient_masks", self.native, number
            )
        return masks and {Tap(*tap): mask for tap, mask in masks.items()}

    def gradients(self, loss: Any, args: Any, kwargs: Any, upcast_from: str | None) -> Gradients:
        if self.channel.is_remote and not isinstance(loss, Proxy):
            raise UsageError(
                "a loss must run in the interpreter of its model; put it in a module, and give "
                "it as 'py:module:function'"
            )
        value, by_name = self.channel.request(
            "gradients", self.native, loss, args, kwargs, upcast_from
        )
        return value, by_name

    def config(self) -> dict[str, Any]:
        try:
            return dict(self._ask("config"))
        except Unavailable:
            return {}  # as for a model that has none

    def reconfigured(self, name: str, value: Any) -> Any:
        return self._ask("reconfigured", name, value)

    def quantise(self, name: str, rows: Tensor) -> Tensor:
        tensor: Tensor = self._ask("quantise", name, rows)
        return tensor

    def widened(self) -> AbstractContextManager[None]:
        return self._within("enter", "widened", ())

    def unrounded(
        self, clips: dict[str, list[float]], shows_ranges: bool
    ) -> AbstractContextManager[None]:
        return self._within("enter", "unrounded", (clips, shows_ranges))

    def rounding(self) -> Rounding:
        kinds, ranges = self._ask("rounding")
        return kinds, ranges

    def leeway(self, name: str) -> Tensor:
        tensor: Tensor = self._ask("leeway", name)
        return tensor

    def deployed(self) -> AbstractContextManager[None]:
        return self._within("enter", "deployed", ())

    def keeping_state(self) -> AbstractContextManager[None]:
        return self._within("enter", "keeping_state", ())

    def resetting(self) -> AbstractContextManager[None]:
        return self._within("enter", "resetting", ())

    def seeded(self, seed: int) -> AbstractContextManager[None]:
        return self._within("enter", "seeded", (seed,))

    def fingerprints(self, dtype: str) -> dict[str, int]:
        return dict(self._ask("fingerprints", dtype))

    def perturbed(self, names: list[str], seed: int) -> AbstractContextManager[None]:
        return self._within("enter", stored("perturbed"), (names, seed))

    def rounded(self, names: list[str], dtype: str) -> AbstractContextManager[None]:
        return self._within("enter", "rounded", (names, dtype))

    def _ask(self, method: str, *args: Any) -> Any:
        return self.channel.request("model", self.native, method, args)

    @contextmanager
    def _within(self, operation: str, *args: Any) -> Iterator[None]:
        context = self.channel.request(operation, self.native, *args)
        try:
            yield
        finally:
            if self.channel.alive:
                self.channel.request("exit", context)


@dataclass(frozen=True)
class _RemoteRecorder:
    """The programs stay in the worker, and are listed when they are needed."""

    model: RemoteModel
    recorder: Proxy

    @contextmanager
    def intercept(self, hook: Hook, reading: set[str] | None = None) -> Iterator[None]:
        with (
            self.model.channel.offering(receiving(hook, reading)) as number,
            self.model._within("record", self.recorder, number, reading),
        ):
            yield

    def recording(self) -> AbstractContextManager[None]:
        return nullcontext()

    def passing(self, slot: str) -> _RemoteListing | None:
        program = _request(self.recorder, "method", "", "passing", (slot,))
        return program and _RemoteListing(program)

    def program(self, native: Any) -> None:
        return None

    def for_a_sketch(self) -> None:
        _request(self.recorder, "method", "", "for_a_sketch", ())

    def whole_run(self, native: Any) -> None:
        return None

    def whole_run_passing(self, slot: str) -> _RemoteListing | None:
        run = _request(self.recorder, "method", "", "whole_run_passing", (slot,))
        return run and _RemoteListing(run)


@dataclass(frozen=True)
class _RemoteListing:
    program: Proxy

    def steps(self, masks: Mapping[int, Tensor]) -> list[ListedOp]:
        return self._listed("steps", masks)

    def sketch(self) -> list[ListedOp]:
        steps = self._listed("sketch")
        return [step._replace(taps=tuple(Tap(*tap) for tap in step.taps)) for step in steps]

    def _listed(self, method: str, *args: Any) -> list[ListedOp]:
        steps = (ListedOp(*step) for step in _request(self.program, "method", "", method, args))
        return [step._replace(stack=tuple(SourceLine(*f) for f in step.stack)) for step in steps]


def remote_function(function: Any, model: Any) -> Callable[..., Any]:
    """A callable as it is, or the one that "py:module:function" names where `model` lives."""
    if isinstance(function, str) and function.startswith("py:"):
        if isinstance(model, Proxy):
            function = remote_of(model).channel.request(
                "resolve", stored(function[3:]), path=function
            )
        else:
            function = loaders.resolve(function[3:])
    if not callable(function):
        raise UsageError(f"{function!r} is not callable; give a function, or 'py:module:function'")
    checked: Callable[..., Any] = function
    return checked


def own_function(function: Callable[..., Any], model: Any) -> Callable[..., Any]:
    """One of this package's, as it is where `model` lives."""
    return remote_function(f"py:{function.__module__}:{function.__name__}", model)


class Tape:
    def __init__(self) -> None:
        self._returned: list[Any] = []

    def watch(self, result: Any) -> Any:
        def note(path: str, value: Any) -> Any:
            if backends.is_tensor(value):
                self._returned.append(value)
            adapter = backends.of_tensor(value)
            return adapter.watch(value) if adapter else value

        return map_leaves(note, result)

    def pull_back(self, seeds: list[tuple[Any, Tensor]]) -> list[Tensor | None]:
        """A cotangent for each returned tensor, from the first backend that gives one."""
        adapters = dict.fromkeys(filter(None, map(backends.of_tensor, self._returned)))
        found = [adapter.pull_back(seeds, self._returned) for adapter in adapters]
        return [next(filter(None, each), None) for each in zip(*found)]


TAPE: ContextVar[Tape | None] = ContextVar("tape", default=None)
