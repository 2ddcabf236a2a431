"""Other ways to read a tensor, as entries of their own: a block of it, another order, a sum."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np

from ..core.names import normal
from ..formats.checkpoint import Entry
from ..formats.dtypes import Array, decode, encode, upcast_dtype

Cut = tuple[int, tuple[int, ...]]
"""An axis, and the lengths of the blocks along it."""


def orders(ndim: int) -> list[tuple[int, ...]]:
    """The orders of axes that frameworks disagree by, the plain one first.

    Each moves a kernel's channels and keeps its spatial axes in order; swapping those is a fault.
    """
    axes = tuple(range(ndim))
    if ndim < 2:
        return [axes]
    first, last = axes[:2], axes[-2:]
    moves = [axes, axes[2:] + first[::-1], last[::-1] + axes[:-2], axes[2:] + first]
    return list(dict.fromkeys([*moves, last + axes[:-2], first[::-1] + axes[2:]]))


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
    """How a fused tensor might divide into blocks whose lengths the other side has."""
    for axis in sorted({0, len(shape) - 1} if shape else ()):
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


def norm_like(gain_shape: Sequence[int], direction: Array) -> Array:
    """The norm of `direction` over the axes that a weight norm's gain does not keep."""
    axes = tuple(i for i in range(direction.ndim) if not gain_shape or gain_shape[i] == 1)
    squares = np.square(direction, dtype=np.float64).sum(axes, keepdims=True)
    return np.asarray(np.sqrt(squares).reshape(gain_shape))


def fold_weight_norm(gain: Array, direction: Array) -> Array:
    return np.asarray(direction * (gain / norm_like(gain.shape, direction)))


def combinations(entries: list[Entry]) -> list[tuple[Entry, str, tuple[Entry, Entry]]]:
    """Two weights that another model may hold as one: that one, how it is made, and the two."""
    by_name = {normal(entry.name): entry for entry in entries}
    found = []
    for name, first in by_name.items():
        second = by_name.get(name[:-2] + "_v")
        if name.endswith("_g") and second and _is_gain(first.shape, second.shape):
            found.append((_combined(first, second, name[:-2]), "weight norm", (first, second)))
        second = by_name.get(name.replace("bias_ih", "bias_hh"))
        if "bias_ih" in name and second and second.shape == first.shape:
            found.append((_combined(first, second, None), "summed", (first, second)))
    return found


def _is_gain(gain: tuple[int, ...], direction: tuple[int, ...]) -> bool:
    return len(gain) in (0, len(direction)) and all(n in (1, m) for n, m in zip(gain, direction))


def _combined(first: Entry, second: Entry, folded: str | None) -> Entry:
    dtype = upcast_dtype(second.dtype)

    def load() -> Array:
        a, b = (decode(entry.load(), entry.dtype) for entry in (first, second))
        return encode(fold_weight_norm(a, b) if folded else a + b, dtype)

    if folded:
        return Entry(folded, second.shape, dtype, load)
    return Entry(first.name, first.shape, dtype, load, part=f" + {second.name}")
