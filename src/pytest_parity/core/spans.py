"""Cuts a tensor into pieces, so that work on it needs no whole copy."""

from __future__ import annotations

import math
from typing import Iterator, Tuple

import numpy as np

# Two blocks and their temporaries fit in a core's own cache, and a float32 sum keeps 6 digits.
BLOCK = 1 << 16
# What one thread, or one round of a GPU's kernels, takes at a time.
SPAN = 1 << 20

Span = Tuple[int, Tuple[slice, ...]]  # its first element's flat index, and its slices


def spans(shape: tuple[int, ...], most: int) -> Iterator[Span]:
    """Runs of at most `most` elements that can be sliced out, whatever the strides."""
    if math.prod(shape) <= most:
        yield 0, ()
        return
    axis = next(i for i in range(len(shape)) if math.prod(shape[i + 1 :]) <= most)
    length, width = shape[axis], math.prod(shape[axis + 1 :])
    step = most // width
    for number, outer in enumerate(np.ndindex(*shape[:axis])):
        above = [slice(i, i + 1) for i in outer]
        for first in range(0, length, step):
            yield (number * length + first) * width, (*above, slice(first, first + step))
