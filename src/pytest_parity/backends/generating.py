"""A short run of generation that two sides can go through alike, whatever their logits."""

from __future__ import annotations

from typing import NamedTuple, Sequence

import numpy as np

from ..core.tensors import Array

# The use's name, and its kinds of search. Recordings hold these.
GENERATE = "generate"
GREEDY, SAMPLING, BEAMS = "greedy", "sampling", "beams"
# From one favoured token's logit to the next: wide enough that rounding never swaps two, and
# uneven, so that no two beams add up to the same.
_GAPS = 0.1, 0.6
_HIGHEST, _OF_AN_END, _OF_THE_REST = 5.0, 60.0, -40.0
_GAP_AMONG_THE_REST = 1e-3


class Script(NamedTuple):
    """Stored data."""

    search: str
    steps: int
    favoured: Sequence[int]  # the tokens that it chooses among
    ends: Sequence[int] = ()  # the first is row 0's at step 0, the next is row 1's at step 1


def made_up_logits(script: Script, step: int, rows: int, width: int) -> Array:
    draws = np.random.RandomState(step)
    favoured = [token for token in script.favoured if token < width]
    logits = np.tile(_OF_THE_REST - _GAP_AMONG_THE_REST * np.arange(width), (rows, 1))
    for row in logits:
        row[draws.permutation(favoured)] = _HIGHEST - draws.uniform(*_GAPS, len(favoured)).cumsum()
    if step < min(rows, len(script.ends)) and script.ends[step] < width:
        logits[step, script.ends[step]] = _OF_AN_END
    return logits.astype("float32")
