"""All that the search asks of the reference: its trace, its padding and its noise."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from .. import backends
from ..backends.programs import Listing
from ..backends.protocol import Capability
from ..backends.runs import Route
from ..core.modules import Inventory, Layer, Weight
from ..core.relative_error import RelativeError, relative_error
from ..core.store import Store
from ..core.taps import END, RESULT, Calls, Event, Finished, Hook, Tap
from ..core.tensors import HALF, Array, Tensor, coarsest, kind_of
from ..core.thresholds import FACTOR, ULP_SHARE, ceiling, perturbed_factor
from ..core.trace import Activation, Capture, PaddingMasks, Trace
from ..limits.precision import Regime, is_lossy, precision_of, take_inventory, upcasts
from ..limits.reruns import FOR_NOISE
from ..sides.inputs import Inputs
from ..sides.runs import RunError, RunSpec, snapshot
from ..sides.side import Side, parameters
from .comparison import ComparedOutputs, Comparison
from .operations import recording
from .shortcuts import due, skipped

Noise = dict[int, RelativeError]  # by the index of an activation
# By the index of an activation that follows lost ones: the module on each side that holds them all.
Gaps = dict[int, tuple[str, str]]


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

    def noise(self, wanted: set[int], patched: set[int], masks: PaddingMasks) -> Noise:
        """The rounding noise of the `wanted` activations, from exact copies of the `patched`."""

    def response(self, spec: RunSpec, masks: PaddingMasks, disturbed: Tap | None = None) -> Noise:
        """How far each activation moves in another run. Empty if that cannot be made."""

    def given(self, inputs: Inputs) -> tuple[Reference, Trace] | None:
        """The same on other inputs, with its trace, if it can be run on them."""

    def operations(self, wanted: set[Tap], cuts: set[Tap]) -> dict[Tap, Listing | None]:
        """What made the `wanted` activations from those at the `cuts`, if its code is at hand."""

    def read(self, weight: Weight) -> Array | None:
        """A weight as it was in the traced run, if it is at hand."""

    def finish(self, found: Comparison, patched: bool) -> tuple[str, Gaps] | None:
        """Once the search is over. For a recording that lost places: a note, and where."""


def exported(select: Callable[[Any], dict[str, Any]]) -> Callable[[Any], dict[str, Tensor]]:
    """Takes copies of an output's compared tensors."""
    return lambda output: {p: backends.export(t) for p, t in snapshot(select(output)).items()}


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

    def capture(self, regime: Regime, store: Store) -> Trace:
        self._regime, self._store = regime, store
        self.upcast = is_lossy(self.side) and upcasts(self.side, throughout=True)
        routed = self.side.arithmetic.routed
        self.side = self.side.following([], 0) if routed else self.side
        try:
            self._trace = self._capture(precision_of(self.side) if self.upcast else None)
        except RunError:
            if not self.upcast:
                raise
            self.upcast, self._trace = False, self._capture(None)
        if routed:
            self.routes = self.side.arithmetic.routes
            digits = coarsest(self.side.digits, regime.dtype)
            self.side = self.side.following(self.routes, ceiling(digits))
        return self._trace

    def _capture(self, upcast_from: str | None) -> Trace:
        capture = Capture(self._store, narrow=upcast_from is not None)
        spec = self._spec("to capture its trace", upcast_from=upcast_from)
        return capture.finish(self._run(spec, capture))

    def padding(self) -> PaddingMasks | None:
        def seeds(output: Any) -> list[tuple[Any, Tensor]]:
            random, found = np.random.default_rng(0), []
            for path, native in self.outputs.of_reference(output).items():
                tensor = backends.export(native)
                if kind_of(tensor.dtype) == "float":
                    cotangent = random.standard_normal(tensor.shape, np.float32)
                    found.append(
                        (native, Tensor.of(cotangent * self.outputs.masks.get(path, True)))
                    )
            return found

        if Capability.BACKWARD not in self.side.can:
            return None
        self._store.make_room()
        spec = RunSpec("and differentiate it, to find its padding", reset=False)
        try:
            with self.model.resetting():
                masks = self.model.gradient_masks(
                    lambda: self.side.watch(spec, None, keep=seeds).output
                )
        except RunError:
            return None
        if masks is None:
            return None
        found = ((each, masks.get(each.tap)) for each in self._trace.activations)
        return {each.index: mask.data for each, mask in found if mask and mask.shape == each.shape}

    def noise(self, wanted: set[int], patched: set[int], masks: PaddingMasks) -> Noise:
        regime, side = self._regime, self.side
        taken = [self._trace.activations[index] for index in patched | wanted]
        counts = {layer: len(calls) for layer, calls in self._trace.calls.items()}
        skipping = skipped(self._layers, counts, {a.tap for a in taken if a.index not in wanted})
        reading = {each.tap.module for each in taken if each.index in wanted}

        def remeasure(spec: RunSpec) -> Noise:
            # A result that was put in may be laid out otherwise than the code after it expects.
            for layers in (skipping, set()) if skipping else (skipping,):
                hook = _Remeasure(taken, wanted, patched, layers, masks, not spec.upcast_from)
                try:
                    for path, tensor in self._run(spec, hook, reading).items():
                        hook.measure(Tap("", 0, END, path), tensor)
                except RunError:
                    continue
                return hook.noise
            return {}

        perturbed = self._spec(FOR_NOISE, dither=True, perturb_inputs=0)
        exact = perturbed
        if not patched and not side.inputs.has_floats() and Capability.WEIGHTS in side.can:
            perturbed = replace(perturbed, perturb_weights=(None, 0))  # or nothing would move
        if Capability.FLOAT64 in side.can and side.precision != "float64":
            precision = coarsest(precision_of(side), regime.dtype)
            if self.upcast or not is_lossy(side):
                exact = replace(perturbed, upcast_from=precision, perturb_inputs=None)
        specs = [exact, perturbed] if exact.upcast_from else [perturbed]
        if regime.folded and regime.dtype:  # their rounding is the noise, so round all of its own
            names = (*dict.fromkeys([*parameters(self.model), *regime.shared]),)
            specs = [replace(each, round_weights=(names, regime.dtype)) for each in specs]
        found = next(filter(None, map(remeasure, specs)), {})
        if self.upcast and regime.own:
            for index, noise in remeasure(replace(exact, perturb_weights=(regime.own, 0))).items():
                found[index] = found.get(index, noise * 0) | noise * ULP_SHARE
        return found

    def response(self, spec: RunSpec, masks: PaddingMasks, disturbed: Tap | None = None) -> Noise:
        by_tap, calls = {each.tap: each for each in self._trace.activations}, Calls()
        moved: Noise = {}

        def measure(tap: Tap, tensor: Tensor) -> None:
            if (first := by_tap.get(tap)) and first.shape == tensor.shape:
                before, mask = Tensor.of(first.kept.get()), masks.get(first.index)
                moved[first.index] = relative_error(before, tensor.astype(before.dtype), mask)

        def hook(event: Event) -> dict[str, Tensor]:
            taps = calls.taps(event)
            for arg, tap in taps.items():
                measure(tap, event.tensors[arg])
            chosen = (arg for arg, tap in taps.items() if tap == disturbed)
            return {arg: Tensor.of(np.roll(event.tensors[arg].values(), 1)) for arg in chosen}

        if disturbed:  # in all else, the run that was captured
            spec = self._spec(
                spec.why, upcast_from=precision_of(self.side) if self.upcast else None
            )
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
            other._trace = other._capture(precision_of(self.side) if self.upcast else None)
            return other, other._trace
        return None

    def operations(self, wanted: set[Tap], cuts: set[Tap]) -> dict[Tap, Listing | None]:
        if Capability.RECORD_OPS not in self.side.can:
            return {}
        upcast_from = precision_of(self.side) if self.upcast else None
        outputs = self.outputs.of_reference
        side, programs = recording(self.side, upcast_from, cuts, wanted, outputs)

        def hook(event: Event) -> None:
            if len(programs) == len(wanted):
                raise Finished

        spec = self._spec("to record its operations there", upcast_from=upcast_from)
        with suppress(RunError):
            side.watch(spec, hook, reading=set())
        return programs

    def read(self, weight: Weight) -> Array | None:
        tensor, regime = self.model.read(weight.name), self._regime
        rounded = regime.dtype if weight.name in regime.shared else None
        return (tensor.astype(rounded) if rounded else tensor).values()

    def finish(self, found: Comparison, patched: bool) -> tuple[str, Gaps] | None:
        return None

    def _spec(self, why: str, **how: Any) -> RunSpec:
        dtype, shared = self._regime.dtype, self._regime.shared
        return RunSpec(
            why, round_inputs=dtype, round_weights=(shared, dtype) if dtype else None, **how
        )

    def _run(self, spec: RunSpec, hook: Hook, reading: set[str] | None = None) -> dict[str, Tensor]:
        self._store.make_room()
        keep = exported(self.outputs.of_reference)
        return self.side.watch(spec, hook, keep=keep, reading=reading).output or {}


class _Remeasure:
    """Compares a second run of the reference with the first, and patches it to the first."""

    def __init__(
        self,
        activations: list[Activation],
        wanted: set[int],
        patched: set[int],
        skipping: set[str],
        masks: PaddingMasks,
        perturb: bool,
    ) -> None:
        self.noise: Noise = {}
        self._values = {activation.tap: activation for activation in activations}
        self._waiting, self._patched, self._skipping = set(wanted), patched, skipping
        self._masks, self._perturb = masks, perturb
        self._calls = Calls()
        self._seeds = itertools.count(1000)  # the inputs have the first

    def __call__(self, event: Event) -> dict[str, Tensor]:
        patches = {}
        for arg, tap in self._calls.taps(event).items():
            first = self.measure(tap, event.tensors[arg])
            if first is not None and self._values[tap].index in self._patched:
                patches[arg] = self.move(
                    first.astype(event.tensors[arg].dtype) if self._perturb else first
                )
        if not self._waiting:
            raise Finished
        if result := due(event, self._calls, self._skipping):
            patches[RESULT] = self.move(Tensor.of(self._values[result].kept.get()))
        return patches

    def move(self, tensor: Tensor) -> Tensor:
        return tensor.perturbed(next(self._seeds)) if self._perturb else tensor

    def measure(self, tap: Tap, tensor: Tensor) -> Tensor | None:
        activation = self._values.get(tap)
        if (
            activation is None
            or tensor.shape != activation.shape
            or kind_of(tensor.dtype) != "float"
        ):
            return None
        first = Tensor.of(activation.kept.get())
        if activation.index not in self._waiting:
            return first
        self._waiting.remove(activation.index)
        if self._perturb:
            moved = relative_error(first, tensor, self._masks.get(activation.index))
            self.noise[activation.index] = moved * (perturbed_factor(moved) / FACTOR)
        # A stored 16-bit table is handed on as it is, and moves only if it was perturbed.
        elif tensor.dtype in ("float64", *HALF):
            # Half an ulp more, lost here, makes the sums twice as quick.
            narrow = tensor.astype(first.dtype)
            self.noise[activation.index] = relative_error(
                first, narrow, self._masks.get(activation.index)
            )
        return first
