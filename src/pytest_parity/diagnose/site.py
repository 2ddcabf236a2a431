"""What the two models say about a faulty place: layers, weights, and the reference's trace."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..backends.programs import Listing
from ..core.alignment import alignments
from ..core.matches import Link, Match
from ..core.modules import Layer, Weight, ancestors
from ..core.taps import END
from ..core.tensors import Array, Tensor
from ..core.trace import Activation, Call, PaddingMasks, Trace
from ..weights.module_map import ModuleMap

# How many of the reference's tensors before a fault may be what the candidate should have used.
NEARBY = 12
MAX_PADDINGS = 3


@dataclass(frozen=True, eq=False)
class Site:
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
    operations: Listing | None  # of the candidate, from the last tensors that agree
    ref_operations: Callable[[], Listing | None]
    roundoff: float  # of the coarsest arithmetic on either side

    @property
    def owner(self) -> str:
        """The candidate's module whose own code made the wrong value."""
        return self.match.origin.enclosing

    @property
    def layer(self) -> Layer:
        return self.modules.cand.by_path[self.owner]

    @property
    def activation(self) -> Activation:
        return self.match.activation

    @cached_property
    def ref_modules(self) -> list[str]:
        """The reference's layers that made the right value."""
        match = self.match
        origins = (link.activation.tap for link in match.plain or match.links)
        made = [layer for layer, _, edge, _ in origins if edge == "out"]
        matched = (
            [match.ref_module] if match.ref_module is not None and match.tap.edge == "out" else []
        )
        counterparts = self.modules.by_layer.get(match.tap.module)
        groups = [
            o.modules
            for o in (counterparts.options if counterparts else ())
            if match.ref_module in o.modules
        ]
        fused = groups[0] if groups and matched else ()
        return list(dict.fromkeys(made if len(made) > 1 else [*fused, *matched, *made]))

    @cached_property
    def call(self) -> Call | None:
        """The reference's call that returned the right value."""
        layer, number, edge, _ = self.activation.tap
        return self.trace.calls[layer][number] if edge == "out" else None

    @cached_property
    def weights_differ(self) -> bool:
        """Whether the layer and its match both have weights, and not the same values."""
        matched, module_map = self.match.ref_module, self.modules
        both = self.layer.weights and module_map.held.get(matched or "")
        own = self.match.origin.tap.edge == "out" and matched is not None
        return bool(own and both and module_map.weights_differ(self.layer, matched))

    @property
    def is_input(self) -> bool:
        """Whether the reference has the right value before any of its weighted layers has run."""
        values = (self.activation, *self.before())
        return self.activation.tap.edge != END and not any(map(self.is_weighted, values))

    def is_weighted(self, value: Activation) -> bool:
        """Whether a layer with weights returned this tensor of the reference."""
        layer, _, edge, _ = value.tap
        return edge == "out" and bool(self.modules.held.get(layer))

    def entry(self) -> Array | None:
        """What the reference's layer made the right value from, laid out as that is."""
        value = self.call.main("in") if self.call else None
        if value is None and not self.modules.ref.weights:  # a dump, in which it is the one before
            value = next(iter(self.earlier(self.activation.size)), None)
        return self.turned(value) if value else None

    def reference_layers(self) -> list[Layer]:
        """The `ref_modules` and the layers inside them."""
        layers = self.modules.ref.by_path.values()
        return [
            each for module in self.ref_modules for each in layers if module in ancestors(each.path)
        ]

    def settings(self) -> dict[str, object]:
        return {k: v for layer in self.reference_layers()[::-1] for k, v in layer.settings.items()}

    def other_settings(self) -> list[str]:
        """Those that the layer and its match both state, and not alike."""
        match, layers = self.match, self.modules.ref.by_path
        if match.ref_module is None or match.origin.tap.edge != "out":
            return []
        return other_settings(layers[match.ref_module], self.layer)

    def before(self) -> list[Activation]:
        """The reference's tensors before the right value, the nearest first."""
        values = self.trace.activations[: self.activation.index]
        return [value for value in reversed(values) if value.tap.edge != END]

    def earlier(self, size: int) -> list[Activation]:
        return [value for value in self.before() if value.size == size][:NEARBY]

    def turned(self, value: Activation) -> Array | None:
        """A tensor of the reference, laid out as the candidate lays out the right value."""
        covers = self.match.links[0].alignment.covers_candidate
        return (
            self._laid_out(value.kept.get())
            if covers and value.shape == self.activation.shape
            else None
        )

    def terms(self) -> Iterator[tuple[Activation, Array]]:
        """The earlier tensors that the right value may be a sum of, laid out as that is."""
        fitting = [
            value for value in self.before() if broadcasts(value.shape, self.activation.shape)
        ]
        for value in fitting[:NEARBY] if self.match.links[0].alignment.covers_candidate else ():
            yield value, self._laid_out(np.broadcast_to(value.kept.get(), self.activation.shape))

    def _laid_out(self, array: Array) -> Array:
        return self.match.links[0].alignment.whole(array, self.match.shape)

    def identify(self, array: Array) -> Link | None:
        """Which of the reference's earlier tensors this one of the candidate is."""
        for value in self.earlier(array.size):
            for alignment in alignments(value.shape, array.shape):
                link = Link(value, alignment)
                if _glance(link, array) and link.error(array, self.masks).whole < self.close:
                    return link
        return None

    def paddings(self, length: int, rows: int | None = None) -> list[Array]:
        """Masks of shape (rows, length) that may mark the real positions of a padded batch."""
        found: dict[bytes, Array] = {}
        for mask in self._paddings(length):
            if rows in (None, len(mask)) and mask.any(axis=1).all() and not mask.all():
                found.setdefault(mask.tobytes(), mask)
            if len(found) == MAX_PADDINGS:
                break
        return list(found.values())

    def padded_rows(self) -> Array | None:
        """Which rows of the batch are padded, going by a mask among the inputs."""
        masks = (
            each
            for each in map(Tensor.values, self.inputs)
            if each.ndim == 2 and np.isin(each, (0, 1)).all()
        )
        return next((np.asarray(mask.min(axis=1) != mask.max(axis=1)) for mask in masks), None)

    def _paddings(self, length: int) -> Iterator[Array]:
        for given in map(Tensor.values, self.inputs):
            if given.shape[1:] == (length,) and np.isin(given, (0, 1)).all():
                yield from (given != 0, given == 0)
            elif given.ndim == 1 and given.dtype.kind in "iu":
                yield np.arange(length) < given[:, None]
        for index in sorted(self.masks, key=lambda index: abs(index - self.activation.index))[
            :NEARBY
        ]:
            if self.masks[index].ndim == 3 and length in self.masks[index].shape[:2]:
                rows = np.asarray(self.masks[index].any(axis=2))
                yield rows if rows.shape[1] == length else rows.T


def other_settings(reference: Layer, candidate: Layer) -> list[str]:
    ref = reference.settings
    return [
        f"its {name} is {value!r}, and the reference's {ref[name]!r}"
        for name, value in candidate.settings.items()
        if type(ref.get(name)) is type(value) and ref[name] != value and name != "name"
    ]


def broadcasts(shape: tuple[int, ...], whole: tuple[int, ...]) -> bool:
    return len(shape) <= len(whole) and all(a in (1, b) for a, b in zip(shape[::-1], whole[::-1]))


def _glance(link: Link, array: Array) -> bool:
    """Whether a good part of a few elements agree, since some may be padding."""
    step = slice(None, None, max(1, array.size // 61) | 1)
    ref, cand = link.ref().flat[step], link.alignment.of_cand(array).flat[step]
    return bool(np.isclose(ref, cand, rtol=1e-2).mean() > 0.25)


def place_of(value: Activation) -> str:
    layer, _, edge, _ = value.tap
    return f"the {'input' if edge == 'in' else 'output'} of {layer or 'the model'}"
