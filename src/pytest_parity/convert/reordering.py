"""An order of channels that a run showed, as the reshapes or slices that a script can spell."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from ..core.terms import Term, concatenate
from .shared_rows import Order

# An order that takes more slices than this is none that a port's code would make.
MAX_SLICES = 32


def reordered(term: Term, axis: int, order: Order) -> Term | None:
    """What `np.take(term, order, axis)` would give. None if the order has no short form."""
    before, after = term.shape[:axis], term.shape[axis + 1 :]
    grid = _as_a_grid(order)
    if grid:
        swapped = term.reshape(*before, *grid, *after).swapaxes(axis + 1, axis + 2)
        return swapped.reshape(term.shape)
    runs = list(_runs(order))
    if len(runs) > MAX_SLICES:
        return None
    earlier_axes = (slice(None),) * axis
    return concatenate([term[(*earlier_axes, run)] for run in runs], axis)


@lru_cache(maxsize=64)
def _as_a_grid(order: Order) -> tuple[int, int, int, int] | None:
    """Four lengths whose middle axes are swapped, as heads or the pixels of a patch are."""
    length = len(order)
    divisors = [n for n in range(1, length + 1) if length % n == 0]
    inner = next((place for place, channel in enumerate(order) if channel != place), length)
    if inner not in divisors:
        return None
    for first, second in itertools.product(divisors[1:], repeat=2):
        outer, rest = divmod(length, first * second * inner)
        if rest or order[inner] != second * inner:
            continue
        grid = outer, first, second, inner
        if np.array_equal(np.arange(length).reshape(grid).swapaxes(1, 2).ravel(), order):
            return grid
    return None


def _runs(order: Order) -> Iterator[slice]:
    """Of channels that go up in even steps."""
    start = 0
    while start < len(order):
        stop, step = start + 1, 1
        if stop < len(order) and order[stop] > order[start]:
            step = order[stop] - order[start]
        while stop < len(order) and order[stop] - order[stop - 1] == step:
            stop += 1
        yield slice(order[start], order[stop - 1] + 1, step if step > 1 else None)
        start = stop
