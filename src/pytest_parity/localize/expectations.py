"""What a tensor of the candidate should be, going by its module's counterpart."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from ..core.matches import Link, Match
from ..core.modules import RECURRENT, Layer, size_of
from ..core.taps import Edge, Tap
from ..core.tensors import Array
from ..core.thresholds import CLEARLY_NEARER, RELATED
from ..core.trace import Activation, Call, Trace
from ..weights.layers.module_map import Counterparts, ModuleMap, ModuleOption
from .fitting import Bands, Fit, Fitter
from .folding import Folds, readers_in
from .gathering import find_gather, rows_in
from .sampling import Sampler

# Calls of the reference that are tried for one call of the candidate.
CALLS_TRIED = 4
# Frameworks' names for one kind of layer begin alike, as MaxPool2d and MaxPooling2D do.
TYPE_PREFIX = 5


@dataclass
class OpenCall:
    """A call of the candidate that has begun, and has not returned."""

    layer: str
    number: int
    cursor: int  # how far the reference had come when it began
    leaf: bool = True  # it has called no layer so far
    input: Array | None = None  # its first float argument
    arg_matches: tuple[Match | None, ...] = ()  # one for each float argument
    rows_outside: int = 0  # the most rows that a call around it was given

    @property
    def input_match(self) -> Match | None:
        return self.arg_matches[0] if self.arg_matches else None

    @property
    def most_rows(self) -> int:
        """That it, or a call around it, was given."""
        if self.input is None:
            return self.rows_outside
        return max(self.rows_outside, rows_in(self.input.shape))


class Expectations:
    def __init__(self, trace: Trace, modules: ModuleMap, sampler: Sampler, close: float) -> None:
        self._trace, self._modules, self._sampler, self._close = trace, modules, sampler, close
        self._readers = readers_in(trace)
        self._folds = Folds(trace, modules, self._readers)
        self._matched_bands: Bands = set()
        self._steps: dict[str, int] = {}  # how far each layer that goes step by step has come
        self._partners: dict[str, str] = {}  # and the reference's module that its last step had

    def met(self, link: Link, tap: Tap, ref_calls: tuple[Call, ...]) -> None:
        """Notes a match, so that the layer's next call is given another band or a later step."""
        step = self._steps.get(tap.module, 0)
        self._matched_bands.add((link.activation, link.alignment.ref_columns, step))
        if tap.edge == "out" and link.alignment.cut_end:
            self._steps[tap.module] = link.alignment.cut_end
            if ref_calls:
                self._partners[tap.module] = ref_calls[0].layer

    def by_weights(self, call: OpenCall, edge: Edge, cand: Array) -> Fit | None:
        """For the main input or result of a layer that the module map has paired."""
        counterparts = self._modules.by_layer.get(call.layer)
        if counterparts is None:
            return None
        fitter = Fitter(self._sampler, cand, self._step_of(call, counterparts))
        fits = []
        for fit in self._fits(call, edge, counterparts, fitter):
            if fit.distance <= self._close:
                return fit
            fits.append(fit)
            if len(fits) == CALLS_TRIED:
                break
        return self._least_wrong(fits, fitter) if fits else None

    def _step_of(self, call: OpenCall, counterparts: Counterparts) -> int | None:
        """Where in the reference's sequence this call begins, if the candidate goes step by step.

        A decoder with a cache calls a layer for each token, where the reference may call it once.
        """
        if self._modules.cand.by_path[call.layer].kind in RECURRENT:
            return None  # it takes its steps inside one call
        ref_calls = (self._trace.calls[option.modules[0]] for option in counterparts.options)
        outruns_the_reference = all(call.number >= len(calls) for calls in ref_calls)
        return self._steps.get(call.layer, 0) if outruns_the_reference else 0

    def _fits(
        self, call: OpenCall, edge: Edge, counterparts: Counterparts, fitter: Fitter
    ) -> Iterator[Fit]:
        """One for each call of the reference that may be this one, the likeliest first."""
        choices = []
        for option in [*counterparts.options, *self._exchanged(call, counterparts)]:
            for ref_calls in self._unpaired_calls(option, call.number, fitter.step):
                choices.append((option, ref_calls))
        choices.sort(key=lambda choice: self._unlikeliness(call, choice[1][0]))
        if fitter.step:  # each item goes through the same layers, wherever the last one ended
            choices.sort(key=lambda choice: choice[1][0].layer != self._partners.get(call.layer))
        for option, ref_calls in choices:
            self._note_gather(call, ref_calls[0])
            if edge == "in":
                fit = fitter.onto([ref_calls[0].main("in")], ref_calls)
            else:
                fit = self._fit_result(option, ref_calls, fitter)
            if fit:
                yield fit

    def _least_wrong(self, fits: list[Fit], fitter: Fitter) -> Fit:
        """Of fits of which none agrees. The likeliest comes first."""
        likeliest = fits[0]
        # A port may hold its hidden units in another order, and undo that in the next layer.
        reordered = fitter.reordered(likeliest, self._close)
        if reordered:
            return reordered
        # Among unrelated tensors the nearest is so by chance, and the likeliest call is the guide.
        nearest = min(fits, key=lambda fit: fit.distance)
        is_no_chance = nearest.distance * CLEARLY_NEARER < min(likeliest.distance, 2 * RELATED)
        return nearest if is_no_chance else likeliest

    def _exchanged(self, call: OpenCall, counterparts: Counterparts) -> list[ModuleOption]:
        """The layers that read this call's input, if it has the weights of one that does not.

        Where two layers were given each other's weights, the input tells what each should do.
        """
        if call.input_match is None or not counterparts.by_value:
            return []
        holders = [module for option in counterparts.options for module in option.modules]
        if len(holders) > 1 or counterparts.options[0].part:
            return []  # a tied or a fused weight has no one place to be
        readers = [reader.layer for reader in self._readers_of(call.input_match)]
        if holders[0] in readers:
            return []
        shapes = self._weight_shapes(holders[0])
        return [
            ModuleOption((reader,))
            for reader in readers
            if self._weight_shapes(reader) == shapes and not self._modules.is_unmatched(reader)
        ]

    def _weight_shapes(self, module: str) -> list[tuple[int, ...]]:
        return [weight.shape for weight in self._modules.held.get(module, ())]

    def _readers_of(self, match: Match) -> list[Call]:
        return self._readers.get(match.activation, [])

    def _unpaired_calls(
        self, option: ModuleOption, number: int, step: int | None
    ) -> Iterator[tuple[Call, ...]]:
        """A call of each of the option's modules: from the same call number on, then before it."""
        calls_by_module = [self._trace.calls[module] for module in option.modules]
        count = min(map(len, calls_by_module))
        start = min(number, count)
        later = range(start, min(count, start + CALLS_TRIED))
        earlier = reversed(range(max(0, start - CALLS_TRIED), start))
        # Several calls share one result where each takes some of its columns, or of its steps.
        shares_results = bool(option.part or step)
        for ref_number in (*later, *earlier):
            ref_calls = tuple(calls[ref_number] for calls in calls_by_module)
            if shares_results or ref_calls[-1].main("out") not in self._sampler.taken:
                yield ref_calls

    def _unlikeliness(self, call: OpenCall, ref_call: Call) -> tuple[bool, bool, bool, int]:
        """The same input counts most, then the same call number, then being the next to run."""
        given = call.input_match
        other_input = given is None or given.activation is not ref_call.main("in")
        other_number = ref_call.number != call.number
        lead = ref_call.time - self._sampler.cursor
        return other_input, other_number, lead < 0, abs(lead)

    def _note_gather(self, call: OpenCall, ref_call: Call) -> None:
        """Where either side's layer is given only some tokens, as an expert is, finds which."""
        ref, cand = ref_call.main("in"), call.input
        if ref is None or cand is None or not _may_list_tokens(ref, cand, call.rows_outside):
            return
        if self._modules.ref.by_path[ref_call.layer].kind in RECURRENT:
            return  # the rows of an LSTM's cell are steps, each of which depends on the one before
        previous, self._sampler.gather = self._sampler.gather, None
        links = []
        for step in {0, self._steps.get(call.layer, 0)}:
            links += self._sampler.links(ref, cand.shape, step=step)
        _, distance = self._sampler.nearest(links, cand)
        if distance > self._close:
            # If no row agrees, as behind a fault inside the expert, they are still the same tokens.
            self._sampler.gather = find_gather(ref.kept.get(), cand, self._close) or previous

    def _fit_result(
        self, option: ModuleOption, ref_calls: tuple[Call, ...], fitter: Fitter
    ) -> Fit | None:
        results = []
        for ref_call in ref_calls:
            result = ref_call.main("out")
            if result is None:
                return None
            results.append(result)
        if (
            option.part
        ):  # such as the queries, where the reference has one projection for Q, K and V
            return fitter.band_of(results[0], ref_calls, self._matched_bands)
        if len(results) > 1:  # the candidate has the one projection, and the reference several
            fused = fitter.fused(results, ref_calls)
            if fused:
                return fused
        return self._fit_folded(results[-1], ref_calls, fitter)

    def _fit_folded(
        self, result: Activation, ref_calls: tuple[Call, ...], fitter: Fitter
    ) -> Fit | None:
        """Onto this result, or a later one whose work the candidate has folded into its layer."""
        likeliest, possible = result, [result]
        for follower, later_result in self._folds.followers(result):
            possible.append(later_result)
            if follower.layer in self._modules.held:
                likeliest = later_result  # the candidate lacks this norm, so it has folded it
        fit = fitter.onto([likeliest, *possible], ref_calls)
        if fit is None:
            return None
        if fit.distance > self._close:
            wrapper = self._folds.wrapper_of(ref_calls[-1])
            if wrapper:
                return fitter.onto([wrapper.main("out")], (wrapper,))
        if fit.links[0].activation is likeliest:
            return fit
        # A follower that only rearranges it may be the nearer by the luck of the sample.
        usual = fitter.onto([likeliest], ref_calls)
        if usual and usual.distance <= min(self._close, CLEARLY_NEARER * fit.distance):
            return usual
        return fit

    def by_name(self, tap: Tap, cand: Array) -> Fit | None:
        """Where the two share code, a module's namesake is its counterpart."""
        ref_call = self._namesake_of(tap)
        if ref_call is None:
            return None
        ref = _tensors_at(ref_call, tap.edge).get(tap.arg)
        if ref is None or ref.shape != cand.shape or ref in self._sampler.taken:
            return None
        fitter = Fitter(self._sampler, cand)
        fit = fitter.onto([ref], (ref_call,))
        if fit is None or fit.distance <= self._close:
            return fit
        # A layer's own code may list its tokens in any order, as two kernels for experts do.
        if tap.edge == "in" and cand.ndim == 2 and ref.enclosing:
            gather = find_gather(ref.kept.get(), cand, self._close)
            # Most rows are enough, since padded ones may differ.
            if gather and 2 * len(set(gather.ref_rows)) > len(cand):
                self._sampler.gather = gather
                return fitter.onto([ref], (ref_call,))
        return fit

    def _namesake_of(self, tap: Tap) -> Call | None:
        path = tap.module
        # A bare index into a Sequential says little once one side has a layer more.
        if path.rpartition(".")[2].isdigit():
            return None
        ref_layer = self._modules.ref.by_path.get(path)
        if ref_layer is None or ref_layer.type != self._modules.cand.by_path[path].type:
            return None
        ref_calls = self._trace.calls.get(path, ())
        return ref_calls[tap.call] if tap.call < len(ref_calls) else None

    def beside(self, ref_calls: tuple[Call, ...], edge: Edge, cand: Array) -> Fit | None:
        """For a further argument or result of a paired call, such as a recurrent state."""
        ref_call = ref_calls[0] if edge == "in" else ref_calls[-1]
        free = [
            ref
            for ref in _tensors_at(ref_call, edge).values()
            if ref.size == cand.size and ref not in self._sampler.taken
        ]
        fit = Fitter(self._sampler, cand).onto(free, ref_calls)
        if fit is None:
            return None
        # A recurrent layer's other tensors are its states, however wrong they are.
        is_state = self._modules.ref.by_path[ref_call.layer].kind in RECURRENT
        return fit if is_state or fit.distance < RELATED else None

    def by_input(self, call: OpenCall, cand: Array) -> Fit | None:
        """For the result of a layer with no weights, such as an activation function."""
        given = call.input_match
        if given is None or not call.leaf or self._modules.cand.by_path[call.layer].weights:
            return None
        in_an_expert = given.links[0].alignment.gathers  # where the sides have different rows
        for reader in self._readers_of(given):
            result = reader.main("out")
            if result is None or result in self._sampler.taken:
                continue
            if reader.layer in self._modules.held:
                continue
            if result.size == cand.size or in_an_expert:
                fit = Fitter(self._sampler, cand).onto([result], (reader,))
                if fit and fit.distance < RELATED:
                    return fit
        return None

    def other_shape(self, call: OpenCall, cand: Array) -> Call | None:
        """The counterpart of a call, if on the same input it gives a result of another size.

        A convolution with another stride does, and nothing after it can then be matched.
        """
        given = call.input_match
        if given is None or not call.leaf or given.links[0].alignment.crops:
            return None
        cand_layer = self._modules.cand.by_path[call.layer]
        for reader in self._readers_of(given):
            result = reader.main("out")
            other_size = result is not None and result.size != cand.size
            if other_size and self._does_the_same(
                self._modules.ref.by_path[reader.layer], cand_layer
            ):
                return reader
        return None

    def _does_the_same(self, ref: Layer, cand: Layer) -> bool:
        if size_of(ref.weights) != size_of(cand.weights):
            return False
        if cand.weights:
            return ref.path == self._modules.holder(cand.path)
        return ref.type.lower()[:TYPE_PREFIX] == cand.type.lower()[:TYPE_PREFIX]


def _tensors_at(call: Call, edge: Edge) -> dict[str, Activation]:
    return call.entries if edge == "in" else call.exits


def _may_list_tokens(ref: Activation, cand: Array, all_tokens: int) -> bool:
    """A list of tokens has two axes. If both sides have all the tokens, neither gathered any."""
    ranks = len(ref.shape), cand.ndim
    if 2 not in ranks or 0 in ranks:
        return False
    ref_rows, cand_rows = rows_in(ref.shape), rows_in(cand.shape)
    return ref_rows != cand_rows or cand_rows < all_tokens
