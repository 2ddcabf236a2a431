"""Tries other inputs than the given one, and bisects the smallest on which the sides differ."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import filterfalse

from ..backends.protocol import Capability
from ..errors import UsageError
from ..inputs.clues import Clues, clues_from
from ..inputs.fields import IDS, MASKS, Given
from ..inputs.literals import as_arguments
from ..inputs.plan import beyond_reach, paddable, plan
from ..inputs.shrinking import Shrinker
from ..inputs.variations import Variation
from ..phrases import count, listed
from ..progress import Progress
from ..results import Check, Tried
from ..sides.recordings.scopes import off_the_record
from ..sides.runs import OverBudget
from ..sides.sameness import sameness
from ..sides.side import Side, leaving_no_trace
from ..verdict.causes import RANDOM
from ..verdict.gaps import Gap, GapKind
from .attempts import GIVEN, NAME, Attempts
from .bisect import bisect
from .compare import Criteria
from .end_to_end import end_to_end
from .unreached import settings_differ

LESS_MEMORY = "free some, or start from a smaller input"


def probe(
    reference: Side,
    candidate: Side,
    criteria: Criteria,
    budget: int,
    wanted: Callable[[Variation], bool] = bool,
) -> Check:
    """`wanted` may rule out a variation, such as a size that a side declares it does not take."""
    given = Given.of(reference.inputs, criteria.mask)
    given.require_some()
    if reference.can & (Capability.KEEP | Capability.REPLAY):
        first = end_to_end(NAME, NAME, reference, candidate, criteria)
        if Capability.REPLAY in reference.can or not first.ok:
            return replace(first, _unjudged=(Gap(GapKind.RECORDING), *first._unjudged))
    elif Capability.RERUN not in reference.can & candidate.can:
        raise UsageError("a dump of tensors holds one input, so it cannot be probed; use bisect")
    search = _Search(Attempts(reference, candidate, criteria, given, budget))
    with off_the_record(), leaving_no_trace(reference, candidate), suppress(OverBudget):
        search.run(wanted)
    if search.attempts[None].outcome == "agrees" and search.shrinker is None:
        return _passed(search, budget)
    return _placed(search.attempts, *search.smallest())


class _Search:
    """What it has found is there to read, wherever the budget stopped it."""

    def __init__(self, attempts: Attempts) -> None:
        self.attempts = attempts
        self.clues: Clues | None = None
        self.untried: list[Variation] = []
        self.shrinker: Shrinker | None = None

    def run(self, wanted: Callable[[Variation], bool]) -> None:
        attempts, given = self.attempts, self.attempts.given
        first = attempts[None]
        random = first.check is not None and any(row.cause in RANDOM for row in first.check.rows)
        if random or first.outcome not in ("agrees", "differs"):
            return
        attempts.allow()
        self.clues = clues_from(*attempts.sides, given)
        attempts.maker = replace(attempts.maker, vocabularies=self.clues.vocabularies)
        self.untried = list(filter(wanted, plan(given, self.clues)))
        agrees = first.outcome == "agrees"
        failing = self._first_that_differs() if agrees else Variation(max(given.rows, 1))
        if failing and (agrees or attempts.differs(failing)):
            self.shrinker = Shrinker(failing, given, self.clues, attempts.differs)
            self.shrinker.run()

    def _first_that_differs(self) -> Variation | None:
        with Progress("probing", len(self.untried), logs=True) as bar:
            while self.untried and self.attempts.alive:
                bar.advance(note=str(self.untried[0]))
                if self.attempts.differs(self.untried[0]):
                    return self.untried[0]
                self.untried = list(filterfalse(self._is_hopeless, self.untried[1:]))
        return None

    def _is_hopeless(self, variation: Variation) -> bool:
        """The reference takes neither one more along this axis, nor twice as many."""
        if len(variation.sizes) != 1:
            return False
        axis, made = variation.sizes[0][0], self.attempts.made
        tried = (made.get(Variation().resized(axis, n)) for n in (axis.size + 1, 2 * axis.size))
        return all(each and each.outcome == "refused" for each in tried)

    def smallest(self) -> tuple[Variation | None, str]:
        """With what about it shows the fault. The given input is kept unless a length does."""
        shrinker, first = self.shrinker, self.attempts[None]
        if shrinker is None or (first.outcome != "agrees" and not shrinker.boundary):
            return None, f"differs on {GIVEN}" * (first.outcome == "differs")
        found, boundary = shrinker.smallest, shrinker.boundary
        rest = replace(found, sizes=(), why="") if boundary else found
        if not boundary:
            return found, f"differs with {found}"
        return found, boundary + f", with {rest}" * (rest != Variation())


def _tried(attempts: Attempts) -> tuple[Tried, ...]:
    tried = []
    for variation, attempt in attempts.made.items():
        length, unit = (variation and variation.only_length()) or (None, "")
        tried.append(Tried(str(variation or GIVEN), attempt.outcome, attempt.why, length, unit))
    return tuple(tried)


def _placed(attempts: Attempts, variation: Variation | None, trigger: str) -> Check:
    attempt, inputs = attempts[variation], attempts.inputs(variation)
    if attempt.outcome == "out of memory" or attempt.check is None:
        raise UsageError(f"{attempt.why} ran out of memory on {GIVEN}; {LESS_MEMORY}")
    reference, candidate = (side.given(inputs) for side in attempts.unlimited)
    check = attempt.check
    if Capability.KEEP not in reference.can:
        inside = bisect(reference, candidate, replace(attempts.criteria, mask=attempt.mask), None)
        check = check if inside.ok else inside
    mask = None if isinstance(attempt.mask, dict) and not attempt.mask else attempt.mask
    return replace(
        check,
        name=NAME,
        kind=NAME,
        trigger=trigger,
        tried=_tried(attempts),
        inputs=inputs.as_given(),
        mask=mask,
        keep=as_arguments(inputs, mask) if variation else "",
    )


def _passed(search: _Search, budget: int) -> Check:
    attempts = search.attempts
    agreeing = ((v, a.check) for v, a in attempts.made.items() if a.outcome == "agrees")
    checks = [
        (str(variation or GIVEN), check) for variation, check in agreeing if check is not None
    ]
    closest = (replace(max(c.rows, key=lambda row: row.used or 0), path=n) for n, c in checks)
    first = checks[0][1]
    gaps = [*_limits(search, budget), *settings_differ(*attempts.sides), *_of_every_input(checks)]
    return replace(
        first,
        kind=NAME,
        rows=tuple(replace(row, masked=0) for row in closest),
        tried=_tried(attempts),
        notes=(*first.notes, *sameness(*attempts.sides)),
        _unjudged=(*gaps, *_unpassed(search), *_unpadded(attempts.given)),
        _longest=_longest(attempts),
    )


def _of_every_input(checks: list[tuple[str, Check]]) -> list[Gap]:
    """The first input's gaps, but that outputs are blank only if they are on every input."""
    blank = Gap(GapKind.BLANK)
    always = all(blank in check._unjudged for _, check in checks)
    return [gap for gap in checks[0][1]._unjudged if always or gap != blank]


def _longest(attempts: Attempts) -> int:
    agreeing = (v for v, attempt in attempts.made.items() if v and attempt.outcome == "agrees")
    sizes = (size for each in agreeing for axis, size in each.sizes if axis.main.role in IDS)
    return max(sizes, default=0)


def _limits(search: _Search, budget: int) -> Iterator[Gap]:
    outcomes = {v: attempt.outcome for v, attempt in search.attempts.made.items() if v}
    if short := [v for v, outcome in outcomes.items() if outcome == "out of memory"]:
        yield Gap(GapKind.MEMORY, facts=(str(short[0]),))
    elif search.untried or not outcomes:
        left = count(len(search.untried), "input") if search.untried else "every other input"
        yield Gap(GapKind.BUDGET, facts=(count(budget, "run"), left))
    elif "agrees" not in outcomes.values():
        yield Gap(GapKind.REFUSED)


def _unpassed(search: _Search) -> Iterator[Gap]:
    if search.clues and (windows := beyond_reach(search.attempts.given, search.clues)):
        yield Gap(GapKind.WINDOW, facts=(listed(windows),))


def _unpadded(given: Given) -> Iterator[Gap]:
    axes = paddable(given)
    if axes and not any(axis.having(*MASKS) or given.lengths_of(axis) for axis in axes):
        padded = "only ids were padded; add attention_mask to try that too"
        yield Gap(GapKind.NO_MASK, facts=(padded,))
    elif not axes and given.having("waveform"):
        yield Gap(GapKind.NO_MASK, facts=("nothing was padded",))
