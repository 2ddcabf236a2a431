"""Other ways to read a tensor, as entries of their own: a block of it, another order, a sum."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import accumulate, pairwise

from ..core.names import families, normal
from ..formats.checkpoint import Entry
from ..formats.dtypes import Array, encode, upcast_dtype
from .transforms import COMBINE, FOLD

Cut = tuple[int, tuple[int, ...]]
"""An axis, and the lengths of the blocks along it."""
# A slice may fuse several of the other side's weights: gate and up, or Q, K and V.
MAX_FUSED = 3


def permuted(entry: Entry, axes: tuple[int, ...], shape: tuple[int, ...]) -> Entry:
    if axes == tuple(sorted(axes)) and shape == entry.shape:
        return entry
    moved = _viewed(entry, lambda array: array.transpose(axes).reshape(shape))
    return replace(moved, shape=shape, base=entry)


def _viewed(entry: Entry, view: Callable[[Array], Array]) -> Entry:
    return replace(
        entry,
        load=lambda: view(entry.load()),
        load_span=None,
        view=lambda array: view(entry.view(array)),
    )


def cuts(shape: tuple[int, ...], lengths: set[int]) -> Iterator[Cut]:
    """How a fused tensor might divide into blocks whose lengths the other side has.

    In a stack of experts, the rows are the middle axis.
    """
    for axis in sorted({0, len(shape) - 1, int(len(shape) == 3)} if shape else ()):
        whole = shape[axis]
        for count in (2, 3, 4):  # gate and up; Q, K and V; an LSTM's gates
            if whole and whole % count == 0 and whole // count in lengths:
                yield axis, (whole // count,) * count
        for kv in sorted(lengths):  # grouped-query attention: Q is a multiple of K and of V
            if 0 < kv < whole - 2 * kv and whole % kv == 0 and whole - 2 * kv in lengths:
                yield axis, (whole - 2 * kv, kv, kv)


def block_indices(cut: Cut) -> list[tuple[slice, ...]]:
    axis, lengths = cut
    edges = pairwise(accumulate(lengths, initial=0))
    return [(*[slice(None)] * axis, slice(start, stop)) for start, stop in edges]


def blocks(entry: Entry, cut: Cut) -> list[Entry]:
    axis, lengths = cut

    def block(index: tuple[slice, ...], length: int) -> Entry:
        return replace(
            _viewed(entry, lambda array: array[index]),
            shape=(*entry.shape[:axis], length, *entry.shape[axis + 1 :]),
            storage=None,
            part=f"[{':, ' * axis}{index[-1].start}:{index[-1].stop}]",
        )

    return list(map(block, block_indices(cut), lengths))


def extent_of(entry: Entry) -> tuple[int, int] | None:
    """Where a block starts and stops in the tensor that it was cut from."""
    found = re.search(r"(\d+):(\d+)\]$", entry.part)
    return (int(found[1]), int(found[2])) if found else None


def combined(how: str, first: Entry, second: Entry) -> Entry:
    dtype = upcast_dtype(second.dtype)

    def load() -> Array:
        return encode(COMBINE[how](first.values(), second.values()), dtype)

    if how == FOLD:
        return Entry(normal(first.name)[:-2], second.shape, dtype, load)
    return Entry(first.name, first.shape, dtype, load, part=f" + {second.name}")


def unstacked(entries: list[Entry], others: list[Entry]) -> dict[Entry, list[Entry]]:
    """The slices of each tensor that has the size of a numbered family of the `others`."""
    sizes = {other.name: other.size for other in others if not other.part}
    shapes = {
        (len(family), len(family) * sizes[family[0]] * fused)
        for kinds in families(sizes)
        for family in kinds
        for fused in range(1, MAX_FUSED + 1)
    }
    return {
        entry: [_slice(entry, index) for index in range(entry.shape[0])]
        for entry in entries
        if len(entry.shape) > 1 and not entry.part and (entry.shape[0], entry.size) in shapes
    }


def _slice(entry: Entry, index: int) -> Entry:
    """Its name ends in its index, so the checks on numbered names see exchanged slices."""
    size, span = entry.size // entry.shape[0], entry.load_span
    part = replace(entry, name=f"{entry.name}.{index}", shape=entry.shape[1:], storage=None)
    if span is None:
        return replace(part, load=lambda: entry.load()[index])
    return replace(
        part,
        load=lambda: span(index * size, (index + 1) * size).reshape(part.shape),
        load_span=lambda start, stop: span(index * size + start, index * size + stop),
    )
