"""A second run of a traced side, patched to the first, which shows the noise of each segment."""

from __future__ import annotations

import itertools
from collections.abc import Set

from ..core.relative_error import RelativeError, relative_error
from ..core.taps import RESULT, Calls, Event, Finished, Tap
from ..core.tensors import HALF, Tensor, kind_of
from ..core.trace import Activation, PaddingMasks, Trace
from ..limits.reruns import SEEDS_PER_RUN
from .shortcuts import due


class Remeasuring:
    """The hook for that run. `moved` has how far each of the `wanted` activations moved."""

    def __init__(
        self,
        trace: Trace,
        wanted: Set[int],
        patched: Set[int],
        masks: PaddingMasks,
        skipping: Set[str],
        *,
        in_float64: bool,  # or else the run is in its own precision, and each patch moves by an ulp
    ) -> None:
        self.moved: dict[int, RelativeError] = {}
        activations = (trace.activations[index] for index in patched | wanted)
        self._by_tap = {activation.tap: activation for activation in activations}
        self._waiting, self._patched, self._skipping = set(wanted), patched, skipping
        self._masks, self._in_float64 = masks, in_float64
        self._calls = Calls()
        self._seeds = itertools.count(SEEDS_PER_RUN)  # the inputs have the first

    def __call__(self, event: Event) -> dict[str, Tensor]:
        patches = {}
        for arg, tap in self._calls.taps(event).items():
            tensor = event.tensors[arg]
            activation = self._activation_at(tap, tensor)
            if activation is None:
                continue
            traced = Tensor.of(activation.kept.get())
            self._measure(activation, traced, tensor)
            if activation.index in self._patched:
                patches[arg] = self._as_patch(traced, tensor.dtype)
        if not self._waiting:
            raise Finished
        if result := due(event, self._calls, self._skipping):
            traced = Tensor.of(self._by_tap[result].kept.get())
            patches[RESULT] = self._as_patch(traced, traced.dtype)
        return patches

    def see_output(self, tap: Tap, tensor: Tensor) -> None:
        if activation := self._activation_at(tap, tensor):
            self._measure(activation, Tensor.of(activation.kept.get()), tensor)

    def _activation_at(self, tap: Tap, tensor: Tensor) -> Activation | None:
        activation = self._by_tap.get(tap)
        if activation and activation.shape == tensor.shape and kind_of(tensor.dtype) == "float":
            return activation
        return None

    def _as_patch(self, traced: Tensor, dtype: str) -> Tensor:
        if self._in_float64:
            return traced
        return traced.astype(dtype).perturbed(next(self._seeds))

    def _measure(self, activation: Activation, traced: Tensor, tensor: Tensor) -> None:
        if activation.index not in self._waiting:
            return
        self._waiting.remove(activation.index)
        if self._in_float64:
            # A stored 16-bit table is handed on as it is. Anything else escaped the upcast.
            if tensor.dtype not in ("float64", *HALF):
                return
            # Half an ulp more, lost here, makes the sums twice as quick.
            tensor = tensor.astype(traced.dtype)
        mask = self._masks.get(activation.index)
        self.moved[activation.index] = relative_error(traced, tensor, mask)
