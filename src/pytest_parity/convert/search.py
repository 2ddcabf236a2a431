"""The search for choices under which the whole target matches the source."""

from __future__ import annotations

import heapq
import itertools
import logging
import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import suppress

from ..progress import Progress
from .attempt import Attempt, Choice, Key, Plan
from .likeness import UNLIKE
from .moves import Move, moves

logger = logging.getLogger(__name__)

# Runs, most of which end early: for one place that does not match, and for all.
RUNS_PER_GAP, MAX_RUNS = 340, 1500
RUNS_IF_PASSED = 80
# After so many at one place, `bisect` is asked whether a setting is at fault.
RUNS_BEFORE_SETTINGS = 60
# An error below this may be rounding, or a setting such as an epsilon, so it gets few runs.
FAINT, RUNS_IF_FAINT = 1e-3, 60
# In the queue, all as much as this rise in the logarithm of the error: a later round, a run spent,
# and a move that came no closer. It is closer if that falls by the last.
ROUND_COSTS, RUN_COSTS, SIDEWAYS, CLOSER = 0.25, 0.004, 1.0, 0.3


class _WrongSettingError(Exception):
    pass


def search(plan: Plan, has_a_wrong_setting: Callable[[], bool]) -> Attempt:
    """A whole run: one that agrees, or else the nearest that was found."""

    def allowance(before: int, after: int) -> Iterator[int]:
        yield from itertools.islice(runs, before)
        Attempt(plan, best.forced, excused, math.inf)  # which writes every weight
        if has_a_wrong_setting():
            raise _WrongSettingError
        yield from itertools.islice(runs, after)

    excused: dict[Hashable, bool] = {}
    tolerated: set[Hashable] = set()
    best, runs = Attempt(plan, {}, excused), iter(range(MAX_RUNS))
    total, shown = sum(map(len, plan.at_entry.values())), 0
    with Progress("converting", total, logs=True) as bar, suppress(_WrongSettingError):
        while not best.agrees and (gap := _gap(best, excused)) is not None:
            if (early := _earlier_gap(best, gap, {*excused, *tolerated})) is not None:
                better = _mended(best, early[0], excused, itertools.islice(runs, RUNS_IF_PASSED))
                if better.progress > best.progress:
                    best = better
                else:
                    tolerated.add(early[1])
                continue
            failing = best.checkpoints[gap]
            reached = min(len({each.part for each in best.decisions[: failing.decided]}), total)
            bar.advance(max(reached - shown, 0), failing.name)
            shown = max(reached, shown)
            logger.debug("the input of %s is off by %.1e", failing.name, failing.likeness.error)
            faint = failing.likeness.error < FAINT
            if faint and (whole := Attempt(plan, best.forced, excused, math.inf)).agrees:
                return whole
            allowed = allowance(
                *((0, RUNS_IF_FAINT) if faint else (RUNS_BEFORE_SETTINGS, RUNS_PER_GAP))
            )
            better = _mended(best, gap, excused, allowed)
            if better.progress <= best.progress:
                # The tensors may differ by design. If not, patching lets the search go on.
                whole = Attempt(plan, better.forced, excused, math.inf)
                if whole.agrees:
                    return whole
                excused[failing.kin] = True
                better = Attempt(plan, better.forced, excused)
            best = better
    return best if best.agrees else Attempt(plan, best.forced, excused, math.inf)


def _gap(attempt: Attempt, excused: Mapping[Hashable, bool]) -> int | None:
    """The first checkpoint since the last that matched."""
    numbered = [*enumerate(attempt.checkpoints)][::-1]
    failing = itertools.takewhile(lambda each: not each[1].matched, numbered)
    return min((n for n, each in failing if each.kin not in excused), default=None)


def _earlier_gap(attempt: Attempt, gap: int, done: set[Hashable]) -> tuple[int, Hashable] | None:
    """A failure with a match after it, which may have been on another branch."""
    start = 0
    for number, each in enumerate(attempt.checkpoints[:gap]):
        start = number + 1 if each.matched else start
        if each.sure and not each.matched and each.kin not in done:
            return start, each.kin
    return None


def _mended(
    start: Attempt, gap: int, excused: Mapping[Hashable, bool], allowed: Iterator[int]
) -> Attempt:
    """Best first: the first attempt that gets further, or else the closest."""
    failing = start.checkpoints[gap:]
    names = [
        c.name for c in failing[: next((n + 1 for n, c in enumerate(failing) if c.sure), None)]
    ]
    order, tried = itertools.count(), {_identity(start.forced)}
    # With its rank: an attempt, the moves from it that are left, and how many it has had.
    queue: list[tuple[float, int, float, Attempt, list[Move] | None, int]] = []
    heapq.heappush(queue, (0.0, next(order), _error(start, names), start, None, 0))
    closest, least = start, _error(start, names) - CLOSER
    while queue:
        _, _, rank, node, own, spent = heapq.heappop(queue)
        own = moves(node, min(gap, len(node.checkpoints))) if own is None else own
        if spent + 1 < len(own):
            wait = ROUND_COSTS * own[spent + 1].round + RUN_COSTS * spent
            heapq.heappush(queue, (rank + wait, next(order), rank, node, own, spent + 1))
        forced = {**node.forced, **own[spent].choices} if own else node.forced
        if _identity(forced) in tried:
            continue
        tried.add(_identity(forced))
        if next(allowed, None) is None:
            break
        attempt = Attempt(start.plan, forced, excused)
        error = _error(attempt, names)
        logger.debug("tried %s: %.1e", own[spent].choices, math.exp(error))
        fudged = _is_fudged(attempt, start)
        if fudged and failing[0].likeness.error < FAINT:
            continue  # a norm hides a factor, which then shrinks the share of a wrong epsilon
        if attempt.progress > start.progress:
            return _without_passengers(attempt, start, own[spent], excused)
        if attempt.progress < start.progress:
            continue
        if error < least and not fudged:
            closest, least = attempt, error
        # Two mistakes may hide each other, so a move that does no good is built on too, but late.
        gain = _error(node, names) - error
        rank += -gain if gain > CLOSER and not fudged else SIDEWAYS - min(gain, CLOSER)
        heapq.heappush(queue, (rank, next(order), rank, attempt, None, 0))
    return closest


def _is_fudged(attempt: Attempt, start: Attempt) -> bool:
    """A factor, a fold or a constant that only comes closer is making up for something else."""
    changed = (d for d in attempt.decisions if attempt.forced.get(d.key) != start.forced.get(d.key))
    return any(
        not d.option.rows or any(change.kind in ("scale", "fold") for change in d.choice.changes)
        for d in changed
    )


def _without_passengers(
    attempt: Attempt, start: Attempt, last: Move, excused: Mapping[Hashable, bool]
) -> Attempt:
    """A move on the way here may have done no good, and may do harm later."""
    for key, choice in attempt.forced.items():
        if key not in last.choices and start.forced.get(key) != choice:
            forced = {k: each for k, each in attempt.forced.items() if k != key}
            forced |= {key: start.forced[key]} if key in start.forced else {}
            other = Attempt(start.plan, forced, excused)
            attempt = other if other.progress >= attempt.progress else attempt
    return attempt


def _identity(forced: Mapping[Key, Choice]) -> frozenset[tuple[Key, Choice]]:
    return frozenset(forced.items())


def _error(attempt: Attempt, names: list[str]) -> float:
    """The mean logarithm of the errors at these checkpoints."""
    errors = {each.name: each.likeness.error for each in attempt.checkpoints}
    logs = (math.log(max(errors.get(name, UNLIKE), attempt.plan.limit)) for name in names)
    return sum(logs) / len(names)
