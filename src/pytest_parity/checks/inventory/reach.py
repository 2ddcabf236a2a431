"""How much of each of one side's weights its runs have read."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from typing import Literal

from ...core.modules import ONLY_WHEN_CACHED, Layer, Weight, ancestors, is_matrix
from ...core.names import named_by, parts_of, pattern
from ...core.settings import is_of_positions
from ...inputs.plan import OFFSET
from ...verdict.kinds import GapKind
from ..examining.examination import Examination

# "rows" of a table, or some "experts" of a stack.
Extent = Literal["whole", "rows", "experts", "none"]
# Every call of these layers reads all their weights.
READ_WHOLE = ("dense", "conv", "depthwise", "conv-transpose", "norm", "batch-norm")


class Reach:
    """`index` is 0 for the reference, and 1 for the candidate."""

    def __init__(self, examination: Examination, index: int) -> None:
        self._examination, self._index = examination, index
        self.shipped = examination.pair.models[index]
        self.model = examination.pair.sides[index].models[0]
        self._layers = {layer.path: layer for layer in self.model.layers()}
        self._holders = {path for each in self._layers for path in [*ancestors(each)][1:]}
        self.weights = {w.name: w for layer in self._layers.values() for w in layer.weights}
        self._layer_of = {w.name: layer for layer in self._layers.values() for w in layer.weights}
        self._names_of: dict[str, list[str]] = defaultdict(list)  # of weights that are tied
        for weight in self.weights.values():
            self._names_of[weight.first_name].append(weight.name)
        coverage = examination.search.coverage
        self._called = coverage._called[index] if coverage and coverage._called[index] else None

    @property
    def precision(self) -> str:
        return self._examination.pair.sides[self._index].precision or "float32"

    def layer_of(self, name: str) -> Layer:
        return self._layer_of[name]

    def is_spare(self, name: str) -> bool:
        return named_by(name, self.shipped.shipment.spare_weights)

    def learnt(self) -> list[str]:
        """Without the tables that its code computes, which a port may compute in its own way."""
        computed = self.shipped.shipment.computed_weights
        return [
            weight.name
            for weight in self.weights.values()
            if weight.size and not (weight.buffer or weight.tied_to or weight.name in computed)
            if weight.trainable or not is_of_positions(weight.name)
        ]

    @cached_property
    def constants(self) -> set[str]:
        """What an exporter has folded into a graph, be it a table or a learnt weight."""
        if not self.shipped.shipment.is_export:
            return set()
        return {name for name, weight in self.weights.items() if weight.is_constant}

    @cached_property
    def computed_tables(self) -> set[str]:
        unsaved = {name for name, weight in self.weights.items() if not weight.persistent}
        return unsaved.union(self.shipped.shipment.computed_weights) - self.constants

    def extent(self, name: str) -> Extent:
        """Under any of its names."""
        names = self._names_of[self.weights[name].first_name]
        extents = {self._extent(self.weights[each]) for each in names}
        ranked: tuple[Extent, ...] = "whole", "experts", "rows", "none"
        return next(extent for extent in ranked if extent in extents)

    def surely_ran(self, name: str) -> bool:
        """As far as is known without another run."""
        layer = self._layer_of[name]
        if self._called is None:  # it shows nothing inside, so its outputs alone judge it
            return True
        if layer.settings.get(ONLY_WHEN_CACHED):
            return any(check.steps for check in self._examination.later)
        above = [self._layers[path] for path in ancestors(layer.path) if path in self._layers]
        if any("opaque" in each.settings and each.path in self._called for each in above):
            return True
        # A module with others inside it may hold a weight for a way that it did not take.
        is_leaf = layer.kind != "other" or layer.path not in self._holders
        return is_leaf and layer.path in self._called

    def was_seen_to_run(self, name: str) -> bool:
        """Its own layer was called. What runs unseen, as inside TorchScript, may have been idle."""
        layer = self._layer_of.get(name)
        return layer is not None and layer.path in (self._called or ()) and self.surely_ran(name)

    def needs_no_further_run(self, name: str) -> bool:
        return self.surely_ran(name) or self.is_spare(name) or self._has_a_sibling_that_ran(name)

    def _has_a_sibling_that_ran(self, name: str) -> bool:
        """As an expert that was not chosen has, whose code the others have shown."""
        path = self._layer_of[name].path
        return path not in (self._called or ()) and pattern(path) in self._patterns_called

    def parts(self, names: Iterable[str]) -> dict[str, list[str]]:
        return parts_of(names, self.learnt())

    def _extent(self, weight: Weight) -> Extent:
        if not self._ran(weight):
            return "none"
        layer = self._layer_of[weight.name]
        sizes = [size for size in weight.shape if size > 1]
        if layer.kind in READ_WHOLE or len(sizes) < 2:
            return "whole"
        if is_of_positions(weight.name):
            return "whole" if self._reached_position(sizes[0]) else "rows"
        if self._is_a_table(layer):
            return "rows"
        is_a_stack = len(sizes) > 2 and is_matrix(weight)
        return "experts" if is_a_stack and self._left_experts_unchosen() else "whole"

    def _reached_position(self, rows: int) -> bool:
        """A model that takes no tokens, as one of images, reads all its positions."""
        longest = self._examination.longest
        return not longest or longest + OFFSET >= rows

    def _is_a_table(self, layer: Layer) -> bool:
        """A library may have a class of its own for that, with no layer inside."""
        is_own_class = "embed" in layer.type.lower() and layer.path not in self._holders
        return layer.kind == "embedding" or is_own_class

    def _left_experts_unchosen(self) -> bool:
        return any(gap.kind is GapKind.UNCHOSEN for gap in self._examination.search._unjudged)

    def _ran(self, weight: Weight) -> bool:
        if self.surely_ran(weight.name):
            return True
        if self._computed_with:
            return weight.first_name in self._computed_with
        # Its backend cannot tell. A fused layer computes with its children's weights.
        path = self._layer_of[weight.name].path
        parent = path.rpartition(".")[0]
        is_fused = bool(parent) and parent not in self._ran_inside
        return path in (self._called or ()) or (is_fused and parent in (self._called or ()))

    @cached_property
    def _computed_with(self) -> set[str]:
        return self._examination.weights_read(self._index)

    @cached_property
    def _patterns_called(self) -> set[str]:
        return set(map(pattern, self._called or ()))

    @cached_property
    def _ran_inside(self) -> set[str]:
        """The modules of which a child with weights was called."""
        called = (self._layers[path] for path in self._called or () if path in self._layers)
        return {layer.path.rpartition(".")[0] for layer in called if layer.weights}


Reaches = tuple[Reach, Reach]  # the reference's, and the candidate's
