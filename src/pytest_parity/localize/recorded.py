"""What a recording keeps of a search, and the `Reference` that gives it back."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Collection, Set
from typing import Any

import numpy as np

from ..backends.runs import Route
from ..core.matches import wholly_patched
from ..core.modules import Inventory, Weight, ancestors
from ..core.relative_error import RelativeError
from ..core.store import Store
from ..core.taps import END, Tap
from ..core.tensors import Array, Tensor
from ..core.trace import Activation, Call, PaddingMasks, Trace
from ..errors import WorkerError
from ..limits.noise_floor import NoiseByPlace
from ..limits.precision import Regime, is_lossy, take_inventory
from ..sides.recordings.archive import NO_ARCHIVE
from ..sides.recordings.scopes import Unavailable
from ..sides.runs import RunError, RunSpec
from ..sides.side import Side
from .comparison import ComparedOutputs, Comparison
from .reference import LiveReference, LostPlaces, Reference

# A place is worth this many of those one level further in.
LEVEL_WORTH = 4
LABEL = "bisect"

# The parts of each `RelativeError`, by the number of an activation among those that are kept.
StoredNoise = dict[int, tuple[float, ...]]


def open_reference(side: Side, outputs: ComparedOutputs) -> Reference:
    if side.archive is NO_ARCHIVE:
        return LiveReference(side, outputs)
    if side.archive.is_writing:
        return RecordingReference(side, outputs)
    return ReplayedReference(side, outputs)


class RecordingReference(LiveReference):
    def capture(self, regime: Regime, store: Store) -> Trace:
        self.side.archive.keep(LABEL, lambda: None)  # which stays if it cannot be watched
        return super().capture(regime, store)

    def read(self, weight: Weight) -> None:
        """The recording will have no weights, and its findings should be these."""

    def given(self, inputs: Any) -> None:
        """Nor will it have other inputs."""

    def sketch(self, path: str, in_float64: bool) -> None:
        """Nor its operations."""

    def finish(self, found: Comparison, patched: bool) -> None:
        self.side.archive.keep(LABEL, lambda: self._as_plain_data(found, patched))

    def _as_plain_data(self, found: Comparison, patched: bool) -> dict[str, Any]:
        shared = _shared_places(found)
        kept, lost = self._within_budget(found.trace, shared)
        numbers = {activation.index: number for number, activation in enumerate(kept)}
        padding = self.padding()
        masks = {**found.masks, **(padding or {})}

        def measure(chosen: list[Activation], free: Set[int] = frozenset()) -> StoredNoise:
            if not chosen:
                return {}
            indices = {activation.index for activation in chosen}
            noise = self.noise(indices, indices - free if patched else set(), masks)
            return {numbers[i]: tuple(map(float, noise[i].parts)) for i in sorted(noise)}

        matched = {link.activation for match in found.errors for link in match.links}
        usual = [activation for activation in kept if activation in matched]
        whole = wholly_patched(found.errors, found.calls)
        in_part = {activation.index for activation in usual} - whole
        return {
            **to_plain(found.trace, kept),
            "dtype": self._regime.dtype,
            "upcast": self.upcast,
            "masks": {path: squeezed(mask) for path, mask in self.outputs.masks.items()},
            "live": None if padding is None else _renumbered(padding, numbers),
            "noise": measure(usual, in_part),
            # With every other place left free, for a port that shares other places than this one.
            "loose_noise": measure(kept[::2]) | measure(kept[1::2]),
            "gaps": _gaps(kept, lost, shared),
            "note": self._note_on(kept, lost),
        }

    def _within_budget(
        self, trace: Trace, shared: Collection[Activation]
    ) -> tuple[list[Activation], set[Activation]]:
        """The activations to keep, and those that were wanted but do not fit."""
        every, room = list(trace.activations), self.side.archive.room_for_a_search()
        if bytes_of(every) <= room:
            return every, set()
        # A port that does not agree yet may come to share other places.
        wanted = {*shared, *trace.ends.values()} if self.outputs.agree else set(every)
        kept = thin(trace, wanted, room)
        return kept, wanted.difference(kept)

    def _note_on(self, kept: list[Activation], lost: set[Activation]) -> str | None:
        if not lost:
            return None
        archive = self.side.archive
        note = (
            f"the recording keeps {len(kept):,} of {len(kept) + len(lost):,} places, to stay "
            f"within {archive.budget / 1e6:g} MB, so a fault may be placed more coarsely"
        )
        archive.note(f"{note}; use a shorter input, or raise parity_record_mb")
        return note


def _shared_places(found: Comparison) -> dict[Activation, str]:
    """The reference's activations that the candidate has too, with the module that has each."""
    matches = [*found.errors, *found.hints.distinct]
    return {link.activation: match.origin.tap.module for match in matches for link in match.links}


def _renumbered(masks: PaddingMasks, numbers: dict[int, int]) -> dict[int, Tensor]:
    return {numbers[index]: squeezed(mask) for index, mask in masks.items() if index in numbers}


def _gaps(
    kept: list[Activation], lost: set[Activation], shared: dict[Activation, str]
) -> LostPlaces:
    """For each place that follows lost ones: the layer on each side that holds them all."""
    numbers = {value: number for number, value in enumerate(kept)}
    gaps = {}
    pending: list[Activation] = []
    for value in sorted((v for v in (*kept, *lost) if v in shared), key=lambda v: v.index):
        if value in lost:
            pending.append(value)
        elif pending:
            segment = [*pending, value]
            ref = _holder([each.tap.module for each in segment])
            gaps[numbers[value]] = _holder([shared[each] for each in segment]), ref
            pending = []
    return gaps


def _holder(paths: list[str]) -> str:
    return next(path for path in ancestors(paths[0]) if all(path in ancestors(p) for p in paths))


class ReplayedReference:
    def __init__(self, side: Side, outputs: ComparedOutputs) -> None:
        self.side, self.outputs = side, outputs
        self.upcast = False
        self.routes: list[Route] = []
        try:
            self._kept = side.archive.kept(LABEL)
        except Unavailable:
            raise side.archive.stale("it lacks the inner tensors that bisect needs") from None
        self._shapes: list[tuple[int, ...]] = []

    def inventory(self, dtype: str) -> Inventory:
        try:
            return take_inventory(self.side.models[0], dtype)
        except Unavailable:
            raise self.side.archive.stale(f"it was not made for a comparison in {dtype}") from None

    def capture(self, regime: Regime, store: Store) -> Trace:
        if self._kept is None:
            raise RunError("reference", WorkerError("it raised when it was recorded"))
        if regime.dtype != self._kept["dtype"]:
            raise self.side.archive.stale(f"it was made for a candidate in {self._kept['dtype']}")
        if self._has_another_mask():
            raise self.side.archive.stale("bisect had another mask when it was made")
        self.upcast = self._kept.get("upcast", is_lossy(self.side))
        trace = from_plain(self._kept, store)
        self._shapes = [value.shape for value in trace.activations]
        del self._kept["values"]  # the store has them now, within its budget
        return trace

    def _has_another_mask(self) -> bool:
        then, now = self._kept["masks"], self.outputs.masks
        if not now:  # where no output could be compared, there is nothing to mask
            return bool(then) and self.outputs.error is not None
        return any(
            path not in then or not np.array_equal(squeezed(mask).data, then[path].data)
            for path, mask in now.items()
        )

    def padding(self) -> PaddingMasks | None:
        masks = self._kept["live"]
        if masks is None:
            return None
        return {i: np.broadcast_to(mask.data, self._shapes[i]) for i, mask in masks.items()}

    def noise(self, wanted: set[int], patched: set[int], masks: PaddingMasks) -> NoiseByPlace:
        usual, loose = self._kept["noise"], self._kept["loose_noise"]
        before = dict(zip(list(usual)[1:], usual))
        found = {}
        for index in wanted:
            alike = index in usual and before.get(index, index) in patched
            tables = (usual,) if alike else (usual, loose)
            if known := [table[index] for table in tables if index in table]:
                found[index] = RelativeError(*map(max, zip(*known)))
        return found

    def response(
        self, spec: RunSpec, masks: PaddingMasks, disturbed: Tap | None = None
    ) -> NoiseByPlace:
        return {}

    def given(self, inputs: Any) -> None:
        return None

    def operations(self, wanted: set[Tap], cuts: set[Tap]) -> dict[Tap, Any]:
        return {}

    def sketch(self, path: str, in_float64: bool) -> None:
        return None

    def read(self, weight: Weight) -> None:
        return None

    def finish(self, found: Comparison, patched: bool) -> tuple[str, LostPlaces] | None:
        return (self._kept["note"], self._kept["gaps"]) if self._kept["note"] else None


def bytes_of(values: Collection[Activation]) -> int:
    """The outputs are in the recording already, and cost nothing more."""
    return sum(v.size * v.kept.dtype.itemsize for v in values if v.tap.edge != END)


def thin(trace: Trace, wanted: Collection[Activation], budget: int) -> list[Activation]:
    """Those of `wanted` that fit. The deepest and largest go first, all calls of a layer alike."""
    depths = _depths(trace)
    groups: dict[Tap, list[Activation]] = defaultdict(list)
    for value in sorted(wanted, key=lambda value: value.index):
        groups[value.tap._replace(call=0)].append(value)

    def cost(group: list[Activation]) -> int:
        return int(bytes_of(group) * LEVEL_WORTH ** depths.get(group[0], 0))

    kept = []
    for group in sorted(groups.values(), key=cost):
        if bytes_of(group) <= budget:
            budget -= bytes_of(group)
            kept += group
    return sorted(kept, key=lambda value: value.index)


def _depths(trace: Trace) -> dict[Activation, int]:
    """How many modules were running around each activation, where it is seen furthest out."""
    depths: dict[Activation, int] = {}
    for layer, calls in trace.calls.items():
        depth = sum(bool(trace.calls.get(path)) for path in ancestors(layer))
        for call in calls:
            for activation in (*call.entries.values(), *call.exits.values()):
                depths[activation] = min(depth, depths.get(activation, depth))
    return depths


def to_plain(trace: Trace, kept: list[Activation]) -> dict[str, Any]:
    """Every call stays, so that weights are still credited to the layers that hold them."""
    numbers = {value: number for number, value in enumerate(kept)}
    indices = [value.index for value in kept]

    def slots(values: dict[str, Activation]) -> dict[str, int]:
        # Without its first tensor, a call would seem to be about its second.
        whole = next(iter(values.values()), None) in numbers
        return {slot: numbers[v] for slot, v in values.items() if whole and v in numbers}

    def plain(call: Call) -> tuple[Any, ...]:
        time = bisect.bisect_left(indices, call.time)
        integers = {slot: Tensor.of(array) for slot, array in call.integers.items()}
        entries, exits = slots(call.entries), slots(call.exits)
        return call.layer, call.number, time, entries, exits, integers, call.leaf

    return {
        "values": [((*v.tap,), Tensor.of(v.kept.get()), v.enclosing) for v in kept],
        "calls": [plain(call) for calls in trace.calls.values() for call in calls],
    }


def squeezed(mask: Array) -> Tensor:
    """A mask cut to one slice on each axis along which it does not change."""
    for axis in range(mask.ndim):
        first = np.take(mask, [0], axis)
        mask = first if (mask == first).all() else mask
    return Tensor.of(mask)


def from_plain(data: dict[str, Any], store: Store) -> Trace:
    activations = [
        Activation(index, Tap(*tap), store.keep(tensor.data), enclosing)
        for index, (tap, tensor, enclosing) in enumerate(data["values"])
    ]
    calls = []
    for layer, number, time, entries, exits, integers, leaf in data["calls"]:
        ins, outs = ({arg: activations[n] for arg, n in each.items()} for each in (entries, exits))
        ids = {arg: tensor.data for arg, tensor in integers.items()}
        calls.append(Call(layer, number, time, ins, outs, ids, leaf))
    return Trace.of(activations, calls)
