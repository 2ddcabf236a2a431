"""The map between the weights of two live models, which transfer, weights and gradients share."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from ..backends.layout import Slot, Unit, loose
from ..backends.protocol import Model
from ..core.modules import Weight
from ..core.names import same_names
from ..core.tensors import Array
from . import links as op
from .by_value import nearest
from .graph import Graph
from .links import Link, Piece, links_of, pieces_of
from .live import Live
from .matching import match
from .rules import Rules, Ruling, apply_rules
from .structure import Group, pair_units, split_off
from .transforms import FOLD

# Two models share a naming if this share of the smaller one's names match. A few matches prove
# nothing: "2.weight" is another layer once a Sequential gains a Dropout.
_SAME_NAMING = 0.9
LONG_TABLE = 30  # rows, beyond which blocks that are alike are printed once


@dataclass(repr=False)
class WeightMap(Mapping[str, tuple[str, ...]]):
    """From each weight of the target to those of the source that make it. Prints as a table."""

    source: Live
    target: Live
    links: dict[str, Link]
    groups: list[Group]
    ruling: Ruling
    notes: list[str] = field(default_factory=list)
    checked: str = ""
    """What running the result showed. Empty if it was not run."""
    made_by_the_model: set[str] = field(default_factory=set)
    """Weights of the target that proved right as they were, such as a table of sines."""

    def __getitem__(self, name: str) -> tuple[str, ...]:
        return tuple(weight.name for weight in self.links[name].sources)

    def __iter__(self) -> Iterator[str]:
        return (name for name in self.target.weights if name in self.links)

    def __len__(self) -> int:
        return len(self.links)

    def __repr__(self) -> str:
        rows: list[tuple[str, ...]] = [("target", "shape", "source", "layout", "paired by")]
        for name in self:
            link = self.links[name]
            rows.append(
                (name, str(link.target.shape), " + ".join(self[name]), link.layout, link.evidence)
            )
        rows = _alike_in_one(rows) if len(rows) > LONG_TABLE else rows
        widths = [max(map(len, column)) for column in zip(*rows)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join(lines + [f"note: {note}" for note in self.notes])

    @property
    def unpaired_sources(self) -> list[Weight]:
        used = {weight for link in self.links.values() for weight in link.sources}
        return _rest(self.source, used, self.ruling.dropped)

    @property
    def unpaired_targets(self) -> list[Weight]:
        return _rest(self.target, {link.target for link in self.links.values()}, self.ruling.kept)

    def carry_gradients(self, gradients: Mapping[str, Array]) -> dict[str, Array]:
        """The gradients that the target should have, given the source's, in the target's layout.

        Each of two biases that are summed has the gradient of the sum. A target is left out if a
        source's gradient is not given, or if no rearrangement relates the two: a rule's function,
        weight norm on one side, or a tie on one side.
        """
        carried = {}
        for name, link in self.links.items():
            if link.function or link.operations & {FOLD, op.DIRECTION, op.GAIN}:
                continue
            pieces = []
            for piece in link.pieces:
                given = [slot for slot in piece.sources if slot.weight.first_name in gradients]
                pieces += [Piece(piece.target, (slot,)) for slot in given[:1]]
            uses = {_uses(self.source, weight) for weight in link.sources}
            if len(pieces) == len(link.pieces) and uses == {_uses(self.target, link.target)}:
                carried[name] = replace(link, pieces=tuple(pieces)).build(
                    lambda source: np.asarray(gradients[self.source.weights[source].first_name])
                )
        return carried


def _uses(model: Live, weight: Weight) -> int:
    return sum(other.first_name == weight.first_name for other in model.weights.values())


def _rest(model: Live, used: set[Weight], ruled_out: set[str]) -> list[Weight]:
    storages = {weight.first_name for weight in used}
    weights = model.weights.values()
    return [w for w in weights if w.first_name not in storages and w.name not in ruled_out]


def pair_weights(reference: Model, candidate: Model, rules: Rules | None = None) -> WeightMap:
    """Pairs two models that should hold the same weights: values settle what structure cannot.

    The reference is the map's source. What has no match is left in `unpaired_sources` and
    `unpaired_targets`.
    """
    source, target = Live(reference, "reference"), Live(candidate, "candidate")
    found = build_map(source, target, rules, use_values=True)
    left = map(source.entry, found.unpaired_sources)
    rest = match(left, map(target.entry, found.unpaired_targets), unstack=False)
    pieces = []
    for pair in rest.pairs:
        if pair.left.shape == pair.right.shape and not pair.computed:
            one = Slot(source.weights[pair.left.name], pair.left.view, ", ".join(pair.how))
            other = Slot(target.weights[pair.right.name], pair.right.view)
            pieces.append((Piece(other, (one,)), "name" if pair.by_name else "value"))
    found.links.update(links_of(pieces))
    return found


def build_map(source: Live, target: Live, rules: Rules | None, *, use_values: bool) -> WeightMap:
    ruling = apply_rules(rules, source, target)
    pinned = {unit for group in ruling.pinned for side in group.sides for unit in side}
    ruled = {weight.name for link in ruling.links.values() for weight in link.sources}
    sources = _free(source, pinned, ruled | ruling.dropped)
    targets = _free(target, pinned, ruling.kept | set(ruling.links))
    named = _namesakes(source, target, sources, targets)
    taken = {unit for group in named for side in group.sides for unit in side}
    groups = pair_units(
        (Graph(source.units), Graph(target.units)),
        [unit for unit in sources if unit not in taken],
        [unit for unit in targets if unit not in taken],
        ruling.pinned + named,
        partial(_by_value, source, target) if use_values else None,
    )
    links = links_of(
        (piece, group.evidence)
        for group in groups
        if group.is_pair
        for piece in pieces_of(group.sources[0], group.targets[0])
        if piece.target.weight.name not in ruling.kept
    )
    return WeightMap(source, target, {**links, **ruling.links}, groups, ruling)


def _free(model: Live, pinned: set[Unit], ruled: set[str]) -> list[Unit]:
    """The units still to pair. Where a rule took a layer's kernel, the rest stand alone."""
    free = []
    for unit in model.units:
        if unit in pinned:
            continue
        if unit.main.weight.name not in ruled:
            free.append(unit)
        elif not unit.part:
            rest = dict.fromkeys(slot.weight for slot in unit.slots.values())
            free += [loose(unit.layer, weight) for weight in rest if weight.name not in ruled]
    return free


def _namesakes(source: Live, target: Live, sources: list[Unit], targets: list[Unit]) -> list[Group]:
    if source.model.backend.name != target.model.backend.name:
        return []
    # Automatic names, such as Keras's dense_3, count what else the process built before.
    left, right = ({f"{u.alias}.{u.kind}": u for u in side} for side in (sources, targets))
    if len(left) < len(sources) or len(right) < len(targets):
        return []
    names = same_names(
        *({n: unit.main.shape for n, unit in side.items()} for side in (left, right))
    )
    if len(names) < _SAME_NAMING * min(len(left), len(right)):
        return []
    pairs = ((left[a], right[b]) for a, b in names.items())
    return [Group([a], [b], "name") for a, b in pairs if a.signature == b.signature]


def _by_value(source: Live, target: Live, group: Group) -> list[Group] | None:
    left = (unit.main.view(source.values(unit.main.weight.name)) for unit in group.sources)
    right = (unit.main.view(target.values(unit.main.weight.name)) for unit in group.targets)
    # In an even group every unit must have a match, so the nearest is taken however far it is.
    found = nearest(left, right, only_close=not group.is_even)
    return split_off(
        group, [Group([group.sources[i]], [group.targets[j]], "value") for i, j in found]
    )


def _alike_in_one(rows: list[tuple[str, ...]]) -> list[tuple[str, ...]]:
    """With a `*` for a block's number, where target and source have the same one."""
    groups: dict[tuple[str, ...], list[tuple[str, ...]]] = {}
    for row in rows:
        found = re.search(r"(?<=[._])\d+(?=\.)", row[0])
        number = re.compile(rf"(?<=[._]){found[0] if found else '(?!)'}(?=\.)")
        sources = " + ".join(number.sub("*", name, 1) for name in row[2].split(" + "))
        groups.setdefault((number.sub("*", row[0], 1), row[1], sources, *row[3:]), []).append(row)
    return [
        (f"{key[0]} ({len(same)})", *key[1:]) if same[1:] else same[0]
        for key, same in groups.items()
    ]
