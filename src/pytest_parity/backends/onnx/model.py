"""An ONNX graph as something to call: whole, or step by step while a check looks on."""

from __future__ import annotations

import os
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import cached_property
from typing import Any, Callable, Iterator, Mapping, NamedTuple

import numpy as np

from ... import backends
from ...core.taps import Edge, Hook
from ...core.tensors import Tensor, kind_of
from ...core.trees import Record
from ...errors import suggest
from ..watcher import Watcher
from .cache import Cache, find_cache
from .graph import OnnxGraph
from .merged import branch, switch_of
from .recording import OnnxOpRecorder
from .runtime import Runtime
from .steps import OnnxStep, plan

_UPCAST: ContextVar[bool] = ContextVar("upcast", default=False)


class OtherGraphs(NamedTuple):
    """Those of a model's folder that the model itself does not run."""

    # By their files: what loads the model from those instead. That gives None if they are equal.
    ways: Mapping[str, Callable[[], Any]] = {}
    unknown: tuple[str, ...] = ()


class OnnxModel:
    """Takes the graph's inputs by position or name, and returns its outputs by name.

    With a `label`, it is one part of a model, and the names of its steps start with that.
    """

    def __init__(
        self, source: str | OnnxGraph, providers: Any = ("CPUExecutionProvider",), label: str = ""
    ) -> None:
        self.graph = source if isinstance(source, OnnxGraph) else OnnxGraph(source)
        self.label, self.prefix = label, f"{label}:" if label else ""
        self.watcher: Watcher | None = None
        self.recording: OnnxOpRecorder | None = None
        self.other_graphs = OtherGraphs()
        self._runtime = Runtime(self.graph, list(providers))
        self.warnings, self.uses_tf32 = self._runtime.warnings, self._runtime.uses_tf32
        self.input_names = list(self.graph.input_names)
        self.output_names = list(self.graph.outputs)

    def __repr__(self) -> str:
        given, made = ", ".join(self.input_names), ", ".join(self.output_names)
        return f"<{os.path.basename(self.graph.path)}: ({given}) -> {made}>"

    @cached_property
    def steps(self) -> list[OnnxStep]:
        return [replace(step, path=self.prefix + step.path) for step in plan(self.graph)]

    @cached_property
    def switch(self) -> str:
        return switch_of(self.graph)

    @cached_property
    def cache(self) -> Cache:
        if not self.switch:
            return find_cache(self.graph, self.graph)
        return find_cache(*(branch(self.graph, self.switch, flag) for flag in (False, True)))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Record:
        if _UPCAST.get():  # casting the result would pass for a rerun that has no noise
            raise TypeError("an ONNX graph fixes its own dtypes, so it cannot run in float64")
        inputs = bound(self.input_names, args, kwargs)
        feeds = {name: _fitted(self.graph, name, value) for name, value in inputs.items()}
        if self.watcher is None:
            return Record(zip(self.output_names, self._runtime.run(feeds)))
        if self.label:  # the whole model shows its own inputs and outputs
            return Record(self._stepped(self.watcher, feeds))
        given = self.watcher.passing("", "in", feeds)
        return Record(self.watcher.passing("", "out", self._stepped(self.watcher, given)))

    def _stepped(self, watcher: Watcher, inputs: dict[str, Any]) -> dict[str, Any]:
        values = dict(inputs)
        for step, spent in zip(self.steps, self._last_needed):
            _show(watcher, step, "in", step.inputs, values)
            for index in step.nodes:
                self._run_node(index, values)
            _show(watcher, step, "out", step.outputs, values)
            for name in spent:
                values.pop(name, None)
        return {name: self._value(name, values) for name in self.graph.outputs}

    @cached_property
    def _last_needed(self) -> list[set[str]]:
        """For each step, the values that no later step needs, whose memory can be freed."""
        needed_later = set(self.graph.outputs)
        last_needed = []
        for step in reversed(self.steps):
            needs = {name for index in step.nodes for name in self.graph.needs[index]}
            last_needed.append(needs - needed_later)
            needed_later |= needs
        return last_needed[::-1]

    def _run_node(self, index: int, values: dict[str, Any]) -> None:
        given = [self._value(name, values) for name in self.graph.needs[index]]
        results = self._runtime.run_node(index, given)
        if self.recording:
            self.recording.ran(index, self._runtime, given, results, self.prefix)
        values.update(zip(filter(None, self.graph.nodes[index].output), results))

    def _value(self, name: str, values: dict[str, Any]) -> Any:
        """What this run has made under that name, or else what the graph stores."""
        return values[name] if name in values else self.graph.value(name)


def bound(names: list[str], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments by name, for a graph that takes these."""
    takes = f"the graph takes {', '.join(names) or 'no input'}"
    if len(args) > len(names):
        raise TypeError(f"{len(args)} inputs were given, but {takes}")
    given = dict(zip(names, args))
    for name, value in kwargs.items():
        if name not in names:
            near = suggest(name, names)
            remedy = near if near.endswith("?") else "leave it out"
            raise TypeError(f"there is no input {name!r}: {takes}; {remedy}")
        if name in given:
            raise TypeError(f"the input {name!r} was given both by position and by name")
        given[name] = value
    missing = [name for name in names if given.get(name) is None]
    if missing:
        raise TypeError(f"the input {missing[0]!r} is missing: {takes}")
    return {name: given[name] for name in names}


def _show(
    watcher: Watcher, step: OnnxStep, edge: Edge, names: tuple[str, ...], values: dict[str, Any]
) -> None:
    """The watcher may patch what it is shown."""
    if not step.silent:
        passed = watcher.passing(step.path, edge, [values[name] for name in names])
        values.update(zip(names, passed))


def _fitted(graph: OnnxGraph, name: str, value: Any) -> Any:
    """An input as an array of its declared dtype, if it has that kind of values and fits."""
    if not graph.inputs[name].HasField("tensor_type"):
        return value
    declared = graph.inputs[name].tensor_type
    dtype = graph.numpy_type(declared.elem_type)
    array = backends.export(value).values()
    if kind_of(array.dtype.name) != kind_of(dtype.name):
        raise TypeError(
            f"the input {name!r} is {array.dtype}, but the graph takes {dtype}; cast it"
        )
    if declared.HasField("shape"):
        _require_shape(name, array.shape, [_length(dim) for dim in declared.shape.dim])
    # With no copy, a check sees that one graph's output is the next one's input.
    cast = array.astype(dtype, order="C", copy=False)
    if kind_of(dtype.name) == "integer" and not np.array_equal(cast, array):
        raise ValueError(f"the values of the input {name!r} do not fit the graph's {dtype}")
    return cast


def _length(dim: Any) -> int | str:
    """A number if the export fixed it, and otherwise its name."""
    if dim.dim_value > 0:
        return int(dim.dim_value)
    return dim.dim_param or "?"


def _require_shape(name: str, shape: tuple[int, ...], declared: list[int | str]) -> None:
    takes = ", ".join(map(str, declared))
    misfit = f"the input {name!r} has shape {shape}, but the graph takes ({takes})"
    if len(shape) != len(declared):
        raise ValueError(misfit)
    for axis, (length, fixed) in enumerate(zip(shape, declared)):
        if isinstance(fixed, int) and length != fixed:
            raise ValueError(
                f"{misfit}: the export fixed axis {axis} at {fixed}; export it as a dynamic axis"
            )


@contextmanager
def running(upcast_from: str | None) -> Iterator[None]:
    token = _UPCAST.set(bool(upcast_from))
    try:
        yield
    finally:
        _UPCAST.reset(token)


@contextmanager
def intercept(model: Any, hook: Hook) -> Iterator[None]:
    def is_array(value: Any) -> bool:
        return isinstance(value, np.ndarray) and value.dtype.kind in "biufc"

    def patched(old: Any, new: Tensor) -> Any:
        return new.values().astype(old.dtype, order="C")

    before, model.watcher = model.watcher, Watcher(hook, is_array, Tensor.of, patched)
    try:
        yield
    finally:
        model.watcher = before
