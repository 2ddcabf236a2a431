"""All that the search for faults asks of the reference."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

import numpy as np

from .. import frameworks
from ..frameworks.protocol import RESULT, Event, Layer, Route, Sighting, Visit
from ..frameworks.sightings import Calls
from ..models.sides import Side, SideError, snapshot
from ..numerics.spread import Spread, spread
from ..numerics.store import Store
from ..numerics.tensors import Array, Tensor, coarsest, kind_of
from .ends import Ends
from .limits import FACTOR, NUDGED_SHARE, ceiling, nudge_factor
from .regime import Regime, is_lossy, precision_of, upcasts
from .reruns import parameters
from .rounding import take_inventory
from .shortcuts import Finished, due, skipped
from .trace import END, Capture, Trace, Value
from .twins import Inventory

Live = dict[int, Array]  # by value: the elements that the outputs depend on, where not all do


class Reference(Protocol):
    side: Side
    # Known once it is captured:
    upcast: bool  # it was captured in float64
    routes: list[Route]

    @property
    def precision(self) -> str | None: ...

    def inventory(self, dtype: str) -> Inventory: ...

    def capture(self, regime: Regime, store: Store) -> Trace:
        """Raises `SideError` if the reference does."""

    def live(self) -> Live | None:
        """None if the reference cannot be differentiated."""

    def noise(self, wanted: set[int], anchored: set[int], live: Live) -> dict[int, Spread]:
        """The rounding noise of the `wanted` values, from exact copies of the `anchored` ones."""


class LiveReference:
    def __init__(self, side: Side, ends: Ends) -> None:
        self.side, self.ends = side, ends
        self.model = side.models[0]
        self.precision = side.precision
        self.upcast = False
        self.routes: list[Route] = []
        self._regime = Regime()
        self._trace, self._store = Trace(), Store()
        self._layers: list[Layer] = []

    def inventory(self, dtype: str) -> Inventory:
        inventory = take_inventory(self.model, dtype)
        self._layers = inventory.layers
        return inventory

    def capture(self, regime: Regime, store: Store) -> Trace:
        self._regime, self._store = regime, store
        self.upcast = is_lossy(self.side) and upcasts(self.side, throughout=True)
        routed = self.side.known.routed
        self.side = self.side.following([], 0) if routed else self.side
        try:
            self._trace = self._capture(precision_of(self.side) if self.upcast else None)
        except SideError:
            if not self.upcast:
                raise
            self.upcast, self._trace = False, self._capture(None)
        if routed:
            self.routes = self.side.known.latest.routes
            digits = coarsest(self.side.digits, regime.dtype)
            self.side = self.side.following(self.routes, ceiling(digits))
        return self._trace

    def _capture(self, wide: str | None) -> Trace:
        capture = Capture(self._store, narrow=wide is not None)
        for path, tensor in self._run(capture, wide).items():
            capture.keep(("", 0, END, path), tensor)
        return capture.trace

    def live(self) -> Live | None:
        def seeded() -> list[tuple[Any, Tensor]]:
            random = np.random.default_rng(0)
            seeds = []
            for path, output in self.ends.of_reference(self.side.run()).items():
                tensor = frameworks.export(output)
                if kind_of(tensor.dtype) == "float":
                    cotangent = random.standard_normal(tensor.shape, np.float32)
                    seeds.append((output, Tensor.of(cotangent * self.ends.live.get(path, True))))
            return seeds

        self._store.make_room()
        try:
            with self.side.resetting():
                masks = self.model.reach(seeded)
        except SideError:
            return None
        if masks is None:
            return None
        found = ((value, masks.get(value.origin)) for value in self._trace.values)
        return {v.index: mask.data for v, mask in found if mask and mask.shape == v.shape}

    def noise(self, wanted: set[int], anchored: set[int], live: Live) -> dict[int, Spread]:
        values = [self._trace.values[index] for index in anchored | wanted]
        counts = {layer: len(calls) for layer, calls in self._trace.calls.items()}
        known = {value.origin for value in values if value.index not in wanted}
        skipping = skipped(self._layers, counts, known)
        reading = {value.origin[0] for value in values if value.index in wanted}

        def remeasure(wide: str | None) -> dict[int, Spread]:
            # A result that was put in may be laid out otherwise than the code after it expects.
            for layers in (skipping, set()) if skipping else (skipping,):
                visit = _Remeasure(values, wanted, anchored, layers, live, nudge=wide is None)
                try:
                    for path, tensor in self._run(visit, wide, visit.move, reading, True).items():
                        visit.measure(("", 0, END, path), tensor)
                except Finished:
                    pass
                except SideError:
                    continue
                return visit.noise
            return {}

        with ExitStack() as stack:
            if self._regime.folded and self._regime.dtype:
                shared = set(self._regime.shared)
                own = [name for name in parameters(self.model) if name not in shared]
                stack.enter_context(self.model.rounded(own, self._regime.dtype))
            wide: str | None = coarsest(precision_of(self.side), self._regime.dtype)
            if self.precision == "float64" or (is_lossy(self.side) and not self.upcast):
                wide = None
            found = (remeasure(wide) if wide else {}) or remeasure(None)
        if self.upcast and self._regime.own:
            with self.model.nudged([*self._regime.own], 0):
                for index, noise in remeasure(wide).items():
                    found[index] = found.get(index, noise * 0) | noise * NUDGED_SHARE
        return found

    def _run(
        self,
        visit: Visit,
        wide: str | None,
        move: Any = None,
        reading: set[str] | None = None,
        dither: bool = False,
    ) -> dict[str, Tensor]:
        def alter(tensor: Tensor) -> Tensor:
            tensor = tensor.astype(self._regime.dtype or tensor.dtype).astype(tensor.dtype)
            return move(tensor) if move else tensor

        self._store.make_room()
        with (
            self._rounded(),
            frameworks.keeping_rng(),
            self.side.resetting(),
            self.model.intercept(visit, reading),
        ):
            output = self.side.run(wide=wide, alter=alter, dither=dither)
            tensors = snapshot(self.ends.of_reference(output))
        return {path: frameworks.export(tensor) for path, tensor in tensors.items()}

    @contextmanager
    def _rounded(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self._regime.dtype:
                stack.enter_context(self.model.rounded([*self._regime.shared], self._regime.dtype))
            yield


class _Remeasure:
    """Compares a second run of the reference with the first, and anchors it to the first."""

    def __init__(
        self,
        values: list[Value],
        wanted: set[int],
        anchored: set[int],
        skipping: set[str],
        live: Live,
        nudge: bool,
    ) -> None:
        self.noise: dict[int, Spread] = {}
        self._values = {value.origin: value for value in values}
        self._waiting, self._anchored, self._skipping = set(wanted), anchored, skipping
        self._live, self._nudge = live, nudge
        self._calls = Calls()
        self._seeds = itertools.count()

    def __call__(self, event: Event) -> dict[str, Tensor]:
        anchors = {}
        for slot, sighting in self._calls.sightings(event).items():
            first = self.measure(sighting, event.tensors[slot])
            if first is not None and self._values[sighting].index in self._anchored:
                anchors[slot] = self.move(
                    first.astype(event.tensors[slot].dtype) if self._nudge else first
                )
        if not self._waiting:
            raise Finished
        if result := due(event, self._calls, self._skipping):
            anchors[RESULT] = self.move(Tensor.of(self._values[result].kept.get()))
        return anchors

    def move(self, tensor: Tensor) -> Tensor:
        return tensor.nudged(next(self._seeds)) if self._nudge else tensor

    def measure(self, sighting: Sighting, tensor: Tensor) -> Tensor | None:
        value = self._values.get(sighting)
        if value is None or tensor.shape != value.shape or kind_of(tensor.dtype) != "float":
            return None
        first = Tensor.of(value.kept.get())
        if value.index not in self._waiting:
            return first
        self._waiting.remove(value.index)
        if self._nudge:
            moved = spread(first, tensor, self._live.get(value.index))
            self.noise[value.index] = moved * (nudge_factor(moved) / FACTOR)
        elif tensor.dtype == "float64":
            # Half an ulp more, lost here, makes the sums twice as quick.
            narrow = tensor.astype(first.dtype)
            self.noise[value.index] = spread(first, narrow, self._live.get(value.index))
        return first
