"""What a tensor of the candidate should be, going by its module's counterpart."""

from __future__ import annotations

import itertools
from collections import defaultdict
from dataclasses import dataclass

from ..core.matches import Link, Match
from ..core.modules import RECURRENT, size_of
from ..core.taps import Edge, Tap
from ..core.tensors import Array
from ..core.thresholds import CLEARLY_NEARER, RELATED
from ..core.trace import Activation, Call, Trace
from ..weights.module_map import Counterparts, ModuleMap, Option
from .fitting import Bands, Fit, Fitter
from .gathering import find_gather, rows_in
from .sampling import Sampler

# Calls of the reference that are tried for one call of the candidate.
CALLS_TRIED = 4
# A convolution may have a norm and an activation folded into it.
FOLLOWERS = 2


@dataclass
class Frame:
    """A call of the candidate that has begun."""

    layer: str
    number: int
    entry: Match | None = None
    fed: bool = False  # it was given a float
    leaf: bool = True
    cursor: int = 0  # how far the reference had come when it began
    given: tuple[Match | None, ...] = ()
    input: Array | None = None  # its first float argument
    tokens: int = 0  # the most rows that a call around it was given


class Expectations:
    def __init__(self, trace: Trace, modules: ModuleMap, sampler: Sampler, close: float) -> None:
        self._trace, self._modules, self._sampler, self._close = trace, modules, sampler, close
        self._bands: Bands = set()
        self._steps: dict[str, int] = {}  # how far each layer that goes step by step has come
        self._readers: dict[Activation, list[Call]] = defaultdict(list)
        for calls in trace.calls.values():
            for call in calls:
                entry = call.main("in")
                if entry and call.leaf:
                    self._readers[entry].append(call)

    def met(self, link: Link, tap: Tap) -> None:
        layer, _, edge, _ = tap
        self._bands.add((link.activation, link.alignment.ref_columns, self._steps.get(layer, 0)))
        if edge == "out" and link.alignment.cut_end:
            self._steps[layer] = link.alignment.cut_end

    def by_weights(self, frame: Frame, edge: Edge, cand: Array) -> Fit | None:
        counterparts = self._modules.by_layer.get(frame.layer)
        if counterparts is None:
            return None
        stepwise = self._modules.cand.by_path[frame.layer].kind not in RECURRENT
        runs = (self._trace.calls[option.modules[0]] for option in counterparts.options)
        beyond = all(frame.number >= len(run) for run in runs)
        step = (self._steps.get(frame.layer, 0) if beyond else 0) if stepwise else None
        return self._among(counterparts, frame, edge, Fitter(self._sampler, cand, step))

    def _among(
        self, counterparts: Counterparts, frame: Frame, edge: Edge, fitter: Fitter
    ) -> Fit | None:
        options = [*counterparts.options, *self._exchanged(counterparts, frame)]
        choices = [
            (option, calls) for option in options for calls in self._due(option, frame, fitter.step)
        ]
        choices.sort(key=lambda choice: self._unlikeliness(choice[1][0], frame))
        fits = []
        for option, calls in choices:
            self._note_gather(frame, calls[0])
            if edge == "in":
                fit = fitter.onto([calls[0].main("in")], calls)
            else:
                fit = self._at_exit(option, calls, fitter)
            fits += [fit] if fit else []
            if len(fits) == CALLS_TRIED or (fit and fit.distance <= self._close):
                break
        best = min(fits, key=lambda fit: fit.distance, default=None)
        if best is None or best.distance <= self._close:
            return best
        shuffled = fitter.reordered(fits[0], self._sampler.masks, self._close)
        # Among unrelated tensors the nearest is so by chance, and the likeliest call is the guide.
        clear = best.distance * CLEARLY_NEARER < min(fits[0].distance, 2 * RELATED)
        return shuffled or (best if clear else fits[0])

    def _note_gather(self, frame: Frame, call: Call) -> None:
        """Where either side's layer is given a list of some tokens, find which they are."""
        ref, cand = call.main("in"), frame.input
        if ref is None or cand is None or 2 not in (len(ref.shape), cand.ndim):
            return
        if self._modules.ref.by_path[call.layer].kind in RECURRENT:
            return  # its rows are steps, each of which depends on the one before
        rows = rows_in(ref.shape), rows_in(cand.shape)
        if not all((ref.shape, cand.shape)) or rows[0] == rows[1] >= frame.tokens:
            return
        before, self._sampler.gather = self._sampler.gather, None
        step = self._steps.get(frame.layer, 0)
        links = (self._sampler.links(ref, cand.shape, step=each) for each in {0, step})
        if self._sampler.nearest(itertools.chain(*links), cand)[1] > self._close:
            # If no row agrees, as behind a fault inside the expert, they are still the same tokens.
            self._sampler.gather = find_gather(ref.kept.get(), cand, self._close) or before

    def _exchanged(self, counterparts: Counterparts, frame: Frame) -> list[Option]:
        """Layers that read this input, if the weights here are those of one that does not."""
        if frame.entry is None or not counterparts.by_value:
            return []
        readers = [call.layer for call in self._readers.get(frame.entry.activation, ())]
        modules = [module for option in counterparts.options for module in option.modules]
        if len(modules) > 1 or modules[0] in readers or counterparts.options[0].part:
            return []
        shapes = {h: [w.shape for w in self._modules.held.get(h, ())] for h in (*modules, *readers)}
        alike = [reader for reader in readers if shapes[reader] == shapes[modules[0]]]
        return [Option((reader,)) for reader in alike if not self._modules.is_unmatched(reader)]

    def _due(self, option: Option, frame: Frame, step: int | None) -> list[tuple[Call, ...]]:
        """The modules' calls that have no counterpart yet, starting from the same call number."""
        runs = [self._trace.calls[module] for module in option.modules]
        count = min(map(len, runs))
        start = min(frame.number, count)
        numbers = itertools.chain(
            range(start, min(count, start + CALLS_TRIED)),
            range(start - 1, max(-1, start - 1 - CALLS_TRIED), -1),
        )
        due = []
        for number in numbers:
            calls = tuple(run[number] for run in runs)
            if option.part or step or calls[-1].main("out") not in self._sampler.taken:
                due.append(calls)
        return due

    def _unlikeliness(self, call: Call, frame: Frame) -> tuple[bool, bool, bool, int]:
        fed_alike = frame.entry is not None and frame.entry.activation is call.main("in")
        lead = call.time - self._sampler.cursor
        return not fed_alike, call.number != frame.number, lead < 0, abs(lead)

    def _at_exit(self, option: Option, calls: tuple[Call, ...], fitter: Fitter) -> Fit | None:
        exits = [call.main("out") for call in calls]
        values = [value for value in exits if value]
        if len(values) < len(exits):
            return None
        if option.part:
            return fitter.band_of(values[0], calls, self._bands)
        fused = fitter.fused(values, calls) if len(values) > 1 else None
        if fused:
            return fused
        chain, likeliest = [values[-1]], values[-1]
        for _ in range(FOLLOWERS):
            follower = next(filter(self._may_be_folded, self._readers.get(chain[-1], ())), None)
            result = follower and follower.main("out")
            if follower and result:
                chain.append(result)
                likeliest = result if follower.layer in self._modules.held else likeliest
        fit = fitter.onto([likeliest, *chain], calls)
        if fit and fit.distance > self._close and (whole := self._merged(calls[-1])):
            return fitter.onto([whole.main("out")], (whole,))
        if fit is None or fit.links[0].activation is likeliest:
            return fit
        # A follower that only rearranges it may be the nearer by the luck of the sample.
        usual = fitter.onto([likeliest], calls)
        tied = usual and usual.distance <= min(self._close, CLEARLY_NEARER * fit.distance)
        return usual if tied else fit

    def _merged(self, call: Call) -> Call | None:
        """The call around this one, if it only adds a branch that the candidate lacks."""
        modules, above = self._modules, call.layer.rpartition(".")[0]
        inside = {each for each in modules.held if above and each.startswith(f"{above}.")}
        if len(inside) < 2 or not all(map(modules.is_unmatched, inside)):
            return None
        options = (option for each in modules.by_layer.values() for option in each.options)
        if inside & {each for option in options for each in option.modules} != {call.layer}:
            return None
        entry, result = call.main("in"), call.main("out")
        branched = (
            len([c for c in self._readers.get(entry, ()) if c.layer != call.layer]) if entry else 0
        )
        for whole in self._trace.calls[above] if branched else ():
            out = whole.main("out")
            if whole.main("in") is entry and out and result and out.shape == result.shape:
                return whole
        return None

    def other_shape(self, frame: Frame, cand: Array) -> Call | None:
        """The counterpart of a call whose result has no match, if its own has another size."""
        own, holder = self._modules.cand.by_path[frame.layer], self._modules.holder(frame.layer)
        whole = frame.leaf and frame.entry and not frame.entry.links[0].alignment.crops
        for call in self._readers.get(frame.entry.activation, ()) if whole and frame.entry else ():
            ref, result = self._modules.ref.by_path[call.layer], call.main("out")
            alike = size_of(ref.weights) == size_of(own.weights)
            same = (
                call.layer == holder
                if own.weights
                else ref.type.lower()[:5] == own.type.lower()[:5]
            )
            if alike and same and result and result.size != cand.size:
                return call
        return None

    def _may_be_folded(self, call: Call) -> bool:
        held = self._modules.held.get(call.layer)
        vectors = all(len(weight.shape) < 2 for weight in held or ())
        changes = call.main("out") is not call.main("in")
        return changes and (not held or (vectors and self._modules.is_unmatched(call.layer)))

    def by_name(self, tap: Tap, cand: Array) -> Fit | None:
        """Where the two share code, a module's namesake is its counterpart."""
        path, number, edge, arg = tap
        ref, calls = self._modules.ref.by_path.get(path), self._trace.calls.get(path, ())
        if ref is None or ref.type != self._modules.cand.by_path[path].type or number >= len(calls):
            return None
        call = calls[number]
        value = (call.entries if edge == "in" else call.exits).get(arg)
        # A bare index into a Sequential says little once one side has a layer more.
        if value is None or value.shape != cand.shape or path.rpartition(".")[2].isdigit():
            return None
        if value in self._sampler.taken:
            return None
        fitter, close = Fitter(self._sampler, cand), self._close
        fit = fitter.onto([value], (call,))
        if fit and fit.distance > close and edge == "in" and cand.ndim == 2 and value.enclosing:
            # A layer's own code may list its tokens in any order, as two kernels for experts do.
            gather = find_gather(value.kept.get(), cand, close)
            if gather and 2 * len({*gather.ref_rows}) > len(cand):  # padded rows may differ
                self._sampler.gather = gather
                return fitter.onto([value], (call,))
        return fit

    def beside(self, calls: tuple[Call, ...], edge: Edge, cand: Array) -> Fit | None:
        """A further argument or result of a paired call, such as a recurrent state."""
        call = calls[0 if edge == "in" else -1]
        values = (call.entries if edge == "in" else call.exits).values()
        free = [v for v in values if v not in self._sampler.taken and v.size == cand.size]
        fit = Fitter(self._sampler, cand).onto([*free], calls)
        recurrent = self._modules.ref.by_path[call.layer].kind in RECURRENT
        return fit if fit and (recurrent or fit.distance < RELATED) else None

    def by_input(self, frame: Frame, cand: Array) -> Fit | None:
        """A layer with no weights, such as an activation, by the input that it shares."""
        if frame.entry is None or not frame.leaf or self._modules.cand.by_path[frame.layer].weights:
            return None
        for call in self._readers.get(frame.entry.activation, ()):
            result = call.main("out")
            weightless = call.layer not in self._modules.held
            fits = result and (result.size == cand.size or frame.entry.links[0].alignment.gathers)
            if result and fits and weightless and result not in self._sampler.taken:
                fit = Fitter(self._sampler, cand).onto([result], (call,))
                if fit and fit.distance < RELATED:
                    return fit
        return None
