"""Which layer feeds which, read from the source of a model's forward pass without running it.

There are no inputs to run a model on when its weights are transferred, and tracers give up at the
first branch on a shape. A layer that the walk never reaches is left out, which callers must treat
as not known.
"""

from __future__ import annotations

import weakref
from typing import Any, Iterable, NamedTuple

from .flow_values import NOTHING, sources
from .flow_walk import Follower, SourceWalk

# Real models take about 10.
_STEPS_PER_LAYER = 500


class _FinishedWalk(NamedTuple):
    paths: dict[int, str]  # the layers that the model had then
    fed_by: dict[str, tuple[str, ...]]


_walked: dict[int, _FinishedWalk] = {}  # by the model's id


class Flow:
    """Subclassed for each framework. After `run(model)`, `fed_by` is in order of first call."""

    method = ""
    """The name of the method that holds a layer's computation."""

    def __init__(self, paths: dict[int, str]) -> None:
        """`paths` has the layers that hold weights, by their `id`."""
        self.paths = paths
        self.fed_by: dict[str, tuple[str, ...]] = {}
        self._running: set[int] = set()

    def weighted(self, layer: Any) -> list[str] | None:
        """The paths of the weighted layers in `layer`, itself included; None if it is no layer."""
        raise NotImplementedError

    def built_in(self, layer: Any, inputs: frozenset[str]) -> Any:
        """The output of a container whose source does not show its wiring, or else None."""
        raise NotImplementedError

    def run(self, model: Any) -> dict[str, tuple[str, ...]]:
        # One check lists a model's layers several times, and a walk takes tens of milliseconds.
        key = id(model)
        if key not in _walked or _walked[key].paths != self.paths:
            self._walk_through(model)
            _walked[key] = _FinishedWalk(self.paths, self.fed_by)
            weakref.finalize(model, _walked.pop, key, None)
        return _walked[key].fed_by

    def _walk_through(self, model: Any) -> None:
        self._walk = SourceWalk(self._follower, self.fed_by, _STEPS_PER_LAYER * len(self.paths))
        try:
            self.apply(model, [NOTHING])
        except Exception:  # the wiring is only evidence, and any Python may be in a model
            self.fed_by.clear()
        del self._walk  # a cycle through it would keep the model's layers alive

    def paths_among(self, layers: Iterable[Any]) -> list[str]:
        """Of those layers that hold weights."""
        return [self.paths[id(layer)] for layer in layers if id(layer) in self.paths]

    def in_turn(self, layers: Iterable[Any], inputs: frozenset[str]) -> frozenset[str]:
        """The output of layers that each feed the next, as in a `Sequential`."""
        for layer in layers:
            inputs = sources([self.apply(layer, [inputs])])
        return inputs

    def record(self, path: str, inputs: frozenset[str]) -> frozenset[str]:
        self.fed_by.setdefault(path, tuple(sorted(inputs)))
        return frozenset([path])

    def apply(self, layer: Any, args: list[Any], keywords: dict[str, Any] | None = None) -> Any:
        keywords = keywords or {}
        inputs = sources([*args, *keywords.values()])
        inside = self.weighted(layer)
        if not inside:
            return inputs
        if len(inside) == 1:  # there is no wiring within it to read
            return self.record(inside[0], inputs)
        output = self.built_in(layer, inputs)
        if output is None and id(layer) not in self._running:  # it may hand itself to a function
            self._running.add(id(layer))
            forward = getattr(type(layer), self.method, None)
            output = self._walk.enter(forward, layer, args, keywords)
            self._running.remove(id(layer))
        return inputs if output is None else output

    def _follower(self, callee: Any) -> Follower | None:
        """For a layer, or for one of its methods. None for anything else."""
        owner = getattr(callee, "__self__", callee)
        if self.weighted(owner) is None:
            return None
        if owner is callee or callee.__name__ in ("__call__", self.method):
            return lambda args, keywords: self.apply(owner, args, keywords)
        return lambda args, keywords: self._walk.enter(callee.__func__, owner, args, keywords)
