"""Decides, as the candidate runs, which value of the reference each of its tensors should be.

A tensor that is plainly one of the reference's is paired by value. One that is not is paired only
where its layer has a partner, since a near miss in a residual stream is some other quantity.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from dataclasses import dataclass, field, replace

import numpy as np

from ..frameworks.protocol import Event, Layer, Sighting
from ..numerics.tensors import Array
from .alignment import bands, match_columns, with_columns
from .pairs import Birth, Link, Pair
from .partners import Option, Partnering
from .probing import RELATED, Prober
from .reference import Live
from .strays import Strays, signature
from .trace import END, Call, Trace, Value, floats_of

# Calls of the reference that are tried for one call of the candidate.
CALLS_TRIED = 4
# A convolution may have a norm and an activation folded into it.
FOLLOWERS = 2
# Values of the reference, before a wrong one, against which the strays are held.
LOOK_BACK = 4


@dataclass
class Frame:
    """A call of the candidate that has begun."""

    layer: str
    number: int
    entry: Pair | None = None
    fed: bool = False  # it was given a float
    leaf: bool = True


@dataclass(frozen=True)
class Match:
    links: tuple[Link, ...]
    distance: float
    calls: tuple[Call, ...] = ()
    plain: tuple[Link, ...] = ()


@dataclass
class Setting:
    """What the pairing of one run goes by."""

    trace: Trace
    partnering: Partnering
    ref_layers: dict[str, Layer]
    cand_layers: dict[str, Layer]
    close: float  # the distance within which two tensors are taken to be one quantity
    live: Live = field(default_factory=dict)
    # Tensors of the candidate, by birth, that proved to be other quantities than these values.
    refuted: dict[Sighting, set[Value]] = field(default_factory=dict)


class Pairer:
    def __init__(self, setting: Setting) -> None:
        self.setting = setting
        self.judged_calls = 0
        self.judged_layers: set[str] = set()
        self.unfed: set[Sighting] = set()  # exits of layers whose input had no counterpart
        self.frames: list[Frame] = []
        self._prober = Prober(setting.trace, setting.live)
        self._pairs: dict[int, Pair] = {}
        self._births: dict[int, Birth] = {}
        self._strays = Strays(setting.live)
        self._bands: set[tuple[Value, object]] = set()
        self._readers: dict[Value, list[Call]] = defaultdict(list)
        for calls in setting.trace.calls.values():
            for call in calls:
                entry = call.main("in")
                if entry and call.leaf:
                    self._readers[entry].append(call)

    def pair(self, event: Event, number: int) -> dict[str, Pair]:
        """The new pairs in an event, by slot."""
        leaving = event.edge == "out"
        if not leaving:
            if self.frames:
                self.frames[-1].leaf = False
            self.frames.append(Frame(event.layer, number))
        frame = self.frames[-1]
        above = self.frames[-2].layer if len(self.frames) > 1 else ""
        found: dict[str, Pair] = {}
        siblings: tuple[Call, ...] = ()
        slots = [slot for slot, tensor in event.tensors.items() if "float" in tensor.dtype]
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
            if any(paired):
                self.judged_calls += 1
                self.judged_layers.add(event.layer)
            if frame.fed and frame.entry is None and frame.leaf:
                self.unfed.update(pair.sighting for pair in found.values())
        elif paired:
            frame.fed, frame.entry = True, paired[0]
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
            expected = self._by_weights(frame, edge, cand) if first else None
            expected = expected or self._by_name(sighting, cand)
            if expected is None and siblings:
                expected = self._beside(siblings, edge, cand)
        if expected and expected.distance <= self.setting.close / 100:
            return expected
        if fresh:
            near = (link for link in self._prober.around(cand.shape) if link.value not in refuted)
            link, distance = self._prober.nearest(near, cand)
            better = expected is None or distance < expected.distance / 2
            if link and distance <= self.setting.close and better:
                return Match((link,), distance, expected.calls if expected else ())
        if expected is None and first and edge == "out" and not refuted:
            return self._by_input(frame, cand)
        return expected

    def _accept(
        self, match: Match, frame: Frame, sighting: Sighting, birth: Birth, cand: Array
    ) -> Pair:
        agrees = match.distance <= self.setting.close
        for link in match.links:
            self._prober.take(link, agrees)
            self._bands.add((link.value, link.alignment.ref_columns))
        gap, born = None, birth.sighting
        if not agrees and (sighting[2] == "in" or not frame.leaf):
            index = match.links[0].value.index
            nearby = self.setting.trace.values[max(0, index - LOOK_BACK) : index]
            birth = self._strays.origin(match.links[0], cand, nearby) or birth
        wanted = match.calls[0].main("in") if match.calls else None
        if sighting[2] == "out" and wanted and frame.entry and not agrees:
            given = frame.entry.links[0].value
            if signature(given.kept.get()) != signature(wanted.kept.get()):
                gap = given, wanted
        partner = match.calls[-1].layer if match.calls else None
        return Pair(sighting, born, birth, cand.shape, match.links, partner, match.plain, gap)

    def _by_weights(self, frame: Frame, edge: str, cand: Array) -> Match | None:
        partners = self.setting.partnering.by_layer.get(frame.layer)
        if partners is None:
            return None
        choices = [
            (option, calls) for option in partners.options for calls in self._due(option, frame)
        ]
        choices.sort(key=lambda choice: self._unlikeliness(choice[1][0], frame))
        matches = []
        for option, calls in choices:
            if edge == "in":
                match = self._onto([calls[0].main("in")], cand, calls)
            else:
                match = self._at_exit(option, calls, cand)
            matches += [match] if match else []
            if len(matches) == CALLS_TRIED or (match and match.distance <= self.setting.close):
                break
        best = min(matches, key=lambda match: match.distance, default=None)
        if best is None or best.distance <= self.setting.close:
            return best
        shuffled = self._reordered(matches[0], cand)
        # Among unrelated tensors the nearest is so by chance, and the likeliest call is the guide.
        return shuffled or (best if best.distance < RELATED else matches[0])

    def _due(self, option: Option, frame: Frame) -> list[tuple[Call, ...]]:
        """The hosts' calls that have no counterpart yet, starting from the same call number."""
        runs = [self.setting.trace.calls[host] for host in option.hosts]
        count = min(map(len, runs))
        start = min(frame.number, count)
        numbers = itertools.chain(
            range(start, min(count, start + CALLS_TRIED)),
            range(start - 1, max(-1, start - 1 - CALLS_TRIED), -1),
        )
        due = []
        for number in numbers:
            calls = tuple(run[number] for run in runs)
            if option.part or calls[-1].main("out") not in self._prober.taken:
                due.append(calls)
        return due

    def _unlikeliness(self, call: Call, frame: Frame) -> tuple[bool, bool, bool, int]:
        fed_alike = frame.entry is not None and frame.entry.links[0].value is call.main("in")
        lead = call.time - self._prober.cursor
        return not fed_alike, call.number != frame.number, lead < 0, abs(lead)

    def _at_exit(self, option: Option, calls: tuple[Call, ...], cand: Array) -> Match | None:
        exits = [call.main("out") for call in calls]
        values = [value for value in exits if value]
        if len(values) < len(exits):
            return None
        if option.part:
            return self._band_of(values[0], cand, calls)
        fused = self._fused(values, cand, calls) if len(values) > 1 else None
        if fused:
            return fused
        chain, likeliest = [values[-1]], values[-1]
        for _ in range(FOLLOWERS):
            follower = next(filter(self._may_be_folded, self._readers.get(chain[-1], ())), None)
            result = follower and follower.main("out")
            if follower and result:
                chain.append(result)
                likeliest = result if follower.layer in self.setting.partnering.held else likeliest
        return self._onto([likeliest, *chain], cand, calls)

    def _may_be_folded(self, call: Call) -> bool:
        partnering = self.setting.partnering
        held = partnering.held.get(call.layer)
        vectors = all(len(weight.shape) < 2 for weight in held or ())
        changes = call.main("out") is not call.main("in")
        return changes and (not held or (vectors and partnering.is_spare(call.layer)))

    def _onto(
        self, values: list[Value | None], cand: Array, calls: tuple[Call, ...]
    ) -> Match | None:
        """The nearest of these values, or the first if none is near."""
        options = [self._prober.links(value, cand.shape) for value in values if value]
        return self._choose([link for links in options for link in links], cand, calls)

    def _choose(self, links: list[Link], cand: Array, calls: tuple[Call, ...]) -> Match | None:
        link, distance = self._prober.nearest(links, cand)
        if link and link.alignment.crops and distance > self.setting.close:
            # A crop at another offset would hide a shift, so keep to the one that is known.
            link, distance = None, math.inf
        if distance >= RELATED:
            link = self._prober.habitual(links)
            distance = self._prober.distance(link, cand) if link else math.inf
        return Match((link,), distance, calls) if link else None

    def _band_of(self, value: Value, cand: Array, calls: tuple[Call, ...]) -> Match | None:
        entry = calls[0].main("in")
        if not value.shape or not cand.ndim or entry is None:
            return None
        rows = value.size // value.shape[-1]
        width = cand.size // rows if cand.size % rows == 0 else cand.shape[-1]
        free = [b for b in bands(value.shape[-1], width) if (value, b) not in self._bands]
        fits = (with_columns(value.shape, cand.shape, band, None) for band in free)
        return self._choose([Link(value, a) for each in fits for a in each], cand, calls)

    def _fused(self, values: list[Value], cand: Array, calls: tuple[Call, ...]) -> Match | None:
        widths = [value.shape[-1] if value.shape else 0 for value in values]
        if not cand.ndim or sum(widths) != cand.shape[-1]:
            return None
        orders = []
        for order in itertools.permutations(range(len(values))):
            parts, start = [], 0
            for index in order:
                band = range(start, start := start + widths[index])
                fits = with_columns(values[index].shape, cand.shape, None, band)
                parts.append(self._choose([Link(values[index], a) for a in fits], cand, calls))
            found = [part for part in parts if part]
            if len(found) < len(parts):
                return None
            # A part that is grossly wrong must not decide the order of the others.
            score = sum(min(part.distance, RELATED) for part in found)
            links = tuple(part.links[0] for part in found)
            orders.append((score, Match(links, max(part.distance for part in found), calls)))
        best = min(orders, key=lambda each: each[0])[1]
        return best if best is orders[0][1] else replace(best, plain=orders[0][1].links)

    def _reordered(self, match: Match, cand: Array) -> Match | None:
        """The same values with the channels in another order, if that is what they are."""
        links = []
        for link in match.links:
            mask = self.setting.live.get(link.value.index)
            alignment = match_columns(link.value.kept.get(), cand, mask)
            if alignment is None:
                return None
            links.append(Link(link.value, alignment))
        distance = max(self._prober.distance(link, cand) for link in links)
        if distance > self.setting.close:
            return None
        return Match(tuple(links), distance, match.calls, match.plain or match.links)

    def _by_name(self, sighting: Sighting, cand: Array) -> Match | None:
        """Where the two share code, a layer's namesake is its partner."""
        path, number, edge, slot = sighting
        ours, calls = self.setting.ref_layers.get(path), self.setting.trace.calls.get(path, ())
        if ours is None or ours.type != self.setting.cand_layers[path].type or number >= len(calls):
            return None
        call = calls[number]
        value = (call.entries if edge == "in" else call.exits).get(slot)
        # A bare index into a Sequential says little once one side has a layer more.
        if value is None or value.shape != cand.shape or path.rpartition(".")[2].isdigit():
            return None
        if value in self._prober.taken:
            return None
        return self._onto([value], cand, (call,))

    def _beside(self, calls: tuple[Call, ...], edge: str, cand: Array) -> Match | None:
        """A further argument or result of a paired call, such as a recurrent state."""
        call = calls[0 if edge == "in" else -1]
        values = (call.entries if edge == "in" else call.exits).values()
        free = [v for v in values if v not in self._prober.taken and v.size == cand.size]
        match = self._onto([*free], cand, calls)
        recurrent = self.setting.ref_layers[call.layer].kind in ("lstm", "gru", "rnn")
        return match if match and (recurrent or match.distance < RELATED) else None

    def _by_input(self, frame: Frame, cand: Array) -> Match | None:
        """A layer with no weights, such as an activation, by the input that it shares."""
        if frame.entry is None or not frame.leaf or self.setting.cand_layers[frame.layer].weights:
            return None
        for call in self._readers.get(frame.entry.links[0].value, ()):
            result = call.main("out")
            spare = call.layer not in self.setting.partnering.held
            if result and spare and result not in self._prober.taken and result.size == cand.size:
                match = self._onto([result], cand, (call,))
                if match and match.distance < RELATED:
                    return match
        return None
