"""Decides, as the candidate runs, which value of the reference each of its tensors should be.

A tensor that is plainly one of the reference's is paired by value. One that is not is paired only
where its layer has a partner, since a near miss in a residual stream is some other quantity.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from ..frameworks.protocol import Event, Sighting
from ..numerics.tensors import Array
from .expectations import Expectations, Frame, Setting
from .gathering import rows_in
from .overlay import Match
from .pairs import Birth, Link, Pair
from .probing import Prober
from .strays import Strays, signature
from .trace import END, Call, Value, floats_of

# Values of the reference, before a wrong one, against which the strays are held.
LOOK_BACK = 4


class Pairer:
    def __init__(self, setting: Setting) -> None:
        self.setting = setting
        self.judged_calls = 0
        self.judged_layers: set[str] = set()
        self.ran: set[str] = set()  # not an expert that was only ever given no rows
        self.unfed: set[Sighting] = set()  # exits of layers whose input had no counterpart
        self.frames: list[Frame] = []
        self._prober = Prober(setting.trace, setting.live)
        self._pairs: dict[int, Pair] = {}
        self._births: dict[int, Birth] = {}
        self._strays = Strays(setting.live)
        self._expect = Expectations(setting, self._prober)

    def pair(self, event: Event, number: int) -> dict[str, Pair]:
        """The new pairs in an event, by slot."""
        leaving = event.edge == "out"
        if not leaving:
            if self.frames:
                self.frames[-1].leaf = False
            self.frames.append(Frame(event.layer, number, cursor=self._prober.cursor))
        frame = self.frames[-1]
        above = self.frames[-2].layer if len(self.frames) > 1 else ""
        found: dict[str, Pair] = {}
        siblings: tuple[Call, ...] = ()
        slots = [slot for slot, tensor in event.tensors.items() if "float" in tensor.dtype]
        if not leaving:
            outer = self.frames[-2] if len(self.frames) > 1 else frame
            frame.tokens = max(
                outer.tokens, 0 if outer.input is None else rows_in(outer.input.shape)
            )
            frame.input = floats_of(event.tensors[slots[0]]) if slots else None
        for slot in slots:
            serial, sighting = event.serials[slot], (event.layer, number, event.edge, slot)
            cand = None if serial in self._pairs else floats_of(event.tensors[slot])
            if cand is None:
                continue
            cand = np.ascontiguousarray(cand)
            fresh = serial not in self._births
            birth = self._births.setdefault(
                serial, Birth(sighting, frame.layer if leaving else above)
            )
            first = slot == slots[0]
            match = self._match(frame, sighting, birth, cand, fresh, first, siblings)
            if match is None:
                if fresh:
                    self._strays.add(cand, birth)
                continue
            siblings = match.calls if first else siblings
            pair = self._accept(match, frame, sighting, birth, cand)
            self._pairs[serial] = found[slot] = replace(pair, shape=event.tensors[slot].shape)
        paired = [self._pairs.get(event.serials[slot]) for slot in slots]
        if leaving:
            self.frames.pop()
            if frame.input is not None or not slots or event.tensors[slots[0]].size:
                self.ran.add(event.layer)
            if any(paired):
                self.judged_calls += 1
                self.judged_layers.add(event.layer)
            if frame.fed and frame.entry is None and frame.leaf:
                self.unfed.update((event.layer, number, "out", slot) for slot in slots)
        elif paired:
            frame.fed, frame.entry, frame.given = True, paired[0], tuple(paired)
        return found

    def pair_output(self, path: str, cand: Array) -> Pair | None:
        value = self.setting.trace.ends.get(path)
        if value is None or value.shape != cand.shape:
            return None
        sighting = ("", 0, END, path)
        birth = self._strays.rearranged(cand) or Birth(sighting, "")
        return Pair(
            sighting, sighting, birth, cand.shape, (self._prober.links(value, cand.shape)[0],)
        )

    def _match(
        self,
        frame: Frame,
        sighting: Sighting,
        birth: Birth,
        cand: Array,
        fresh: bool,
        first: bool,
        siblings: tuple[Call, ...],
    ) -> Match | None:
        edge = sighting[2]
        refuted = self.setting.refuted.get(birth.sighting, set())
        expected = None
        if not refuted:
            expected = self._expect.by_weights(frame, edge, cand) if first else None
            expected = expected or self._expect.by_name(sighting, cand)
            if expected is None and siblings:
                expected = self._expect.beside(siblings, edge, cand)
        if expected and expected.plain and birth.sighting in self.setting.straight:
            return Match(expected.plain, math.inf, expected.calls)
        if expected and expected.distance <= self.setting.close / 100:
            return expected
        if fresh:
            near = (link for link in self._prober.around(cand.shape) if link.value not in refuted)
            link, distance = self._prober.nearest(near, cand)
            better = expected is None or distance < expected.distance / 2
            if link and distance <= self.setting.close and better:
                return Match((link,), distance, expected.calls if expected else ())
        if expected is None and first and edge == "out" and not refuted:
            return self._expect.by_input(frame, cand)
        return expected

    def _accept(
        self, match: Match, frame: Frame, sighting: Sighting, birth: Birth, cand: Array
    ) -> Pair:
        agrees = match.distance <= self.setting.close
        born, gap = birth.sighting, None
        if not agrees:
            gap = _gap(match, frame) if sighting[2] == "out" else None
            atomic = sighting[2] == "out" and not frame.leaf and any(c.leaf for c in match.calls)
            if atomic and (birth.sighting in self.unfed or birth.sighting == sighting):
                # The reference does all this in one step, so the last layer is only one suspect.
                birth = Birth(sighting, frame.layer)
            elif gap:
                birth = self._skipped_before(frame, gap[1]) or birth
            else:
                birth = self._traced_back(match.links[0], birth, cand) or birth
        for link in match.links:
            self._prober.take(link, agrees)
            self._expect.met(link, sighting)
        self._strays.since_pair = 0
        partner = match.calls[-1].layer if match.calls else None
        return Pair(sighting, born, birth, cand.shape, match.links, partner, match.plain, gap)

    def _traced_back(self, link: Link, birth: Birth, cand: Array) -> Birth | None:
        """An earlier tensor with no counterpart, if the error began there."""
        layer, _, edge, _ = birth.sighting
        if edge == "out" and self.setting.cand_layers[layer].weights:
            return None
        values, index = self.setting.trace.values, link.value.index
        origin = self._strays.origin(link, cand, values[max(0, index - LOOK_BACK) : index])
        found = (origin or birth).sighting
        between = values[max(index - 2 * LOOK_BACK, min(self._prober.cursor, index)) : index]
        if found in self.unfed:  # that layer only passed on what it was given
            return self._strays.first_near(between) or origin
        if found[2] == "in":
            unpaired = [value for value in between if value not in self._prober.taken]
            return self._strays.first_near(unpaired) or origin
        return origin

    def _skipped_before(self, frame: Frame, wanted: Value) -> Birth | None:
        """Where the wrong input was handed down from, if the right one was due long before."""
        for above, outer in zip(self.frames, self.frames[1:]):
            if frame.entry in outer.given and wanted.index < outer.cursor:
                return Birth((outer.layer, outer.number, "in", ""), above.layer)
        return None


def _gap(match: Match, frame: Frame) -> tuple[Value, Value] | None:
    wanted = match.calls[0].main("in") if match.calls else None
    if wanted is None or frame.entry is None:
        return None
    given = frame.entry.links[0].value
    return None if signature(given.kept.get()) == signature(wanted.kept.get()) else (given, wanted)
