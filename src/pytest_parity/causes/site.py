"""What the two models say about a faulty place: layers, weights, and the reference's trace."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .. import frameworks
from ..frameworks.protocol import Layer, Weight
from ..numerics.tensors import Array
from ..numerics.trees import leaves
from ..tracing.alignment import alignments
from ..tracing.faults import Fault
from ..tracing.pairs import Link
from ..tracing.partners import ancestors
from ..tracing.reference import LiveReference
from ..tracing.search import Search
from ..tracing.trace import END, Call, Value

# How many of the reference's tensors before a fault may be what the candidate should have used.
NEARBY = 12
MAX_PADDINGS = 3


@dataclass(eq=False)
class Site:
    fault: Fault
    search: Search

    @property
    def layer(self) -> Layer:
        """The candidate's, whose own code made the wrong value."""
        return self.search.setting.cand_layers[self.fault.owner]

    @property
    def reordered(self) -> bool:
        """Whether the values are right, and only their order was shown to be wrong."""
        return self.fault.shown_at is not self.fault.pair and bool(self.fault.pair.plain)

    @property
    def value(self) -> Value:
        return self.fault.pair.links[0].value

    @cached_property
    def hosts(self) -> list[str]:
        """The reference's layers that made the right value."""
        pair = self.fault.pair
        origins = (link.value.origin for link in pair.plain or pair.links)
        made = [layer for layer, _, edge, _ in origins if edge == "out"]
        partner = [pair.partner] if pair.partner is not None and pair.sighting[2] == "out" else []
        partners = self.search.setting.partnering.by_layer.get(pair.sighting[0])
        groups = [
            o.hosts for o in (partners.options if partners else ()) if pair.partner in o.hosts
        ]
        fused = groups[0] if groups and partner else ()
        return list(dict.fromkeys(made if len(made) > 1 else [*fused, *partner, *made]))

    @cached_property
    def call(self) -> Call | None:
        """The reference's call that returned the right value."""
        layer, number, edge, _ = self.value.origin
        return self.search.setting.trace.calls[layer][number] if edge == "out" else None

    @cached_property
    def weights_differ(self) -> bool:
        """Whether the layer and its partner both have weights, and not the same values."""
        partner, partnering = self.fault.pair.partner, self.search.setting.partnering
        both = self.layer.weights and partnering.held.get(partner or "")
        own = self.fault.pair.birth.sighting[2] == "out" and partner is not None
        return bool(own and both and partnering.weights_differ(self.layer, partner))

    @property
    def is_input(self) -> bool:
        """Whether the reference has the right value before any of its weighted layers has run."""
        values = (self.value, *self.before())
        return self.value.origin[2] != END and not any(map(self.is_weighted, values))

    def is_weighted(self, value: Value) -> bool:
        """Whether a layer with weights returned this tensor of the reference."""
        layer, _, edge, _ = value.origin
        return edge == "out" and bool(self.search.setting.partnering.held.get(layer))

    def entry(self) -> Array | None:
        """What the reference's layer made the right value from, laid out as that is."""
        value = self.call.main("in") if self.call else None
        return self.turned(value) if value else None

    def reference_layers(self) -> list[Layer]:
        """The hosts and the layers inside them."""
        layers = self.search.setting.ref_layers.values()
        return [each for host in self.hosts for each in layers if host in ancestors(each.path)]

    def settings(self) -> dict[str, object]:
        return {k: v for layer in self.reference_layers()[::-1] for k, v in layer.settings.items()}

    def other_settings(self) -> list[str]:
        """Those that the layer and its partner both state, and not alike."""
        pair, layers = self.fault.pair, self.search.setting.ref_layers
        if pair.partner is None or pair.birth.sighting[2] != "out":
            return []
        ours, theirs = layers[pair.partner].settings, self.layer.settings
        return [
            f"its {name} is {value!r}, and the reference's {ours[name]!r}"
            for name, value in theirs.items()
            if type(ours.get(name)) is type(value) and ours[name] != value and name != "name"
        ]

    def read(self, weight: Weight) -> Array | None:
        """A weight of the reference. A recording has none, and must not gain them here."""
        reference = self.search.reference
        if type(reference) is not LiveReference:
            return None
        tensor, regime = reference.model.read(weight.name), self.search.regime
        # As it was in the traced run, where a 16-bit candidate's weights are rounded on both sides.
        rounded = regime.dtype if weight.name in regime.shared else None
        return (tensor.astype(rounded) if rounded else tensor).values()

    def before(self) -> list[Value]:
        """The reference's tensors before the right value, the nearest first."""
        values = self.search.setting.trace.values[: self.value.index]
        return [value for value in reversed(values) if value.origin[2] != END]

    def earlier(self, size: int) -> list[Value]:
        return [value for value in self.before() if value.size == size][:NEARBY]

    def turned(self, value: Value) -> Array | None:
        """A tensor of the reference, laid out as the candidate lays out the right value."""
        covers = self.fault.pair.links[0].alignment.covers_candidate
        return (
            self._laid_out(value.kept.get()) if covers and value.shape == self.value.shape else None
        )

    def terms(self) -> Iterator[tuple[Value, Array]]:
        """The earlier tensors that the right value may be a sum of, laid out as that is."""
        fitting = [value for value in self.before() if broadcasts(value.shape, self.value.shape)]
        for value in (
            fitting[:NEARBY] if self.fault.pair.links[0].alignment.covers_candidate else ()
        ):
            yield value, self._laid_out(np.broadcast_to(value.kept.get(), self.value.shape))

    def _laid_out(self, array: Array) -> Array:
        return self.fault.pair.links[0].alignment.whole(array, self.fault.pair.shape)

    def identify(self, array: Array) -> Link | None:
        """Which of the reference's earlier tensors this one of the candidate is."""
        setting = self.search.setting
        for value in self.earlier(array.size):
            for alignment in alignments(value.shape, array.shape):
                link = Link(value, alignment)
                if _glance(link, array) and link.error(array, setting.live).whole < setting.close:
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
        masks = (each for each in self._inputs() if each.ndim == 2 and np.isin(each, (0, 1)).all())
        return next((np.asarray(mask.min(axis=1) != mask.max(axis=1)) for mask in masks), None)

    def _inputs(self) -> Iterator[Array]:
        inputs = self.search.candidate.side.inputs
        for leaf in filter(frameworks.is_tensor, leaves((inputs.args, inputs.kwargs)).values()):
            yield frameworks.export(leaf).values()

    def _paddings(self, length: int) -> Iterator[Array]:
        for given in self._inputs():
            if given.shape[1:] == (length,) and np.isin(given, (0, 1)).all():
                yield from (given != 0, given == 0)
            elif given.ndim == 1 and given.dtype.kind in "iu":
                yield np.arange(length) < given[:, None]
        live = self.search.setting.live
        for index in sorted(live, key=lambda index: abs(index - self.value.index))[:NEARBY]:
            if live[index].ndim == 3 and length in live[index].shape[:2]:
                rows = np.asarray(live[index].any(axis=2))
                yield rows if rows.shape[1] == length else rows.T


def broadcasts(shape: tuple[int, ...], whole: tuple[int, ...]) -> bool:
    return len(shape) <= len(whole) and all(a in (1, b) for a, b in zip(shape[::-1], whole[::-1]))


def _glance(link: Link, array: Array) -> bool:
    """Whether a good part of a few elements agree, since some may be padding."""
    step = slice(None, None, max(1, array.size // 61) | 1)
    ours, theirs = link.ours().flat[step], link.alignment.theirs(array).flat[step]
    return bool(np.isclose(ours, theirs, rtol=1e-2).mean() > 0.25)


def place_of(value: Value) -> str:
    layer, _, edge, _ = value.origin
    return f"the {'input' if edge == 'in' else 'output'} of {layer or 'the model'}"
