"""What a tensor of the candidate should be, going by the partner of its layer."""

from __future__ import annotations

import itertools
from collections import defaultdict
from dataclasses import dataclass, field

from ..frameworks.protocol import Layer, Sighting
from ..numerics.tensors import Array
from .gathering import find_gather, rows_in
from .overlay import CLEARLY_NEARER, Bands, Match, Overlay
from .pairs import Link, Pair
from .partners import RECURRENT, Option, Partnering, Partners
from .probing import RELATED, Prober
from .reference import Live
from .trace import Call, Trace, Value

# Calls of the reference that are tried for one call of the candidate.
CALLS_TRIED = 4
# A convolution may have a norm and an activation folded into it.
FOLLOWERS = 2


@dataclass
class Frame:
    """A call of the candidate that has begun."""

    layer: str
    number: int
    entry: Pair | None = None
    fed: bool = False  # it was given a float
    leaf: bool = True
    cursor: int = 0  # how far the reference had come when it began
    given: tuple[Pair | None, ...] = ()
    input: Array | None = None  # its first float argument
    tokens: int = 0  # the most rows that a call around it was given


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
    # Those whose unusual layout proved to be a mistake, and no convention of the candidate's.
    straight: set[Sighting] = field(default_factory=set)


class Expectations:
    def __init__(self, setting: Setting, prober: Prober) -> None:
        self.setting, self._prober = setting, prober
        self._bands: Bands = set()
        self._steps: dict[str, int] = {}  # how far each layer that goes step by step has come
        self._readers: dict[Value, list[Call]] = defaultdict(list)
        for calls in setting.trace.calls.values():
            for call in calls:
                entry = call.main("in")
                if entry and call.leaf:
                    self._readers[entry].append(call)

    def met(self, link: Link, sighting: Sighting) -> None:
        layer, _, edge, _ = sighting
        self._bands.add((link.value, link.alignment.ref_columns, self._steps.get(layer, 0)))
        if edge == "out" and link.alignment.cut_end:
            self._steps[layer] = link.alignment.cut_end

    def by_weights(self, frame: Frame, edge: str, cand: Array) -> Match | None:
        partners = self.setting.partnering.by_layer.get(frame.layer)
        if partners is None:
            return None
        stepwise = self.setting.cand_layers[frame.layer].kind not in RECURRENT
        runs = (self.setting.trace.calls[option.hosts[0]] for option in partners.options)
        beyond = all(frame.number >= len(run) for run in runs)
        step = (self._steps.get(frame.layer, 0) if beyond else 0) if stepwise else None
        return self._among(partners, frame, edge, Overlay(self._prober, cand, step))

    def _among(self, partners: Partners, frame: Frame, edge: str, overlay: Overlay) -> Match | None:
        options = [*partners.options, *self._exchanged(partners, frame)]
        choices = [
            (option, calls)
            for option in options
            for calls in self._due(option, frame, overlay.step)
        ]
        choices.sort(key=lambda choice: self._unlikeliness(choice[1][0], frame))
        matches = []
        for option, calls in choices:
            self._note_gather(frame, calls[0])
            if edge == "in":
                match = overlay.onto([calls[0].main("in")], calls)
            else:
                match = self._at_exit(option, calls, overlay)
            matches += [match] if match else []
            if len(matches) == CALLS_TRIED or (match and match.distance <= self.setting.close):
                break
        best = min(matches, key=lambda match: match.distance, default=None)
        if best is None or best.distance <= self.setting.close:
            return best
        shuffled = overlay.reordered(matches[0], self.setting.live, self.setting.close)
        # Among unrelated tensors the nearest is so by chance, and the likeliest call is the guide.
        clear = best.distance * CLEARLY_NEARER < min(matches[0].distance, 2 * RELATED)
        return shuffled or (best if clear else matches[0])

    def _note_gather(self, frame: Frame, call: Call) -> None:
        """Where either side's layer is given a list of some tokens, find which they are."""
        ours, theirs = call.main("in"), frame.input
        if ours is None or theirs is None or 2 not in (len(ours.shape), theirs.ndim):
            return
        rows = rows_in(ours.shape), rows_in(theirs.shape)
        if not all((ours.shape, theirs.shape)) or rows[0] == rows[1] >= frame.tokens:
            return
        before, self._prober.gather = self._prober.gather, None
        step = self._steps.get(frame.layer, 0)
        links = (self._prober.links(ours, theirs.shape, step=each) for each in {0, step})
        if self._prober.nearest(itertools.chain(*links), theirs)[1] > self.setting.close:
            # If no row agrees, as behind a fault inside the expert, they are still the same tokens.
            self._prober.gather = find_gather(ours.kept.get(), theirs, self.setting.close) or before

    def _exchanged(self, partners: Partners, frame: Frame) -> list[Option]:
        """Layers that read this input, if the weights here are those of one that does not."""
        if frame.entry is None or not partners.twinned:
            return []
        readers = [call.layer for call in self._readers.get(frame.entry.links[0].value, ())]
        hosts = [host for option in partners.options for host in option.hosts]
        if len(hosts) > 1 or hosts[0] in readers or partners.options[0].part:
            return []
        partnering = self.setting.partnering
        shapes = {h: [w.shape for w in partnering.held.get(h, ())] for h in (*hosts, *readers)}
        alike = [reader for reader in readers if shapes[reader] == shapes[hosts[0]]]
        return [Option((reader,)) for reader in alike if not partnering.is_spare(reader)]

    def _due(self, option: Option, frame: Frame, step: int | None) -> list[tuple[Call, ...]]:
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
            if option.part or step or calls[-1].main("out") not in self._prober.taken:
                due.append(calls)
        return due

    def _unlikeliness(self, call: Call, frame: Frame) -> tuple[bool, bool, bool, int]:
        fed_alike = frame.entry is not None and frame.entry.links[0].value is call.main("in")
        lead = call.time - self._prober.cursor
        return not fed_alike, call.number != frame.number, lead < 0, abs(lead)

    def _at_exit(self, option: Option, calls: tuple[Call, ...], overlay: Overlay) -> Match | None:
        exits = [call.main("out") for call in calls]
        values = [value for value in exits if value]
        if len(values) < len(exits):
            return None
        if option.part:
            return overlay.band_of(values[0], calls, self._bands)
        fused = overlay.fused(values, calls) if len(values) > 1 else None
        if fused:
            return fused
        chain, likeliest = [values[-1]], values[-1]
        for _ in range(FOLLOWERS):
            follower = next(filter(self._may_be_folded, self._readers.get(chain[-1], ())), None)
            result = follower and follower.main("out")
            if follower and result:
                chain.append(result)
                likeliest = result if follower.layer in self.setting.partnering.held else likeliest
        return overlay.onto([likeliest, *chain], calls)

    def _may_be_folded(self, call: Call) -> bool:
        partnering = self.setting.partnering
        held = partnering.held.get(call.layer)
        vectors = all(len(weight.shape) < 2 for weight in held or ())
        changes = call.main("out") is not call.main("in")
        return changes and (not held or (vectors and partnering.is_spare(call.layer)))

    def by_name(self, sighting: Sighting, cand: Array) -> Match | None:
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
        overlay, close = Overlay(self._prober, cand), self.setting.close
        match = overlay.onto([value], (call,))
        if match and match.distance > close and edge == "in" and cand.ndim == 2 and value.enclosing:
            # A layer's own code may list its tokens in any order, as two kernels for experts do.
            gather = find_gather(value.kept.get(), cand, close)
            if gather and 2 * len({*gather.ref_rows}) > len(cand):  # padded rows may differ
                self._prober.gather = gather
                return overlay.onto([value], (call,))
        return match

    def beside(self, calls: tuple[Call, ...], edge: str, cand: Array) -> Match | None:
        """A further argument or result of a paired call, such as a recurrent state."""
        call = calls[0 if edge == "in" else -1]
        values = (call.entries if edge == "in" else call.exits).values()
        free = [v for v in values if v not in self._prober.taken and v.size == cand.size]
        match = Overlay(self._prober, cand).onto([*free], calls)
        recurrent = self.setting.ref_layers[call.layer].kind in RECURRENT
        return match if match and (recurrent or match.distance < RELATED) else None

    def by_input(self, frame: Frame, cand: Array) -> Match | None:
        """A layer with no weights, such as an activation, by the input that it shares."""
        if frame.entry is None or not frame.leaf or self.setting.cand_layers[frame.layer].weights:
            return None
        for call in self._readers.get(frame.entry.links[0].value, ()):
            result = call.main("out")
            spare = call.layer not in self.setting.partnering.held
            fits = result and (result.size == cand.size or frame.entry.links[0].alignment.gathers)
            if result and fits and spare and result not in self._prober.taken:
                match = Overlay(self._prober, cand).onto([result], (call,))
                if match and match.distance < RELATED:
                    return match
        return None
