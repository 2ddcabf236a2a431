"""Pairs what values cannot, as constants and changed tensors, by how the others were renamed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator

from ...core.layouts import conventional_orders
from ...core.names import affinity, layer_of, numbers, pattern, words
from ...formats.checkpoint import Entry
from .derived import Division, blocks, extent_of
from .pairs import ENDS, HEAD, Matching, aligned, leaf_of

_Keys = Callable[[Entry], list[Hashable]]
_Constants = dict[Entry, complex | None]  # the one value of each tensor that has only one


def by_company(matching: Matching) -> None:
    _cut_like_siblings(matching)
    renamings = _Renamings(matching)
    unmatched = matching.only_left + matching.only_right
    constants = {entry: _constant(entry) for entry in unmatched if entry.size}

    def value(entry: Entry) -> list[Hashable]:
        return [] if constants.get(entry) is None else [constants[entry]]

    _join(matching, renamings.expected_for, _whereabouts, constants)
    _join(matching, value, value, constants)


def _cut_like_siblings(matching: Matching) -> None:
    """A fused layer's bias divides as its weight does, though zeros cannot show it."""
    for end in ENDS:
        unmatched = matching.unmatched(end)
        paired = [pair.at(end) for pair in matching.pairs]
        for name, lengths in _block_lengths(paired + unmatched).items():
            for entry in list(unmatched):
                is_sibling = layer_of(entry.name) == layer_of(name) and not entry.part
                if is_sibling and entry.shape == (sum(lengths),):
                    unmatched.remove(entry)
                    unmatched += blocks(entry, Division(0, lengths))


def _block_lengths(entries: list[Entry]) -> dict[str, tuple[int, ...]]:
    """Of each tensor that was cut, by its name."""
    extents = defaultdict(list)
    for entry in entries:
        extent = extent_of(entry)
        if extent:
            extents[entry.name].append(extent)
    return {
        name: tuple(stop - start for start, stop in sorted(spans))
        for name, spans in extents.items()
    }


class _Renamings:
    """Where the pairs so far say that a layer went, and what a name became in other blocks."""

    def __init__(self, matching: Matching) -> None:
        self._layers = defaultdict(set)
        self._patterns = defaultdict(set)
        for pair in matching.pairs:
            self._layers[_layer_and_block(pair.left)].add(_layer_and_block(pair.right))
            if not pair.by_name:
                self._patterns[pattern(pair.left.name)].add(pattern(pair.right.name))

    def expected_for(self, left: Entry) -> list[Hashable]:
        """The `_whereabouts` that its match may have."""
        renamed = [(new, numbers(left.name)) for new in self._patterns[pattern(left.name)]]
        return [*self._layers[_layer_and_block(left)], *renamed]


def _whereabouts(entry: Entry) -> list[Hashable]:
    return [_layer_and_block(entry), (pattern(entry.name), numbers(entry.name))]


def _layer_and_block(entry: Entry) -> tuple[str, str]:
    """Without a block's axis, on which a kernel and its bias differ."""
    return layer_of(entry.name), entry.part.strip("[]:, ")


def _join(matching: Matching, wants: _Keys, offers: _Keys, constants: _Constants) -> None:
    """Pairs entries of one size that share a key, the likeliest first."""
    transposing = any("transposed" in pair.how for pair in matching.pairs)
    options = []
    for left, right in _sharing_a_key(matching, wants, offers):
        axes = _fitting_axes(left, right, transposing)
        if axes is not None:
            options.append((_likeness(left, right, constants), left, right, axes))
    used: set[Entry] = set()
    for _, left, right, axes in sorted(options, key=lambda option: option[0], reverse=True):
        if left not in used and right not in used:
            used |= {left, right}
            matching.add(aligned(left, right, axes), left, right)


def _sharing_a_key(
    matching: Matching, wants: _Keys, offers: _Keys
) -> Iterator[tuple[Entry, Entry]]:
    offered = defaultdict(list)
    for index, right in enumerate(matching.only_right):
        for key in offers(right):
            offered[right.size, key].append(index)
    for left in matching.only_left:
        indices = {index for key in wants(left) for index in offered[left.size, key]}
        for index in sorted(indices):
            yield left, matching.only_right[index]


def _likeness(left: Entry, right: Entry, constants: _Constants) -> tuple[bool, bool, bool, int]:
    return (
        leaf_of(left.name) == leaf_of(right.name),
        constants.get(left) is not None and constants.get(left) == constants.get(right),
        numbers(left.name) == numbers(right.name),
        affinity(words(left.name), words(right.name)),
    )


def _fitting_axes(left: Entry, right: Entry, transposing: bool) -> tuple[int, ...] | None:
    """Where other matrices were transposed, so was a square one, whose shape fits either way."""
    plain, *moved = conventional_orders(len(right.shape))
    for axes in [*moved, plain] if transposing else [plain, *moved]:
        if tuple(right.shape[axis] for axis in axes) == left.shape:
            return axes
    return None


def _constant(entry: Entry) -> complex | None:
    read = entry.spans()
    head = read(0, min(entry.size, HEAD))
    if (head == head[0]).all() and (read(0, entry.size) == head[0]).all():
        return complex(head[0])
    return None
