"""Goes through the planned inputs until the sides differ on one, and then shrinks that."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

from ...inputs.clues import Clues, clues_from
from ...inputs.fields import MASKS, Given
from ...inputs.plan import beyond_reach, paddable, plan
from ...inputs.shrinking import Shrinker
from ...inputs.variations import Variation
from ...phrases import count, listed
from ...progress import Progress
from ...sides.runs import OverBudget
from ...verdict.causes import RANDOM
from ...verdict.gaps import Gap
from ...verdict.kinds import GapKind
from .attempts import GIVEN, ProbeAttempts


class InputSearch:
    """What it has found is there to read, wherever the budget stopped it."""

    def __init__(self, attempts: ProbeAttempts) -> None:
        self.attempts, self.budget = attempts, int(attempts.budget)
        self.planned: list[Variation] = []
        self._untried: list[Variation] = []
        self._clues: Clues | None = None
        self._shrinker: Shrinker | None = None

    @property
    def agrees(self) -> bool:
        return self.attempts[None].outcome == "agrees" and self._shrinker is None

    def run(self, is_wanted: Callable[[Variation], bool]) -> None:
        attempts, given = self.attempts, self.attempts.given
        first = attempts[None]
        is_random = first.check is not None and any(row.cause in RANDOM for row in first.check.rows)
        if is_random or not first.was_judged:
            return
        with suppress(OverBudget):
            attempts.share_out_the_budget()
            self._clues = clues = clues_from(*attempts.sides, given)
            attempts.maker = replace(attempts.maker, vocabularies=clues.vocabularies)
            self.planned = list(filter(is_wanted, plan(given, clues)))
            self._untried = self.planned
            if failing := self._first_that_differs():
                self._shrinker = Shrinker(failing, given, clues, attempts.differs)
                self._shrinker.run()

    def run_past_differences(self) -> None:
        """Try the rest of the plan as well, which a mended port would be given."""
        self.attempts.budget = math.inf
        while self._untried and self.attempts.alive:
            self.attempts.differs(self._untried[0])
            self._move_on()

    def _first_that_differs(self) -> Variation | None:
        attempts = self.attempts
        if attempts[None].outcome == "differs":  # the same as a variation, so that it can shrink
            unchanged = Variation(max(attempts.given.rows, 1))
            return unchanged if attempts.differs(unchanged) else None
        with Progress("probing", len(self._untried), logs=True) as bar:
            while self._untried and attempts.alive:
                variation = self._untried[0]
                bar.advance(note=str(variation))
                if attempts.differs(variation):
                    return variation
                self._move_on()
        return None

    def _move_on(self) -> None:
        self._untried = [later for later in self._untried[1:] if not self._is_hopeless(later)]

    def _is_hopeless(self, variation: Variation) -> bool:
        """The reference takes neither one more along this axis, nor twice as many."""
        if len(variation.sizes) != 1:
            return False
        axis, _ = variation.sizes[0]
        longer = (Variation().resized(axis, size) for size in (axis.size + 1, 2 * axis.size))
        made = self.attempts.made
        return all(tried in made and made[tried].outcome == "refused" for tried in longer)

    def smallest(self) -> tuple[Variation | None, str]:
        """With what about it shows the fault. The given input is kept unless a length does."""
        shrinker, first = self._shrinker, self.attempts[None]
        if shrinker is None or (first.outcome != "agrees" and not shrinker.boundary):
            return None, f"differs on {GIVEN}" if first.outcome == "differs" else ""
        smallest = shrinker.smallest
        if not shrinker.boundary:
            return smallest, f"differs with {smallest}"
        but_for_its_length = replace(smallest, sizes=(), why="")
        if but_for_its_length == Variation():
            return smallest, shrinker.boundary
        return smallest, f"{shrinker.boundary}, with {but_for_its_length}"

    def gaps(self) -> list[Gap]:
        """What the inputs that were tried do not reach."""
        gaps = [*self._cut_short()]
        if self._clues and (windows := beyond_reach(self.attempts.given, self._clues)):
            gaps.append(Gap(GapKind.WINDOW, facts=(listed(windows),)))
        return [*gaps, *_unpadded(self.attempts.given)]

    def _cut_short(self) -> Iterator[Gap]:
        others = [attempt for variation, attempt in self.attempts.made.items() if variation]
        too_much = [attempt for attempt in others if attempt.outcome == "out of memory"]
        if too_much:
            yield Gap(GapKind.MEMORY, facts=(too_much[0].tried.input,))
        elif self._untried or not others:
            left = count(len(self._untried), "input") if self._untried else "every other input"
            yield Gap(GapKind.BUDGET, facts=(count(self.budget, "run"), left))
        elif not any(attempt.was_judged for attempt in others):
            yield Gap(GapKind.REFUSED)


def _unpadded(given: Given) -> Iterator[Gap]:
    axes = paddable(given)
    if axes and not any(axis.having(*MASKS) or given.lengths_of(axis) for axis in axes):
        padded = "only ids were padded; add attention_mask to try that too"
        yield Gap(GapKind.NO_MASK, facts=(padded,))
    elif not axes and given.having("waveform"):
        yield Gap(GapKind.NO_MASK, facts=("nothing was padded",))
