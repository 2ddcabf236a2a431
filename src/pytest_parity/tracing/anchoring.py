"""Runs of the candidate in which each paired tensor is judged, then replaced by the reference's."""

from __future__ import annotations

from collections.abc import Callable, Collection, Set
from dataclasses import dataclass, field
from typing import Any

from .. import frameworks
from ..frameworks.protocol import RESULT, Event, Visit
from ..frameworks.sightings import Calls
from ..models.sides import Side, SideError, snapshot
from ..numerics.spread import Spread
from ..numerics.store import Kept, Store
from ..numerics.tensors import Array, Tensor
from .ends import Ends
from .expectations import Setting
from .pairing import Pairer
from .pairs import Pair
from .reference import Live
from .shortcuts import Finished, due
from .trace import END, floats_of

# A tensor with less error than this is hardly ever a fault, and is not kept as evidence.
WORTH_KEEPING = Spread(2e-6, 4e-6, 2e-5)

Errors = dict[Pair, tuple[Spread, ...]]  # in the order of execution; one for each link


@dataclass
class Survey:
    """The run in which the pairs were found."""

    errors: Errors = field(default_factory=dict)
    actual: dict[Pair, Kept] = field(default_factory=dict)
    calls: Calls = field(default_factory=Calls)
    raised: SideError | None = None


@dataclass
class Candidate:
    side: Side
    ends: Ends
    store: Store
    wide: str | None  # its precision, if it is to be run in float64 throughout
    dtype: str | None  # to which the inputs are rounded
    dither: bool = False

    def __post_init__(self) -> None:
        self.model = self.side.models[0]

    def run(self, visit: Visit, wide: str | None = None) -> dict[str, Array]:
        """The float outputs. Every run draws the same random numbers."""

        def alter(tensor: Tensor) -> Tensor:
            return tensor.astype(self.dtype or tensor.dtype).astype(tensor.dtype)

        self.store.make_room()
        try:
            with frameworks.keeping_rng(), self.side.resetting(), self.model.intercept(visit):
                output = self.side.run(wide=wide or self.wide, alter=alter, dither=self.dither)
                tensors = snapshot(self.ends.of_candidate(output)).items()
        except Finished:
            return {}
        arrays = {path: floats_of(frameworks.export(tensor)) for path, tensor in tensors}
        return {path: array for path, array in arrays.items() if array is not None}

    def survey(self, setting: Setting, tick: Callable[[], None]) -> tuple[Survey, Pairer]:
        """Pair and anchor in one run: behind a gross fault, nothing would pair afterwards."""
        survey, pairer = Survey(), Pairer(setting)

        def judge(pair: Pair, cand: Array) -> bool:
            errors = survey.errors[pair] = pair.errors(cand, setting.live)
            if any(error / WORTH_KEEPING > 1 for error in errors):
                survey.actual[pair] = self.store.keep(cand)
            tick()
            return any(error.whole for error in errors)

        def visit(event: Event) -> dict[str, Tensor]:
            anchors = {}
            for slot, pair in pairer.pair(event, survey.calls.number(event)).items():
                cand = event.tensors[slot].values()
                if judge(pair, cand) or self.wide:
                    anchors[slot] = Tensor.of(pair.anchor(cand, setting.live))
            return anchors

        try:
            outputs = self.run(visit)
        except SideError as error:
            survey.raised, outputs = error, {}
        for path, cand in outputs.items():
            pair = pairer.pair_output(path, cand)
            if pair:
                judge(pair, cand)
        return survey, pairer

    def replay(
        self,
        pairs: Collection[Pair],
        live: Live,
        *,
        free: Collection[Pair] = (),
        plain: Collection[Pair] = (),
        judged: Collection[Pair] | None = None,
        wide: str | None = None,
        rounding: str | None = None,
        skipping: Set[str] = frozenset(),
        seen: Callable[[Pair, Array], None] = lambda pair, cand: None,
    ) -> Errors:
        """Run again with known pairs, as far as the last of `judged`.

        Those in `free` are not anchored, and those in `plain` get the reference's channel order.
        `rounding` names a dtype through which the anchors pass. The layers in `skipping` are not
        called, but give their anchors.
        """
        by_sighting = {pair.sighting: pair for pair in pairs}
        waiting = set(pairs if judged is None else judged)
        errors: Errors = {}
        calls = Calls()

        def judge(pair: Pair, cand: Array) -> None:
            if pair in waiting:
                waiting.remove(pair)
                errors[pair] = pair.errors(cand, live)
                seen(pair, cand)

        def visit(event: Event) -> dict[str, Tensor]:
            anchors = {}
            for slot, sighting in calls.sightings(event).items():
                pair = by_sighting.get(sighting)
                if pair and event.tensors[slot].shape == pair.shape:
                    cand = event.tensors[slot].values()
                    judge(pair, cand)
                    if pair not in free:
                        links = pair.plain if pair in plain else ()
                        anchors[slot] = Tensor.of(pair.anchor(cand, live, links), rounding)
            if not waiting:
                raise Finished
            if result := due(event, calls, skipping):
                anchors[RESULT] = Tensor.of(by_sighting[result].settled())
            return anchors

        try:
            outputs = self.run(visit, wide)
        except SideError:
            if not skipping:
                return errors
            # A result that was put in may be laid out otherwise than the code after it expects.
            how: Any = {"free": free, "plain": plain, "wide": wide, "rounding": rounding}
            return errors | self.replay(pairs, live, judged=waiting, seen=seen, **how)
        for path, cand in outputs.items():
            pair = by_sighting.get(("", 0, END, path))
            if pair and cand.shape == pair.shape:
                judge(pair, cand)
        return errors
