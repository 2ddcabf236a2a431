"""Decides, as the candidate runs, which activation of the reference each of its tensors should be.

A tensor that is plainly one of the reference's is matched by value. One that is not is matched only
where its module has a counterpart, since a near miss in a residual stream is some other quantity.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from ..core.matches import Match, Origin
from ..core.taps import END, Event, Tap
from ..core.tensors import Array, kind_of
from ..core.thresholds import PLAINLY_CLOSE
from ..core.trace import Activation, Call, Trace, floats_of
from ..weights.layers.module_map import ModuleMap
from .comparison import CallsSeen, Hints, Misshapen
from .expectations import Expectations, OpenCall
from .fitting import Fit
from .origins import Backtracker, handed_down, is_one_step_in_the_reference, wrong_input_of
from .sampling import Sampler
from .unmatched import Unmatched


@dataclass(frozen=True)
class _Sighting:
    """A tensor of the candidate that has no match yet, as it enters or leaves a layer."""

    tap: Tap
    values: Array
    shape: tuple[int, ...]  # as the candidate has it: `values` gives a scalar an axis
    origin: Origin  # where this very tensor was first seen
    is_new: bool  # it is first seen here
    is_main: bool  # it is the call's first float argument, or its first float result

    @property
    def is_main_result(self) -> bool:
        return self.is_main and self.tap.edge == "out"


class Matcher:
    def __init__(self, trace: Trace, modules: ModuleMap, hints: Hints, close: float) -> None:
        self._trace, self._modules, self._hints, self._close = trace, modules, hints, close
        self._open: list[OpenCall] = []  # the outermost first
        # By the serial of a tensor:
        self._matches: dict[int, Match] = {}
        self._origins: dict[int, Origin] = {}
        # For `seen`:
        self._judged_calls = 0
        self._judged: set[str] = set()
        self._ran: set[str] = set()
        self._unfed: set[Tap] = set()
        self._integers: dict[str, tuple[Array, ...]] = {}
        self._misshapen: Misshapen | None = None

        self._sampler = Sampler(trace, hints.masks)
        self._unmatched = Unmatched(hints.masks)
        self._expect = Expectations(trace, modules, self._sampler, close)
        self._backtracker = Backtracker(trace, modules, self._sampler, self._unmatched, self._unfed)

    @property
    def seen(self) -> CallsSeen:
        return CallsSeen(
            judged_calls=self._judged_calls,
            judged=self._judged,
            ran=self._ran,
            unfed=self._unfed,
            stopped_in=self._open[-1].layer if self._open else None,
            integers=self._integers,
            misshapen=self._misshapen,
        )

    def match(self, event: Event, number: int) -> dict[str, Match]:
        """The new matches in an event, by arg. `number` says which call of its layer this is."""
        args = [arg for arg, tensor in event.tensors.items() if kind_of(tensor.dtype) == "float"]
        if event.edge == "out":
            new_matches = self._match_args(event, number, args)
            self._leave(event, number, args)
        else:
            self._enter(event, number, args)
            new_matches = self._match_args(event, number, args)
            self._open[-1].arg_matches = self._matches_of(event, args)
        return new_matches

    def match_output(self, path: str, cand: Array) -> Match | None:
        ref = self._trace.ends.get(path)
        if ref is None or ref.shape != cand.shape:
            return None
        tap = Tap("", 0, END, path)
        origin = self._unmatched.rearranged(cand) or Origin(tap, "")
        plainest = self._sampler.links(ref, cand.shape)[0]
        return Match(tap, tap, origin, cand.shape, (plainest,))

    def _enter(self, event: Event, number: int, args: list[str]) -> None:
        call = OpenCall(event.layer, number, self._sampler.cursor)
        if self._open:
            caller = self._open[-1]
            caller.leaf = False
            call.rows_outside = caller.most_rows
        if args:
            call.input = floats_of(event.tensors[args[0]])
        self._open.append(call)

        # Where the sides are given different ids, these show it: see `other_ids`.
        is_model = event.layer == ""
        if number == 0 and (is_model or event.layer in self._modules.by_layer):
            self._integers[event.layer] = tuple(
                tensor.data.copy()
                for tensor in event.tensors.values()
                if kind_of(tensor.dtype) == "integer"
            )

    def _leave(self, event: Event, number: int, args: list[str]) -> None:
        call = self._open.pop()
        # An expert that no token chose may still be called, on no rows. That is not running.
        has_empty_result = bool(args) and event.tensors[args[0]].size == 0
        if call.input is not None or not has_empty_result:
            self._ran.add(event.layer)
        if any(self._matches_of(event, args)):
            self._judged_calls += 1
            self._judged.add(event.layer)
        # A stage that hands on a table of features, and adds to it, works on the latest of them.
        fed_by = call.input_match
        if fed_by and len(args) > 1 and self._matches_of(event, args)[0] is fed_by:
            fed_by = call.arg_matches[-1]
        if call.leaf and call.arg_matches and fed_by is None:
            self._unfed.update(Tap(event.layer, number, "out", arg) for arg in args)

    def _matches_of(self, event: Event, args: list[str]) -> tuple[Match | None, ...]:
        return tuple(self._matches.get(event.serials[arg]) for arg in args)

    def _match_args(self, event: Event, number: int, args: list[str]) -> dict[str, Match]:
        new_matches = {}
        ref_calls: tuple[Call, ...] = ()  # those that the main tensor was paired with
        for arg in args:
            sighting = self._sight(event, Tap(event.layer, number, event.edge, arg), arg == args[0])
            if sighting is None:
                continue
            fit = self._fit(sighting, ref_calls)
            if fit is None or fit.distance > self._hints.farthest:
                self._note_unmatched(sighting)
                continue
            if sighting.is_main:
                ref_calls = fit.calls
            match = self._accept(sighting, fit)
            self._matches[event.serials[arg]] = new_matches[arg] = match
        return new_matches

    def _sight(self, event: Event, tap: Tap, is_main: bool) -> _Sighting | None:
        """None for a tensor that has a match already, or is empty."""
        serial, tensor = event.serials[tap.arg], event.tensors[tap.arg]
        if serial in self._matches:
            return None
        values = floats_of(tensor)
        if values is None:
            return None
        is_new = serial not in self._origins
        if is_new:
            self._origins[serial] = Origin(tap, self._maker_of(tap))
        values = np.ascontiguousarray(values)
        return _Sighting(tap, values, tensor.shape, self._origins[serial], is_new, is_main)

    def _maker_of(self, tap: Tap) -> str:
        """The layer whose own code made a new tensor. For an argument, that is the caller."""
        if tap.edge == "out":
            return self._open[-1].layer
        return self._open[-2].layer if len(self._open) > 1 else ""

    def _note_unmatched(self, sighting: _Sighting) -> None:
        if sighting.is_new:
            self._unmatched.add(sighting.values, sighting.origin)
        if sighting.is_main_result and self._misshapen is None:
            call, cand = self._open[-1], sighting.values
            counterpart = self._expect.other_shape(call, cand)
            if counterpart:
                self._misshapen = Misshapen(call.layer, cand.shape, counterpart, len(self._matches))

    def _fit(self, sighting: _Sighting, ref_calls: tuple[Call, ...]) -> Fit | None:
        """By the layer's counterpart, else by value, and last by the input that a layer shares."""
        first_seen = sighting.origin.tap
        # Once a rule has shown that it is not what its layer suggests, only its values count.
        refuted = self._hints.refuted.get(first_seen, set())
        expected = None if refuted else self._by_counterpart(sighting, ref_calls)
        if expected and expected.plain and first_seen in self._hints.straight:
            # `transposed_axes` showed this layout to be a mistake, so the usual one is taken.
            return Fit(expected.plain, math.inf, expected.calls)
        if expected and expected.distance <= self._close * PLAINLY_CLOSE:
            return expected  # too near for a search by value to be worth its time
        if sighting.is_new:
            by_value = self._by_value(sighting.values, expected, refuted)
            if by_value:
                return by_value
        if expected is None and sighting.is_main_result and not refuted:
            return self._expect.by_input(self._open[-1], sighting.values)
        return expected

    def _by_counterpart(self, sighting: _Sighting, ref_calls: tuple[Call, ...]) -> Fit | None:
        tap, cand = sighting.tap, sighting.values
        fit = None
        if sighting.is_main:
            fit = self._expect.by_weights(self._open[-1], tap.edge, cand)
        if fit is None:
            fit = self._expect.by_name(tap, cand)
        if fit is None and ref_calls:
            fit = self._expect.beside(ref_calls, tap.edge, cand)
        return fit

    def _by_value(self, cand: Array, expected: Fit | None, refuted: set[Activation]) -> Fit | None:
        """A nearby activation that agrees, if it is at least twice as near as the expected one."""
        nearby = self._sampler.around(cand.shape)
        allowed = (link for link in nearby if link.activation not in refuted)
        link, distance = self._sampler.nearest(allowed, cand)
        if link is None or distance > self._close:
            return None
        if expected is None:
            return Fit((link,), distance)
        return Fit((link,), distance, expected.calls) if distance < expected.distance / 2 else None

    def _accept(self, sighting: _Sighting, fit: Fit) -> Match:
        tap, origin, wrong_input = sighting.tap, sighting.origin, None
        agrees = fit.distance <= self._close
        if not agrees:
            if tap.edge == "out":
                wrong_input = wrong_input_of(self._open[-1], fit)
            origin = self._origin_of_error(sighting, fit, wrong_input)
        for link in fit.links:
            self._sampler.take(link, agrees)
            self._expect.met(link, tap, fit.calls)
        self._unmatched.note_a_match()
        return Match(
            tap,
            first_seen=sighting.origin.tap,
            origin=origin,
            shape=sighting.shape,
            links=fit.links,
            ref_module=fit.calls[-1].layer if fit.calls else None,
            plain=fit.plain,
            wrong_input=wrong_input,
        )

    def _origin_of_error(
        self, sighting: _Sighting, fit: Fit, wrong_input: tuple[Activation, Activation] | None
    ) -> Origin:
        tap, origin, call = sighting.tap, sighting.origin, self._open[-1]
        # Nothing inside such a block has a counterpart, so its last layer is only one suspect.
        is_whole_block = tap.edge == "out" and is_one_step_in_the_reference(call, fit)
        if is_whole_block and (origin.tap == tap or origin.tap in self._unfed):
            return Origin(tap, call.layer)
        if wrong_input:
            _, wanted = wrong_input
            return handed_down(self._open, wanted) or origin
        return self._backtracker.earlier_origin(sighting.values, fit.links[0], origin) or origin
