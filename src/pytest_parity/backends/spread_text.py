"""A decoder's logits for a few tokens that stand far apart, as if all between them were padding.

That shows what it does with a long text, for the cost of a short one. Each backend has its own way
to make a cache hold such a text.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from ..core.tensors import Array


class SpreadText(ABC):
    @property
    def bytes_per_position(self) -> int:
        """The memory that a run takes for each position, also where no token stands."""
        return 0

    @abstractmethod
    def logits(self, tokens: Array, positions: Array) -> Any:
        """Of one row of tokens, or its last states if it has no head.

        The positions rise, and a window is measured in them.
        """


def stretches(positions: Array) -> list[slice]:
    """The tokens that follow each other with no hole. Each stretch is one call of the model."""
    starts = [0, *(np.flatnonzero(np.diff(positions) > 1) + 1).tolist()]
    return [slice(start, stop) for start, stop in zip(starts, [*starts[1:], len(positions)])]


def mask_of(positions: Array) -> Array:
    """An attention mask of one row, which ends with the last token."""
    mask = np.zeros((1, positions[-1] + 1), np.int64)
    mask[0, positions] = 1
    return mask
