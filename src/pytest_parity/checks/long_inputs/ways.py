"""How a few tokens stand for a long input: by position ids, or by a cache with holes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ... import backends
from ...backends import conventions
from ...core.settings import Length
from ...core.store import budget_bytes
from ...core.tensors import Array
from ...inputs.plan import OFFSET
from ...inputs.shipped import ShippedModel
from ...sides.inputs import Inputs
from ...sides.side import Side
from ..compare import Criteria
from ..examining.examination import Examination
from ..examining.pair import computing_like
from .lengths import StatedLengths, is_a_distance

POSITION_IDS = "position_ids"
# Further on, float32's angles round by as much as a fault. Only a named length goes there.
FURTHEST = 1 << 17
# Past this length, that may hide a fault of 1%. So one this many times shorter is tried too.
COARSE_FROM, TIMES_SHORTER = 1 << 14, 8
# The tokens at each end of a text with a hole.
STRETCH = 8
_JUMPS = 2  # in a row of position ids
# A cache costs time by its size. One that no named length calls for has so many positions, which
# pass the usual windows, or else as many as fit in this share of the memory budget.
USUAL_CACHE, SHARE_IF_UNNAMED = 8200, 1 / 64


class Way(ABC):
    """A `length` is that of the text which the few tokens stand for."""

    name: str  # part of a label in recordings
    criteria: Criteria
    tokens: int  # in a row
    must_be_felt: bool  # a run shows nothing if the reference does not respond to a nudge

    def __init__(self, examination: Examination, stated: StatedLengths) -> None:
        self._examination, self._pair, self._stated = examination, examination.pair, stated

    @property
    def shortest(self) -> int:
        """A length at which real inputs have agreed, or else the first with a hole in it."""
        return max(self._examination.longest, self.tokens + STRETCH // 2)

    @abstractmethod
    def described(self, length: int) -> str: ...

    def unnamed_lengths(self) -> list[int]:
        """Those to try for what no setting names, such as the far rows of a table."""
        furthest = self._furthest()
        return [furthest // TIMES_SHORTER, furthest] if furthest > COARSE_FROM else [furthest]

    def _furthest(self) -> int:
        return min(self._stated.limit - OFFSET, FURTHEST)

    @abstractmethod
    def lengths_to_pass(self, named: Length) -> list[int]:
        """Those that together judge a setting. Empty if this way does not show it."""

    def bytes_for(self, length: int) -> int:
        return 0

    @abstractmethod
    def positions(self, length: int) -> Array: ...

    @abstractmethod
    def nudged(self, positions: Array) -> Array:
        """With some tokens one position further."""

    @abstractmethod
    def sides(self, positions: Array) -> tuple[Side, Side]: ...

    def _around_a_rope(self, named: Length) -> list[int]:
        """A port may begin to scale too early or too late, and by the wrong amount further on."""
        further = 2 * named.value
        if named.value + 1 < self._stated.limit - OFFSET:
            further = min(further, self._stated.limit - OFFSET)
        return [named.value, named.value + 1, further]


class ByPositionIds(Way):
    """The first input, with positions that jump. A window counts tokens, and so sees no jump."""

    name = "position ids"
    must_be_felt = True  # a model may take position ids, and count the tokens itself

    def __init__(self, examination: Examination, stated: StatedLengths, tokens: Array) -> None:
        super().__init__(examination, stated)
        self.criteria = examination.request.criteria
        self._rows, self.tokens = tokens.shape

    def described(self, length: int) -> str:
        return f"position ids up to {length - 1:,}"

    def lengths_to_pass(self, named: Length) -> list[int]:
        return [] if named.window else self._around_a_rope(named)

    def positions(self, length: int) -> Array:
        # A port may rightly measure its window in positions, so no jump crosses one.
        windows = [named.value - OFFSET for named in self._stated.unpassed if named.window]
        span = min([length, *windows])
        if "attention_mask" not in self._pair.first.inputs:
            span = self.tokens  # transformers would take a jump for the start of a packed text
        # In three stretches. A trained model is chaotic on tokens that have no neighbours.
        indices = np.arange(self.tokens)
        jumps_before = indices * (_JUMPS + 1) // self.tokens
        skipped = max(span - self.tokens, 0) * jumps_before // _JUMPS
        return np.asarray(length - max(span, self.tokens) + indices + skipped)

    def nudged(self, positions: Array) -> Array:
        return np.asarray(positions + np.arange(len(positions)) % 2)

    def sides(self, positions: Array) -> tuple[Side, Side]:
        return self._pair.given_also({POSITION_IDS: np.tile(positions, (self._rows, 1))}).sides


class ByCache(Way):
    """A few tokens at each end of a text, whose middle is hidden and was never run."""

    name = "cache"
    tokens = 2 * STRETCH
    must_be_felt = False  # a model with no rope has its window all the same

    def __init__(
        self, examination: Examination, stated: StatedLengths, tokens: Array, bytes_each: int
    ) -> None:
        super().__init__(examination, stated)
        self.criteria = replace(examination.request.criteria, mask=None)
        self._text, self._bytes_each = np.resize(tokens[0], self.tokens), bytes_each

    def described(self, length: int) -> str:
        return f"the ends of {length:,} tokens with the middle masked"

    def _furthest(self) -> int:
        affordable = int(budget_bytes() * SHARE_IF_UNNAMED / max(self._bytes_each, 1))
        # A replay may have another budget, and must ask for the length that was recorded.
        affordable = self._examination.archive.recall("longest cache", lambda: affordable)
        return min(super()._furthest(), max(affordable, USUAL_CACHE))

    def lengths_to_pass(self, named: Length) -> list[int]:
        if not named.window:
            return self._around_a_rope(named)
        if not is_a_distance(named):
            return []
        # The window's edge then moves across the first tokens, so an error of one shows.
        length = named.value + STRETCH // 2
        return [length + self._start_within(length)]

    def bytes_for(self, length: int) -> int:
        return length * self._bytes_each

    def positions(self, length: int) -> Array:
        start = min(self._start_within(length), length - self.tokens)
        return np.asarray(np.r_[start : start + STRETCH, length - STRETCH : length])

    def _start_within(self, length: int) -> int:
        """Past the length at which a rope changes. Libraries differ on a cache from before that."""
        return max((rope.value for rope in self._stated.ropes if rope.value < length), default=0)

    def nudged(self, positions: Array) -> Array:
        """With a hole in each stretch, since one token's response may be small by luck."""
        nudged = positions.copy()
        nudged[STRETCH // 2 :] += 1
        # Not all of those past a window's edge, which in a chunk see only each other.
        nudged[1 - STRETCH // 2 :] += 1
        return nudged

    def sides(self, positions: Array) -> tuple[Side, Side]:
        inputs = Inputs.of({"tokens": self._text, "positions": positions})
        reference, candidate = (
            _spreading(model, side, inputs)
            for model, side in zip(self._pair.models, self._pair.sides)
        )
        return reference, candidate


def _spreading(model: ShippedModel, known: Side, inputs: Inputs) -> Side:
    function = model.function(conventions.spread_logits)

    def call(native: Any, /, tokens: Any, positions: Any) -> Any:
        return function(native, tokens, positions)

    return computing_like(known, Side.calling(model.label, model.model, call, inputs))


def cache_costs(examination: Examination) -> dict[str, int | None]:
    """By each side's label, the bytes for one position. None if its cache cannot have holes."""
    return {model.label: model.bytes_per_position for model in examination.pair.models}


def ways_in(
    examination: Examination, stated: StatedLengths, costs: dict[str, int | None]
) -> Iterator[Way]:
    """Those that both sides offer, the cheaper first."""
    pair = examination.pair
    names = pair.inputs_by_role
    if "tokens" not in names or "target" in names:
        return
    tokens = backends.export(pair.first.inputs[names["tokens"]]).values().astype(np.int64)
    if tokens.ndim != 2:
        return
    if all(model.has_input(POSITION_IDS) for model in pair.models):
        yield ByPositionIds(examination, stated, tokens)
    if None not in costs.values():
        yield ByCache(examination, stated, tokens, max(filter(None, costs.values()), default=0))
