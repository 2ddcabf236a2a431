"""What the two models say about a faulty place: layers, weights, and the reference's trace."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..backends.programs import ProgramListing
from ..core.alignment import Alignment, alignments
from ..core.matches import Link, Match
from ..core.modules import Layer, Weight, ancestors
from ..core.taps import END
from ..core.tensors import Array, Tensor
from ..core.trace import Activation, Call, PaddingMasks, Trace
from ..weights.layers.module_map import ModuleMap

# How many of the reference's tensors before a fault may be what the candidate should have used.
NEARBY = 12


@dataclass(frozen=True, eq=False)
class Site:
    """The "right value" here is the reference's activation that the wrong tensor should equal."""

    match: Match
    reordered: bool  # the values are right, and only their order was shown to be wrong
    trace: Trace  # of the reference
    modules: ModuleMap
    masks: PaddingMasks
    close: float  # the distance within which two tensors are one quantity
    inputs: list[Tensor]
    read: Callable[[Weight], Array | None]  # a weight of the reference, unless that is recorded
    read_own: Callable[[Weight], Array]  # one of the candidate
    calls: Counter[str]  # of the candidate's modules
    matched: dict[str, str | None]  # the reference's module that each one's result was held against
    operations: ProgramListing | None  # of the candidate, from the last tensors that agree
    ref_operations: Callable[[], ProgramListing | None]
    roundoff: float  # of the coarsest arithmetic on either side

    # The candidate's side.

    @property
    def owner(self) -> str:
        """The candidate's module whose own code made the wrong value."""
        return self.match.origin.enclosing

    @property
    def layer(self) -> Layer:
        return self.modules.cand.by_path[self.owner]

    @property
    def is_layer_result(self) -> bool:
        """Whether a module returned the wrong value, and did not only pass it to another."""
        return self.match.origin.tap.edge == "out"

    @property
    def is_later_call(self) -> bool:
        """Whether the module had run before, as it has in a cached step."""
        return self.match.origin.tap.call > 0

    # The reference's layers.

    @cached_property
    def ref_modules(self) -> list[str]:
        """The reference's layers that made the right value."""
        match = self.match
        taps = [link.activation.tap for link in match.plain or match.links]
        makers = [tap.module for tap in taps if tap.edge == "out"]
        if len(makers) <= 1:
            makers = [*self._matched_modules(), *makers]
        return list(dict.fromkeys(makers))

    def _matched_modules(self) -> list[str]:
        """The matched module, after the group that the candidate's layer fuses it with."""
        matched, tap = self.match.ref_module, self.match.tap
        if matched is None or tap.edge != "out":
            return []
        counterparts = self.modules.by_layer.get(tap.module)
        options = counterparts.options if counterparts else ()
        group = next((option.modules for option in options if matched in option.modules), ())
        return [*group, matched]

    def reference_layers(self) -> list[Layer]:
        """The `ref_modules` and the layers inside them."""
        layers = self.modules.ref.by_path.values()
        inside: list[Layer] = []
        for module in self.ref_modules:
            inside += [layer for layer in layers if module in ancestors(layer.path)]
        return inside

    def ref_settings(self) -> dict[str, object]:
        """Those of the `reference_layers`. Of two with one name, the first layer's counts."""
        settings: dict[str, object] = {}
        for layer in reversed(self.reference_layers()):
            settings.update(layer.settings)
        return settings

    def other_settings(self) -> list[str]:
        """Those that the layer and its match both state, and not alike."""
        matched = self.match.ref_module
        if matched is None or not self.is_layer_result:
            return []
        return other_settings(self.modules.ref.by_path[matched], self.layer)

    # The weights.

    @cached_property
    def weights_differ(self) -> bool:
        """Whether the layer and its match both have weights, and not the same values."""
        matched = self.match.ref_module
        if matched is None or not self.is_layer_result:
            return False
        both_have_weights = self.layer.weights and self.modules.held.get(matched)
        return bool(both_have_weights and self.modules.weights_differ(self.layer, matched))

    @cached_property
    def copied_weights(self) -> set[str]:
        """The names of the reference's weights whose values the candidate has somewhere."""
        return set[str]().union(*self.modules.equals.values())

    # The reference's tensors.

    @property
    def activation(self) -> Activation:
        """The right value."""
        return self.match.activation

    @property
    def alignment(self) -> Alignment:
        """How the candidate lays out the right value."""
        return self.match.links[0].alignment

    @property
    def is_input(self) -> bool:
        """Whether the reference has the right value before any of its weighted layers has run."""
        if self.activation.tap.edge == END:
            return False
        return not any(map(self.is_weighted, (self.activation, *self.before())))

    def is_weighted(self, activation: Activation) -> bool:
        """Whether a layer with weights returned this tensor of the reference."""
        tap = activation.tap
        return tap.edge == "out" and bool(self.modules.held.get(tap.module))

    def call_that_returned(self, activation: Activation) -> Call | None:
        tap = activation.tap
        return self.trace.calls[tap.module][tap.call] if tap.edge == "out" else None

    def before(self) -> list[Activation]:
        """The reference's tensors before the right value, the nearest first."""
        activations = reversed(self.trace.activations[: self.activation.index])
        return [activation for activation in activations if activation.tap.edge != END]

    def earlier(self, size: int) -> list[Activation]:
        """The nearest few of this size."""
        return [activation for activation in self.before() if activation.size == size][:NEARBY]

    def layer_input(self) -> Array | None:
        """What the reference's layer made the right value from, in the candidate's layout."""
        call = self.call_that_returned(self.activation)
        source = call.main("in") if call else None
        if source is None and not self.modules.ref.weights:  # in a dump, it is the tensor before
            source = next(iter(self.earlier(self.activation.size)), None)
        return self.in_cand_layout(source) if source else None

    def in_cand_layout(self, activation: Activation) -> Array | None:
        """A tensor of the reference, laid out as the candidate lays out the right value."""
        if not self.alignment.covers_candidate or activation.shape != self.activation.shape:
            return None
        return self.alignment.whole(activation.kept.get(), self.match.shape)

    def terms(self) -> Iterator[tuple[Activation, Array]]:
        """The earlier tensors that the right value may be a sum of, in the candidate's layout."""
        if not self.alignment.covers_candidate:
            return
        shape = self.activation.shape
        terms = [activation for activation in self.before() if broadcasts(activation.shape, shape)]
        for term in terms[:NEARBY]:
            values = np.broadcast_to(term.kept.get(), shape)
            yield term, self.alignment.whole(values, self.match.shape)

    def identify(self, array: Array) -> Link | None:
        """Which of the reference's earlier tensors this one of the candidate is."""
        for activation in self.earlier(array.size):
            for alignment in alignments(activation.shape, array.shape):
                link = Link(activation, alignment)
                if _looks_alike(link, array) and link.error(array, self.masks).whole < self.close:
                    return link
        return None


def other_settings(reference: Layer, candidate: Layer) -> list[str]:
    notes = []
    for name, cand in candidate.settings.items():
        ref = reference.settings.get(name)
        # A dropout that is on is found by the randomness that it gives.
        says_nothing = name == "name" or "dropout" in name
        if not says_nothing and type(ref) is type(cand) and ref != cand:
            notes.append(f"its {name} is {cand!r}, and the reference's {ref!r}")
    return notes


def broadcasts(shape: tuple[int, ...], whole: tuple[int, ...]) -> bool:
    if len(shape) > len(whole):
        return False
    return all(length in (1, full) for length, full in zip(shape[::-1], whole[::-1]))


def _looks_alike(link: Link, array: Array) -> bool:
    """A cheap test on a few elements. A quarter must agree, since the rest may be padding."""
    few = slice(None, None, max(1, array.size // 61) | 1)
    ref, cand = link.ref().flat[few], link.alignment.of_cand(array).flat[few]
    return bool(np.isclose(ref, cand, rtol=1e-2).mean() > 0.25)
