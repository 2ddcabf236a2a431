"""Matches the tensors of two checkpoints: by name, then by value, then by the company they keep."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from ..core.layouts import conventional_orders
from ..core.names import affinity, layer_of, normal, numbers, pattern, same_names, words
from ..formats.checkpoint import Checkpoint, Entry
from . import views
from .by_value import aligned, by_value
from .measures import measure
from .pairs import Matching, Pair
from .transforms import combinable
from .views import unstacked


def match(
    left: Iterable[Entry],
    right: Iterable[Entry],
    *,
    unstack: bool = True,
    known: Sequence[Pair] = (),
) -> Matching:
    """Pairs come in the order of `left`. With `unstack`, they may name a tensor's slices."""
    matching = Matching([*known], list(left), list(right))
    lefts = (*(pair.left for pair in known), *matching.only_left)
    order = {entry.name: index for index, entry in enumerate(lefts)}
    reshaped = _by_name(matching)
    _tied(matching, copies=False)
    _combined(matching, by_name=True)
    _by_value(matching)
    if unstack and (stacks := _unstack(matching)):
        order |= {e.name: order.get(whole.name, -1) for whole in stacks for e in stacks[whole]}
        _by_value(matching)
    _combined(matching, by_name=False)
    for a, b in reshaped:
        if a in matching.only_left and b in matching.only_right:
            _add(matching, Pair(a, b, by_name=True), a, b)
    _cut_like_siblings(matching)
    _by_company(matching)
    _tied(matching, copies=True)
    named = {(a.name, b.name) for a, b in reshaped}
    matching.pairs = [
        replace(pair, by_name=True) if (pair.left.name, pair.right.name) in named else pair
        for pair in sorted(matching.pairs, key=lambda pair: order.get(pair.left.name, -1))
    ]
    return matching


def match_checkpoints(
    left: Checkpoint, right: Checkpoint, without: Container[Entry] = ()
) -> Matching:
    """A format that fixes its tensors' names says first which of the other side's each is."""
    named = _by_format(left, right) or [(a, b) for b, a in _by_format(right, left)]
    pairs = [
        Pair(a, b, ("renamed",), True) for a, b in named if a not in without and b not in without
    ]
    taken = {entry for pair in pairs for entry in (pair.left, pair.right)}
    rests = (
        [e for e in side.entries.values() if e not in taken and e not in without]
        for side in (left, right)
    )
    return match(*rests, known=pairs)


def _by_format(other: Checkpoint, fixed: Checkpoint) -> list[tuple[Entry, Entry]]:
    if other.naming or not fixed.naming:
        return []
    namesakes = defaultdict(list)
    for entry in other.entries.values():
        if own := fixed.entries.get(fixed.naming(entry.name) or ""):
            namesakes[own].append(entry)
    pairs = [(entries[0], own) for own, entries in namesakes.items() if len(entries) == 1]
    # Where the converter transposes, only its values show the layout of a square matrix.
    transposes = any(a.shape == b.shape[::-1] != b.shape for a, b in pairs)
    return [(a, b) for a, b in pairs if a.shape == b.shape and not (transposes and a.shape[1:])]


def _add(matching: Matching, pair: Pair, *used: Entry) -> None:
    matching.pairs.append(pair)
    for rest in (matching.only_left, matching.only_right):
        rest[:] = [entry for entry in rest if entry not in used]


def _by_name(matching: Matching) -> list[tuple[Entry, Entry]]:
    """Returns the namesakes whose shapes differ, which their values may yet explain."""
    left = {entry.name: entry for entry in matching.only_left}
    right = {entry.name: entry for entry in matching.only_right}
    names = same_names(*({name: e.shape for name, e in side.items()} for side in (left, right)))
    reshaped = []
    for these, those in names.items():
        if left[these].shape == right[those].shape:
            matching.pairs.append(Pair(left.pop(these), right.pop(those), by_name=True))
        else:
            reshaped.append((left[these], right[those]))
    matching.only_left, matching.only_right = list(left.values()), list(right.values())
    return reshaped


def _by_value(matching: Matching) -> None:
    found = by_value(matching.only_left, matching.only_right)
    matching.pairs += found.pairs
    matching.only_left, matching.only_right = found.only_left, found.only_right


def _unstack(matching: Matching) -> dict[Entry, list[Entry]]:
    """Puts slices in the place of each stacked tensor, and returns them."""
    left, right = matching.only_left, matching.only_right
    stacks = unstacked(left, right) | unstacked(right, left)
    for rest in (left, right):
        rest[:] = [part for entry in rest for part in stacks.get(entry, [entry])]
    return stacks


def _tied(matching: Matching, *, copies: bool) -> None:
    """A tied weight is often saved once, so its second name stands on one side only."""
    for side, rest in (("left", matching.only_left), ("right", matching.only_right)):
        for entry in list(rest):
            if entry.part:
                continue
            for pair in matching.pairs:
                other = getattr(pair, side)
                if other.shape != entry.shape or other.part or "transposed" in pair.how:
                    continue
                shared = entry.storage is not None and entry.storage == other.storage
                if shared or (copies and len(entry.shape) == 2 and _same_matrix(entry, other)):
                    ends = (entry, pair.right) if side == "left" else (pair.left, entry)
                    # A live model lists both names of a tie, so one may yet find its own match.
                    if copies or not _has_shape(matching, entry, side):
                        matching.pairs.append(Pair(*ends, ("tied",)))
                        rest.remove(entry)
                    break


def _has_shape(matching: Matching, entry: Entry, side: str) -> bool:
    others = matching.only_right if side == "left" else matching.only_left
    return any(other.size == entry.size for other in others)


def _same_matrix(one: Entry, other: Entry) -> bool:
    head = one.spans()(0, min(one.size, 64))
    varied = bool((head != head[:1]).any())
    return (
        varied and np.array_equal(head, other.spans()(0, len(head))) and measure(one, other).equal
    )


def _combined(matching: Matching, *, by_name: bool) -> None:
    """Pairs a weight with two that the other side keeps apart."""
    for flipped in (False, True):
        these, those = (matching.only_left, matching.only_right)[:: -1 if flipped else 1]
        made = {views.combined(how, a, b): (how, (a, b)) for how, a, b in combinable(these)}
        if not made:
            continue
        sides = (list(made), list(those))[:: -1 if flipped else 1]
        found = Matching([], sides[0], sides[1])
        if by_name:
            _by_name(found)
        else:
            found = by_value(*sides)
        for pair in found.pairs:
            labels = (pair.left.label, pair.right.label)[:: -1 if flipped else 1]
            whole = next((entry for entry in made if entry.label == labels[0]), None)
            counterpart = next((entry for entry in those if entry.label == labels[1]), None)
            if whole and counterpart and not (by_name and whole.part):
                how, parts = made[whole]
                _add(matching, replace(pair, how=(*pair.how, how)), counterpart, *parts)


def _cut_like_siblings(matching: Matching) -> None:
    """A fused layer's bias divides as its weight does, though zeros cannot show it."""
    for side, rest in (("left", matching.only_left), ("right", matching.only_right)):
        lengths = defaultdict(list)
        for entry in [*(getattr(pair, side) for pair in matching.pairs), *rest]:
            if extent := views.extent_of(entry):
                lengths[entry.name].append(extent)
        for name, spans in lengths.items():
            parts = tuple(stop - start for start, stop in sorted(spans))
            for entry in list(rest):
                sibling = layer_of(entry.name) == layer_of(name) and not entry.part
                if sibling and entry.shape == (sum(parts),):
                    rest.remove(entry)
                    rest += views.blocks(entry, (0, parts))


def _by_company(matching: Matching) -> None:
    """Pairs what values cannot (constants, and what has changed) by how the rest were renamed."""
    places, patterns = defaultdict(set), defaultdict(set)
    for pair in matching.pairs:
        places[_place(pair.left)].add(_place(pair.right))
        if not pair.by_name:
            patterns[pattern(pair.left.name)].add(pattern(pair.right.name))
    constants = {e: _constant(e) for e in matching.only_left + matching.only_right if e.size}

    def renamings(entry: Entry) -> list[Hashable]:
        numbered = ((each, numbers(entry.name)) for each in patterns[pattern(entry.name)])
        return [*places[_place(entry)], *numbered]

    def names(entry: Entry) -> list[Hashable]:
        return [_place(entry), (pattern(entry.name), numbers(entry.name))]

    def constant(entry: Entry) -> list[Hashable]:
        return [] if constants.get(entry) is None else [constants[entry]]

    _join(matching, renamings, names, constants)
    _join(matching, constant, constant, constants)


def _join(
    matching: Matching,
    wants: Callable[[Entry], list[Hashable]],
    offers: Callable[[Entry], list[Hashable]],
    constants: dict[Entry, complex | None],
) -> None:
    """Pairs entries of one size that share a key, the likeliest first."""
    transposing = any("transposed" in pair.how for pair in matching.pairs)
    offered = defaultdict(list)
    for b in matching.only_right:
        for key in offers(b):
            offered[b.size, key].append(b)
    place = {entry: index for index, entry in enumerate(matching.only_right)}
    options = []
    for a in matching.only_left:
        for b in sorted(
            {b for key in wants(a) for b in offered[a.size, key]}, key=place.__getitem__
        ):
            if (axes := _axes(a, b, transposing)) is not None:
                likeness = (
                    normal(a.name).rpartition(".")[2] == normal(b.name).rpartition(".")[2],
                    constants.get(a) is not None and constants.get(a) == constants.get(b),
                    numbers(a.name) == numbers(b.name),
                    affinity(words(a.name), words(b.name)),
                )
                options.append((likeness, a, b, axes))
    used: set[Entry] = set()
    for _, a, b, axes in sorted(options, key=lambda option: option[0], reverse=True):
        if a not in used and b not in used:
            used |= {a, b}
            _add(matching, aligned(a, b, axes), a, b)


def _place(entry: Entry) -> tuple[str, str]:
    return layer_of(entry.name), entry.part.strip("[]:, ")


def _axes(left: Entry, right: Entry, transposing: bool) -> tuple[int, ...] | None:
    orders = conventional_orders(len(right.shape))
    for axes in orders[1:] + orders[:1] if transposing else orders:
        if tuple(right.shape[axis] for axis in axes) == left.shape:
            return axes
    return None


def _constant(entry: Entry) -> complex | None:
    read = entry.spans()
    head = read(0, min(entry.size, 64))
    constant = (head == head[0]).all() and (read(0, entry.size) == head[0]).all()
    return complex(head[0]) if constant else None
