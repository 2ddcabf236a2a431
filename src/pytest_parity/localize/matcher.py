"""Decides, as the candidate runs, which activation of the reference each of its tensors should be.

A tensor that is plainly one of the reference's is matched by value. One that is not is matched only
where its module has a counterpart, since a near miss in a residual stream is some other quantity.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from ..core.matches import Link, Match, Origin
from ..core.taps import END, Event, Tap
from ..core.tensors import Array, kind_of
from ..core.trace import Activation, Call, Trace, floats_of
from ..weights.module_map import ModuleMap
from .comparison import Hints, Misshapen, Seen
from .expectations import Expectations, Frame
from .fitting import Fit
from .gathering import rows_in
from .sampling import Sampler
from .unmatched import Unmatched, signature

# Values of the reference, before a wrong one, against which unmatched tensors are held.
LOOK_BACK = 4


class Matcher:
    def __init__(self, trace: Trace, modules: ModuleMap, hints: Hints, close: float) -> None:
        self._trace, self._modules, self._hints, self._close = trace, modules, hints, close
        self.judged_calls = 0
        self.judged_layers: set[str] = set()
        self.ran: set[str] = set()
        self.unfed: set[Tap] = set()
        self.frames: list[Frame] = []
        self._integers: dict[str, tuple[Array, ...]] = {}
        self._misshapen: Misshapen | None = None
        self._sampler = Sampler(trace, hints.masks)
        self._matches: dict[int, Match] = {}
        self._origins: dict[int, Origin] = {}
        self._unmatched = Unmatched(hints.masks)
        self._expect = Expectations(trace, modules, self._sampler, close)

    @property
    def seen(self) -> Seen:
        stopped_in = self.frames[-1].layer if self.frames else None
        judged = self.judged_calls, self.judged_layers, self.ran, self.unfed
        return Seen(*judged, stopped_in, self._integers, self._misshapen)

    def match(self, event: Event, number: int) -> dict[str, Match]:
        """The new matches in an event, by arg."""
        leaving = event.edge == "out"
        if not leaving:
            if self.frames:
                self.frames[-1].leaf = False
            self.frames.append(Frame(event.layer, number, cursor=self._sampler.cursor))
        frame = self.frames[-1]
        above = self.frames[-2].layer if len(self.frames) > 1 else ""
        found: dict[str, Match] = {}
        siblings: tuple[Call, ...] = ()
        args = [arg for arg, tensor in event.tensors.items() if "float" in tensor.dtype]
        if not leaving:
            outer = self.frames[-2] if len(self.frames) > 1 else frame
            frame.tokens = max(
                outer.tokens, 0 if outer.input is None else rows_in(outer.input.shape)
            )
            frame.input = floats_of(event.tensors[args[0]]) if args else None
            if not number and (not event.layer or event.layer in self._modules.by_layer):
                integers = (t for t in event.tensors.values() if kind_of(t.dtype) == "integer")
                self._integers[event.layer] = tuple(each.data.copy() for each in integers)
        for arg in args:
            serial, tap = event.serials[arg], Tap(event.layer, number, event.edge, arg)
            cand = None if serial in self._matches else floats_of(event.tensors[arg])
            if cand is None:
                continue
            cand = np.ascontiguousarray(cand)
            fresh = serial not in self._origins
            origin = self._origins.setdefault(
                serial, Origin(tap, frame.layer if leaving else above)
            )
            first = arg == args[0]
            fit = self._fit(frame, tap, origin, cand, fresh, first, siblings)
            if fit is None:
                if fresh:
                    self._unmatched.add(cand, origin)
                due = leaving and first and not self._misshapen
                if due and (call := self._expect.other_shape(frame, cand)):
                    self._misshapen = Misshapen(frame.layer, cand.shape, call, len(self._matches))
                continue
            siblings = fit.calls if first else siblings
            match = self._accept(fit, frame, tap, origin, cand)
            if match.shape != event.tensors[arg].shape:  # a scalar was given an axis
                match = replace(match, shape=event.tensors[arg].shape)
            self._matches[serial] = found[arg] = match
        matched = [self._matches.get(event.serials[arg]) for arg in args]
        if leaving:
            self.frames.pop()
            if frame.input is not None or not args or event.tensors[args[0]].size:
                self.ran.add(event.layer)
            if any(matched):
                self.judged_calls += 1
                self.judged_layers.add(event.layer)
            if frame.fed and frame.entry is None and frame.leaf:
                self.unfed.update(Tap(event.layer, number, "out", arg) for arg in args)
        elif matched:
            frame.fed, frame.entry, frame.given = True, matched[0], tuple(matched)
        return found

    def match_output(self, path: str, cand: Array) -> Match | None:
        value = self._trace.ends.get(path)
        if value is None or value.shape != cand.shape:
            return None
        tap = Tap("", 0, END, path)
        origin = self._unmatched.rearranged(cand) or Origin(tap, "")
        return Match(tap, tap, origin, cand.shape, (self._sampler.links(value, cand.shape)[0],))

    def _fit(
        self,
        frame: Frame,
        tap: Tap,
        origin: Origin,
        cand: Array,
        fresh: bool,
        first: bool,
        siblings: tuple[Call, ...],
    ) -> Fit | None:
        edge = tap.edge
        refuted = self._hints.refuted.get(origin.tap, set())
        expected = None
        if not refuted:
            expected = self._expect.by_weights(frame, edge, cand) if first else None
            expected = expected or self._expect.by_name(tap, cand)
            if expected is None and siblings:
                expected = self._expect.beside(siblings, edge, cand)
        if expected and expected.plain and origin.tap in self._hints.straight:
            return Fit(expected.plain, math.inf, expected.calls)
        if expected and expected.distance <= self._close / 100:
            return expected
        if fresh:
            near = (
                link for link in self._sampler.around(cand.shape) if link.activation not in refuted
            )
            link, distance = self._sampler.nearest(near, cand)
            better = expected is None or distance < expected.distance / 2
            if link and distance <= self._close and better:
                return Fit((link,), distance, expected.calls if expected else ())
        if expected is None and first and edge == "out" and not refuted:
            return self._expect.by_input(frame, cand)
        return expected

    def _accept(self, fit: Fit, frame: Frame, tap: Tap, origin: Origin, cand: Array) -> Match:
        agrees = fit.distance <= self._close
        first_seen, wrong_input = origin.tap, None
        if not agrees:
            wrong_input = _wrong_input(fit, frame) if tap.edge == "out" else None
            atomic = tap.edge == "out" and not frame.leaf and any(c.leaf for c in fit.calls)
            if atomic and (origin.tap in self.unfed or origin.tap == tap):
                # The reference does all this in one step, so the last layer is only one suspect.
                origin = Origin(tap, frame.layer)
            elif wrong_input:
                origin = self._skipped_before(frame, wrong_input[1]) or origin
            else:
                origin = self._traced_back(fit.links[0], origin, cand) or origin
        for link in fit.links:
            self._sampler.take(link, agrees)
            self._expect.met(link, tap)
        self._unmatched.since_match = 0
        ref_module = fit.calls[-1].layer if fit.calls else None
        return Match(
            tap, first_seen, origin, cand.shape, fit.links, ref_module, fit.plain, wrong_input
        )

    def _traced_back(self, link: Link, origin: Origin, cand: Array) -> Origin | None:
        """An earlier tensor with no counterpart, if the error began there."""
        layer, _, edge, _ = origin.tap
        if edge == "out" and self._modules.cand.by_path[layer].weights:
            return None
        values, index = self._trace.activations, link.activation.index
        earlier = self._unmatched.first_with_error(
            link, cand, values[max(0, index - LOOK_BACK) : index]
        )
        found = (earlier or origin).tap
        between = values[max(index - 2 * LOOK_BACK, min(self._sampler.cursor, index)) : index]
        if found in self.unfed:  # that layer only passed on what it was given
            return self._unmatched.first_near(between) or earlier
        if found.edge == "in":
            free = [value for value in between if value not in self._sampler.taken]
            return self._unmatched.first_near(free) or earlier
        return earlier

    def _skipped_before(self, frame: Frame, wanted: Activation) -> Origin | None:
        """Where the wrong input was handed down from, if the right one was due long before."""
        for above, outer in zip(self.frames, self.frames[1:]):
            if frame.entry in outer.given and wanted.index < outer.cursor:
                return Origin(Tap(outer.layer, outer.number, "in", ""), above.layer)
        return None


def _wrong_input(fit: Fit, frame: Frame) -> tuple[Activation, Activation] | None:
    wanted = fit.calls[0].main("in") if fit.calls else None
    if wanted is None or frame.entry is None:
        return None
    given = frame.entry.activation
    return None if signature(given.kept.get()) == signature(wanted.kept.get()) else (given, wanted)
