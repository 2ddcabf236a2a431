"""All that the search asks of the reference: its trace, its padding and its noise."""

from __future__ import annotations

import copy
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import numpy as np

from .. import backends
from ..backends.programs import ListedOp, ProgramListing
from ..backends.protocol import Capability
from ..backends.runs import Route
from ..core.modules import Inventory, Layer, Weight
from ..core.relative_error import RelativeError, relative_error
from ..core.store import Store
from ..core.taps import END, Calls, Event, Finished, Hook, Tap
from ..core.tensors import Array, Tensor, coarsest, kind_of
from ..core.thresholds import ceiling
from ..core.trace import Capture, PaddingMasks, Trace
from ..limits.ladder import FLOAT64, ONE_ULP, OWN_WEIGHTS_ONCE, Rung, climb
from ..limits.noise_floor import NoiseByPlace, larger_of, on_rung
from ..limits.precision import Regime, is_lossy, precision_of, take_inventory, upcasts
from ..limits.reruns import FOR_NOISE
from ..sides.inputs import Inputs
from ..sides.runs import RunError, RunSpec, snapshot
from ..sides.side import Side, parameters
from .comparison import ComparedOutputs, Comparison
from .operations import recording, sketched
from .remeasuring import Remeasuring
from .shortcuts import skipped

# By the index of an activation that follows lost ones: the module on each side that holds them all.
LostPlaces = dict[int, tuple[str, str]]


class Reference(Protocol):
    side: Side
    # Known once it is captured:
    upcast: bool  # it was captured in float64
    routes: list[Route]

    def inventory(self, dtype: str) -> Inventory: ...

    def capture(self, regime: Regime, store: Store) -> Trace:
        """Raises `RunError` if the reference does."""

    def padding(self) -> PaddingMasks | None:
        """None if the reference cannot be differentiated."""

    def noise(self, wanted: set[int], patched: set[int], masks: PaddingMasks) -> NoiseByPlace:
        """The rounding noise of the `wanted` activations, from exact copies of the `patched`."""

    def response(
        self, spec: RunSpec, masks: PaddingMasks, disturbed: Tap | None = None
    ) -> NoiseByPlace:
        """How far each activation moves in another run. Empty if that cannot be made."""

    def given(self, inputs: Inputs) -> tuple[Reference, Trace] | None:
        """The same on other inputs, with its trace, if it can be run on them."""

    def operations(self, wanted: set[Tap], cuts: set[Tap]) -> dict[Tap, ProgramListing | None]:
        """What made the `wanted` activations from those at the `cuts`, if its code is at hand."""

    def sketch(self, path: str, in_float64: bool) -> list[ListedOp] | None:
        """A sample of all that it computes on the way to an output, if its code is at hand."""

    def read(self, weight: Weight) -> Array | None:
        """A weight as it was in the traced run, if it is at hand."""

    def finish(self, comparison: Comparison, patched: bool) -> tuple[str, LostPlaces] | None:
        """Once the search is over. For a recording that lost places: a note, and where."""


def exported(select: Callable[[Any], dict[str, Any]]) -> Callable[[Any], dict[str, Tensor]]:
    """Takes copies of an output's compared tensors."""

    def export(output: Any) -> dict[str, Tensor]:
        return {path: backends.export(native) for path, native in snapshot(select(output)).items()}

    return export


class LiveReference:
    def __init__(self, side: Side, outputs: ComparedOutputs) -> None:
        self.side, self.outputs = side, outputs
        self.model = side.models[0]
        self.upcast = False
        self.routes: list[Route] = []
        self._regime = Regime()
        self._trace, self._store = Trace.of((), ()), Store()
        self._layers: list[Layer] = []

    def inventory(self, dtype: str) -> Inventory:
        inventory = take_inventory(self.model, dtype)
        self._layers = inventory.layers
        return inventory

    @property
    def _upcast_from(self) -> str | None:
        """Of the run that is traced."""
        return precision_of(self.side) if self.upcast else None

    def capture(self, regime: Regime, store: Store) -> Trace:
        self._regime, self._store = regime, store
        self.upcast = is_lossy(self.side) and upcasts(self.side, throughout=True)
        routed = self.side.arithmetic.routed
        if routed:
            self.side = self.side.following([], 0)  # which has it log its choices
        try:
            self._trace = self._capture()
        except RunError:
            if not self.upcast:
                raise
            self.upcast = False
            self._trace = self._capture()
        if routed:  # each later run makes the traced run's choices, wherever they are tied
            self.routes = self.side.arithmetic.routes
            digits = coarsest(self.side.digits, regime.dtype)
            self.side = self.side.following(self.routes, ceiling(digits))
        return self._trace

    def _capture(self) -> Trace:
        capture = Capture(self._store, narrow=self.upcast)
        spec = self._spec("to capture its trace", upcast_from=self._upcast_from)
        return capture.finish(self._run(spec, capture))

    def padding(self) -> PaddingMasks | None:
        if Capability.BACKWARD not in self.side.can:
            return None
        self._store.make_room()
        spec = RunSpec("and differentiate it, to find its padding", reset=False)
        try:
            with self.model.resetting():
                by_tap = self.model.gradient_masks(
                    lambda: self.side.watch(spec, None, keep=self._with_cotangents).output
                )
        except RunError:
            return None
        if by_tap is None:
            return None
        masks = {}
        for activation in self._trace.activations:
            mask = by_tap.get(activation.tap)
            if mask and mask.shape == activation.shape:
                masks[activation.index] = mask.data
        return masks

    def _with_cotangents(self, output: Any) -> list[tuple[Any, Tensor]]:
        """Each float output, with a random cotangent that is zero where the user masks it."""
        random = np.random.default_rng(0)
        seeded = []
        for path, native in self.outputs.of_reference(output).items():
            tensor = backends.export(native)
            if kind_of(tensor.dtype) == "float":
                cotangent = random.standard_normal(tensor.shape, np.float32)
                seeded.append((native, Tensor.of(cotangent * self.outputs.masks.get(path, True))))
        return seeded

    def noise(self, wanted: set[int], patched: set[int], masks: PaddingMasks) -> NoiseByPlace:
        def measure(spec: RunSpec, rung: Rung) -> NoiseByPlace:
            return on_rung(rung, self._remeasure(spec, wanted, patched, masks))

        one_ulp_away = self._one_ulp_away(is_patched=bool(patched))
        in_float64 = self._in_float64(one_ulp_away)
        ways = {ONE_ULP: partial(measure, self._as_if_folded(one_ulp_away), ONE_ULP)}
        if in_float64:
            ways[FLOAT64] = partial(measure, self._as_if_folded(in_float64), FLOAT64)
        noise = climb(ways) or {}
        if in_float64 and self.upcast and self._regime.own:
            spec = replace(in_float64, perturb_weights=(self._regime.own, 0))
            noise = larger_of(noise, measure(spec, OWN_WEIGHTS_ONCE))
        return noise

    def _one_ulp_away(self, *, is_patched: bool) -> RunSpec:
        spec = self._spec(FOR_NOISE, dither=True, perturb_inputs=0)
        nothing_would_move = not is_patched and not self.side.inputs.has_floats()
        if nothing_would_move and Capability.WEIGHTS in self.side.can:
            return replace(spec, perturb_weights=(None, 0))
        return spec

    def _in_float64(self, one_ulp_away: RunSpec) -> RunSpec | None:
        side = self.side
        if Capability.FLOAT64 not in side.can or side.precision == "float64":
            return None
        if is_lossy(side) and not self.upcast:  # that was tried for the trace
            return None
        precision = coarsest(precision_of(side), self._regime.dtype)
        spec = replace(one_ulp_away, upcast_from=precision, perturb_inputs=None)
        if side.arithmetic.has_large_angles and not (self.upcast or side.arithmetic.fallback):
            return replace(spec, dither=False)  # a float32 trace has their rounding already
        return spec

    def _as_if_folded(self, spec: RunSpec) -> RunSpec:
        """The rounding of the candidate's folded weights is noise, so all of these are rounded."""
        regime = self._regime
        if not (regime.folded and regime.dtype):
            return spec
        names = tuple(dict.fromkeys([*parameters(self.model), *regime.shared]))
        return replace(spec, round_weights=(names, regime.dtype))

    def _remeasure(
        self, spec: RunSpec, wanted: set[int], patched: set[int], masks: PaddingMasks
    ) -> dict[int, RelativeError]:
        """How far the `wanted` activations move in this run. Empty if it cannot be made."""
        activations = self._trace.activations
        reading = {activations[index].tap.module for index in wanted}

        def run(skipping: set[str]) -> dict[int, RelativeError]:
            in_float64 = spec.upcast_from is not None
            hook = Remeasuring(self._trace, wanted, patched, masks, skipping, in_float64=in_float64)
            for path, tensor in self._run(spec, hook, reading).items():
                hook.see_output(Tap("", 0, END, path), tensor)
            return hook.moved

        counts = {layer: len(calls) for layer, calls in self._trace.calls.items()}
        known = {activations[index].tap for index in patched - wanted}
        skipping = skipped(self._layers, counts, known)
        if skipping:
            # A result that was put in may be laid out otherwise than the code after it expects.
            with suppress(RunError):
                return run(skipping)
        with suppress(RunError):
            return run(set())
        return {}

    def response(
        self, spec: RunSpec, masks: PaddingMasks, disturbed: Tap | None = None
    ) -> NoiseByPlace:
        by_tap = {activation.tap: activation for activation in self._trace.activations}
        calls = Calls()
        moved: NoiseByPlace = {}

        def measure(tap: Tap, tensor: Tensor) -> None:
            activation = by_tap.get(tap)
            if activation and activation.shape == tensor.shape:
                traced = Tensor.of(activation.kept.get())
                mask = masks.get(activation.index)
                moved[activation.index] = relative_error(traced, tensor.astype(traced.dtype), mask)

        def hook(event: Event) -> dict[str, Tensor]:
            patches = {}
            for arg, tap in calls.taps(event).items():
                measure(tap, event.tensors[arg])
                if tap == disturbed:
                    patches[arg] = Tensor.of(np.roll(event.tensors[arg].values(), 1))
            return patches

        if disturbed:  # in all else, the run that was captured
            spec = self._spec(spec.why, upcast_from=self._upcast_from)
        with suppress(RunError):
            for path, tensor in self._run(spec, hook).items():
                measure(Tap("", 0, END, path), tensor)
        return moved

    def given(self, inputs: Inputs) -> tuple[Reference, Trace] | None:
        if self.routes:
            return None
        other = copy.copy(self)
        other.side = self.side.given(inputs)
        with suppress(RunError):
            other._trace = other._capture()
            return other, other._trace
        return None

    def operations(self, wanted: set[Tap], cuts: set[Tap]) -> dict[Tap, ProgramListing | None]:
        if Capability.RECORD_OPS not in self.side.can:
            return {}
        upcast_from = self._upcast_from
        outputs = self.outputs.of_reference
        side, programs = recording(self.side, upcast_from, cuts, wanted, outputs)

        def hook(event: Event) -> None:
            if len(programs) == len(wanted):
                raise Finished

        spec = self._spec("to record its operations there", upcast_from=upcast_from)
        with suppress(RunError):
            side.watch(spec, hook, reading=set())
        return programs

    def sketch(self, path: str, in_float64: bool) -> list[ListedOp] | None:
        if Capability.RECORD_OPS not in self.side.can:
            return None
        upcast_from = precision_of(self.side) if in_float64 else self._upcast_from
        spec = self._spec("to sample all that it computes", upcast_from=upcast_from)
        run = sketched(self.side, spec, self.outputs.of_reference, path)
        return run.steps if run else None

    def read(self, weight: Weight) -> Array | None:
        tensor = self.model.read(weight.name)
        if self._regime.dtype and weight.name in self._regime.shared:
            tensor = tensor.astype(self._regime.dtype)
        return tensor.values()

    def finish(self, comparison: Comparison, patched: bool) -> tuple[str, LostPlaces] | None:
        return None

    def _spec(self, why: str, **how: Any) -> RunSpec:
        """A run on the weights and inputs that the candidate has."""
        dtype = self._regime.dtype
        if dtype is None:
            return RunSpec(why, **how)
        return RunSpec(why, round_inputs=dtype, round_weights=(self._regime.shared, dtype), **how)

    def _run(self, spec: RunSpec, hook: Hook, reading: set[str] | None = None) -> dict[str, Tensor]:
        self._store.make_room()
        keep = exported(self.outputs.of_reference)
        return self.side.watch(spec, hook, keep=keep, reading=reading).output or {}
