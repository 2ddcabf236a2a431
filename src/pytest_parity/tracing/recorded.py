"""What a recording keeps of a search for faults, and the `Reference` that gives it back."""

from __future__ import annotations

from collections.abc import Set
from dataclasses import replace
from typing import Any

import numpy as np

from ..errors import WorkerError
from ..frameworks.protocol import Route
from ..models.proxy import RemoteModel
from ..models.recordings.recorder import Recorder
from ..models.recordings.replayer import Replayer
from ..models.recordings.scopes import Unrecorded
from ..models.sides import Side, SideError
from ..numerics.spread import Spread
from ..numerics.store import Store
from ..results import Check, Finding
from .ends import Ends
from .faults import faults_of
from .pairs import wholly_anchored
from .partners import ancestors
from .reference import Live, LiveReference, Reference
from .regime import Regime, is_lossy
from .rounding import take_inventory
from .search import Outcome, Search
from .thinning import bytes_of, from_plain, squeezed, thin, to_plain
from .trace import Trace, Value
from .twins import Inventory

OUTPUTS_ALONE = "only its outputs are recorded; to place the fault, use bisect or --parity-live"
EXACTLY = "for the exact place, run it with --parity-live"


def open_reference(side: Side, ends: Ends) -> Reference:
    model = side.models[0]
    if isinstance(model, RemoteModel) and isinstance(model.channel, Replayer):
        return ReplayedReference(side, ends, model, model.channel)
    if isinstance(model, RemoteModel) and isinstance(model.channel, Recorder):
        return RecordingReference(side, ends, model, model.channel)
    return LiveReference(side, ends)


def is_recorded(side: Side) -> bool:
    model = side.models[0]
    return isinstance(model, RemoteModel) and isinstance(model.channel, (Recorder, Replayer))


def as_recorded(check: Check, search: Search, outcome: Outcome) -> Check:
    """A finished search's check: recorded if that is wanted, and honest about a thin recording."""
    if isinstance(search.reference, RecordingReference):
        search.reference.record(search, outcome)
    if isinstance(search.reference, ReplayedReference):
        return search.reference.coarsened(check, search, outcome)
    return check


class RecordingReference(LiveReference):
    def __init__(self, side: Side, ends: Ends, model: RemoteModel, recorder: Recorder) -> None:
        super().__init__(side, ends)
        self._recorder, self._label = recorder, ("bisect", model.proxy)

    def capture(self, regime: Regime, store: Store) -> Trace:
        self._recorder.keep(self._label, None)  # which stays if the reference cannot be watched
        return super().capture(regime, store)

    def record(self, search: Search, outcome: Outcome) -> None:
        trace, budget = search.setting.trace, self._recorder.budget
        pairs = [*outcome.survey.errors, *outcome.equivalent]
        shared = {link.value: pair.birth.sighting[0] for pair in pairs for link in pair.links}
        # A port that does not agree yet may come to share other places.
        wanted = {*shared, *trace.ends.values()} if self.ends.agree else set(trace.values)
        kept = trace.values if bytes_of(trace.values) <= budget else thin(trace, wanted, budget)
        numbers = {value.index: number for number, value in enumerate(kept)}
        reached = self.live()
        live = {**search.setting.live, **(reached or {})}

        def measure(
            values: list[Value], free: Set[int] = frozenset()
        ) -> dict[int, tuple[float, ...]]:
            indices = {value.index for value in values}
            noise = self.noise(indices, indices - free, live) if values else {}
            return {numbers[i]: tuple(map(float, n.parts)) for i, n in sorted(noise.items())}

        anchored = {link.value for pair in outcome.survey.errors for link in pair.links}
        usual = [value for value in kept if value in anchored]
        in_part = {value.index for value in usual} - wholly_anchored(outcome.survey.errors)
        masks = {numbers[i]: squeezed(m) for i, m in (reached or {}).items() if i in numbers}
        note = None
        if lost := wanted.difference(kept):
            note = (
                f"the recording keeps {len(kept):,} of {len(kept) + len(lost):,} places, to stay "
                f"within {budget / 1e6:g} MB, so a fault may be placed more coarsely"
            )
            self._recorder.notes.append(f"{note}; use a shorter input, or raise parity_record_mb")
        content = {
            **to_plain(trace, kept),
            "dtype": search.regime.dtype,
            "upcast": self.upcast,
            "masks": {path: squeezed(mask) for path, mask in self.ends.live.items()},
            "live": None if reached is None else masks,
            "noise": measure(usual, in_part),
            # With every other place left free, for a port that shares other places than this one.
            "loose_noise": measure(kept[::2]) | measure(kept[1::2]),
            "gaps": _gaps(kept, lost, shared),
            "note": note,
        }
        self._recorder.keep(self._label, content)


def _gaps(kept: list[Value], lost: set[Value], shared: dict[Value, str]) -> dict[int, Any]:
    """For each place that follows lost ones: the layer on each side that holds them all."""
    numbers = {value: number for number, value in enumerate(kept)}
    gaps = {}
    pending: list[Value] = []
    for value in sorted((v for v in (*kept, *lost) if v in shared), key=lambda v: v.index):
        if value in lost:
            pending.append(value)
        elif pending:
            stretch = [*pending, value]
            ours = _holder([each.origin[0] for each in stretch])
            gaps[numbers[value]] = _holder([shared[each] for each in stretch]), ours
            pending = []
    return gaps


def _holder(paths: list[str]) -> str:
    return next(path for path in ancestors(paths[0]) if all(path in ancestors(p) for p in paths))


class ReplayedReference:
    def __init__(self, side: Side, ends: Ends, model: RemoteModel, replayer: Replayer) -> None:
        self.ends, self._model, self._replayer = ends, model, replayer
        self.side, self.precision = side, side.precision
        self.upcast = False
        self.routes: list[Route] = []
        self._kept = replayer.kept(("bisect", model.proxy), "the inner tensors that bisect needs")
        self._shapes: list[tuple[int, ...]] = []

    def inventory(self, dtype: str) -> Inventory:
        try:
            return take_inventory(self._model, dtype)
        except Unrecorded:
            self._replayer.fail(f"is stale: it was not made for a comparison in {dtype}")

    def capture(self, regime: Regime, store: Store) -> Trace:
        if self._kept is None:
            raise SideError("reference", WorkerError("it raised when it was recorded"))
        if regime.dtype != self._kept["dtype"]:
            self._replayer.fail(f"is stale: it was made for a candidate in {self._kept['dtype']}")
        then, now = self._kept["masks"], self.ends.live
        changed = (
            path not in then or not np.array_equal(squeezed(now[path]).data, then[path].data)
            for path in now
        )
        if any(changed) or (then and not now and self.ends.error is not None):
            self._replayer.fail("is stale: bisect had another mask when it was made")
        self.upcast = self._kept.get("upcast", is_lossy(self.side))
        trace = from_plain(self._kept, store)
        self._shapes = [value.shape for value in trace.values]
        del self._kept["values"]  # the store has them now, within its budget
        return trace

    def live(self) -> Live | None:
        masks = self._kept["live"]
        if masks is None:
            return None
        return {i: np.broadcast_to(mask.data, self._shapes[i]) for i, mask in masks.items()}

    def noise(self, wanted: set[int], anchored: set[int], live: Live) -> dict[int, Spread]:
        usual, loose = self._kept["noise"], self._kept["loose_noise"]
        before = dict(zip(list(usual)[1:], usual))
        found = {}
        for index in wanted:
            alike = index in usual and before.get(index, index) in anchored
            tables = (usual,) if alike else (usual, loose)
            if known := [table[index] for table in tables if index in table]:
                found[index] = Spread(*map(max, zip(*known)))
        return found

    def coarsened(self, check: Check, search: Search, outcome: Outcome) -> Check:
        """An error that is first seen after lost places may have begun in any of them."""
        if not self._kept["note"]:
            return check
        places = ((f.candidate, f.pair.links[0].value.index) for f in faults_of(search, outcome))
        gaps = {place: self._kept["gaps"].get(index) for place, index in places}

        def widened(finding: Finding) -> Finding:
            if finding.error is None or not (gap := gaps.get(finding.candidate or "")):
                return finding
            candidate, reference = gap
            if candidate not in search.setting.cand_layers:  # it has been renamed since
                candidate = ""
            seen = f"first seen at {finding.candidate or 'the output'}; {EXACTLY}"
            if not finding.confirmed:  # it was guessed from the last layer alone
                finding = replace(finding, cause="unknown", message="")
            wider = replace(finding, candidate=candidate, reference=reference)
            return replace(wider, source=None, details=(seen,))

        findings = tuple(map(widened, check.findings))
        return replace(check, findings=findings, notes=(*check.notes, self._kept["note"]))
