"""All that the search for faults asks of the reference."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from .. import frameworks
from ..frameworks.protocol import Event, Sighting, Visit
from ..frameworks.sightings import Calls
from ..models.sides import Side, SideError
from ..numerics.spread import Spread, spread
from ..numerics.tensors import HALF, Array, Tensor, kind_of
from .ends import Ends
from .reruns import parameters
from .rounding import take_inventory
from .store import Store
from .trace import END, Capture, Trace, Value, floats_of
from .twins import Inventory

# Moving the anchors by one ulp shows about this much less of the noise than float64 does.
NUDGE_SHORTFALL = 8

Live = dict[int, Array]  # by value: the elements that the outputs depend on, where not all do


@dataclass(frozen=True)
class Regime:
    """How the reference is run so that it is comparable with a 16-bit candidate."""

    dtype: str | None = None  # the candidate's, to which the inputs and `shared` are rounded
    shared: tuple[str, ...] = ()
    folded: bool = False  # the candidate has rounded parameters of its own


class Reference(Protocol):
    @property
    def precision(self) -> str | None: ...

    def inventory(self, dtype: str) -> Inventory: ...

    def capture(self, regime: Regime, store: Store) -> Trace:
        """Raises `SideError` if the reference does."""

    def live(self) -> Live | None:
        """None if the reference cannot be differentiated."""

    def noise(self, anchored: set[int], live: Live) -> dict[int, Spread]:
        """The rounding noise of these values, each computed from exact copies of the others."""


class LiveReference:
    def __init__(self, side: Side, ends: Ends) -> None:
        self.side, self.ends = side, ends
        self.model = side.models[0]
        self.precision = side.precision
        self._regime = Regime()
        self._trace = Trace()

    def inventory(self, dtype: str) -> Inventory:
        return take_inventory(self.model, dtype)

    def capture(self, regime: Regime, store: Store) -> Trace:
        self._regime = regime
        wide = self.precision if self.precision in HALF else None
        try:
            self._trace = self._capture(store, wide)
        except SideError:
            if wide is None:
                raise
            self._trace = self._capture(store, None)
        return self._trace

    def _capture(self, store: Store, wide: str | None) -> Trace:
        capture = Capture(store, narrow=wide is not None)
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

        try:
            masks = self.model.reach(seeded)
        except SideError:
            return None
        if masks is None:
            return None
        found = ((value, masks.get(value.origin)) for value in self._trace.values)
        return {v.index: mask.data for v, mask in found if mask and mask.shape == v.shape}

    def noise(self, anchored: set[int], live: Live) -> dict[int, Spread]:
        values = [self._trace.values[index] for index in anchored]
        with ExitStack() as stack:
            if self._regime.folded and self._regime.dtype:
                shared = set(self._regime.shared)
                own = [name for name in parameters(self.model) if name not in shared]
                stack.enter_context(self.model.rounded(own, self._regime.dtype))
            wide = self.precision if self.precision in HALF else self._regime.dtype
            found = {}
            if self.precision != "float64":
                found = self._remeasure(_Remeasure(values, live, nudge=False), wide or "float32")
            return found or self._remeasure(_Remeasure(values, live, nudge=True), None)

    def _remeasure(self, visit: _Remeasure, wide: str | None) -> dict[int, Spread]:
        try:
            outputs = self._run(visit, wide, visit.move)
        except SideError:
            return {}
        for path, tensor in outputs.items():
            visit.measure(("", 0, END, path), tensor)
        return visit.noise

    def _run(self, visit: Visit, wide: str | None, move: Any = None) -> dict[str, Tensor]:
        def alter(tensor: Tensor) -> Tensor:
            tensor = tensor.astype(self._regime.dtype or tensor.dtype).astype(tensor.dtype)
            return move(tensor) if move else tensor

        with self._rounded(), frameworks.keeping_rng(), self.model.intercept(visit):
            output = self.side.run(wide=wide, alter=alter)
        return {p: frameworks.export(t) for p, t in self.ends.of_reference(output).items()}

    @contextmanager
    def _rounded(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self._regime.dtype:
                stack.enter_context(self.model.rounded([*self._regime.shared], self._regime.dtype))
            yield


class _Remeasure:
    """Compares a second run of the reference with the first, and anchors it to the first."""

    def __init__(self, values: list[Value], live: Live, nudge: bool) -> None:
        self.noise: dict[int, Spread] = {}
        self._values = {value.origin: value for value in values}
        self._live, self._nudge = live, nudge
        self._calls = Calls()
        self._seeds = itertools.count()

    def __call__(self, event: Event) -> dict[str, Tensor]:
        anchors = {}
        for slot, sighting in self._calls.sightings(event).items():
            first = self.measure(sighting, event.tensors[slot])
            if first is not None:
                anchors[slot] = self.move(
                    first.astype(event.tensors[slot].dtype) if self._nudge else first
                )
        return anchors

    def move(self, tensor: Tensor) -> Tensor:
        return tensor.nudged(next(self._seeds)) if self._nudge else tensor

    def measure(self, sighting: Sighting, tensor: Tensor) -> Tensor | None:
        value = self._values.get(sighting)
        if value is None or tensor.shape != value.shape or floats_of(tensor) is None:
            return None
        first = Tensor.of(value.kept.get())
        if self._nudge:
            moved = spread(first, tensor, self._live.get(value.index))
            self.noise[value.index] = moved * NUDGE_SHORTFALL
        elif tensor.dtype == "float64":
            # Half an ulp more, lost here, makes the sums twice as quick.
            narrow = tensor.astype(first.dtype)
            self.noise[value.index] = spread(first, narrow, self._live.get(value.index))
        return first
