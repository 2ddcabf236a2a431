"""The search for picks under which the whole target matches the source."""

from __future__ import annotations

import heapq
import itertools
import logging
import math
from collections.abc import Callable, Container, Hashable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

from ..progress import Progress
from .attempt import Attempt, Waypoint
from .decisions import Key, Pick
from .likeness import UNLIKE
from .moves import Move, moves
from .plan import Plan

logger = logging.getLogger(__name__)

# Runs, most of which end early: for one place that does not match, and for all.
RUNS_PER_MISMATCH, MAX_RUNS = 340, 1500
# For a place that does not match, though a later one does.
RUNS_IF_PASSED = 80
# After so many at one place, `bisect` is asked whether a setting is at fault.
RUNS_BEFORE_SETTINGS = 60
# An error below this may be rounding, or a setting such as an epsilon, so it gets few runs.
FAINT, RUNS_IF_FAINT = 1e-3, 60
# After so many places in a row that nothing mended, the next likely follow from those.
MAX_UNMENDED, RUNS_IF_FOLLOWING = 2, 20

# The queue is in order of the logarithm of the error, and these count as a rise in that.
ROUND_COSTS = 0.25  # a move of a later round
RUN_COSTS = 0.004  # each run that an attempt's moves have had
SIDEWAYS = 1.0  # a move that came no closer
CLOSER = 0.3  # a move came closer if the logarithm fell by this much


class _WrongSettingError(Exception):
    pass


def search(plan: Plan, has_a_wrong_setting: Callable[[float], bool]) -> Attempt:
    """A whole run: one that agrees, or else the nearest that was found.

    `has_a_wrong_setting` is given the error at a place that the first moves have not mended.
    """
    return _Conversion(plan, has_a_wrong_setting).result()


class _Conversion:
    """Mends the first place that does not match, again and again."""

    def __init__(self, plan: Plan, has_a_wrong_setting: Callable[[float], bool]) -> None:
        self._plan, self._has_a_wrong_setting = plan, has_a_wrong_setting
        self._runs = iter(range(MAX_RUNS))
        # Patterns of waypoints that no move mended: those to patch, and those to pass by.
        self._excused: set[Hashable] = set()
        self._tolerated: set[Hashable] = set()
        self._unmended = 0  # mismatches in a row
        self._best = Attempt(plan, {}, self._excused)
        self._parts = sum(map(len, plan.at_entry.values()))
        self._parts_shown = 0

    def result(self) -> Attempt:
        with Progress("converting", self._parts, logs=True) as bar, suppress(_WrongSettingError):
            while not self._best.agrees:
                mismatch = _last_mismatch(self._best, self._excused)
                if mismatch is None:
                    break
                passed = _passed_mismatch(self._best, mismatch, self._excused | self._tolerated)
                if passed is not None:
                    self._mend_or_tolerate(*passed)
                else:
                    self._show(bar, self._best.waypoints[mismatch])
                    self._best = self._mended_or_excused(mismatch)
        return self._best if self._best.agrees else self._to_the_end(self._best)

    def _to_the_end(self, attempt: Attempt) -> Attempt:
        """With the same picks, past every mismatch, so that every weight is written."""
        return Attempt(self._plan, attempt.forced, self._excused, patience=math.inf)

    def _mend_or_tolerate(self, mismatch: int, pattern: Hashable) -> None:
        allowed = itertools.islice(self._runs, RUNS_IF_PASSED)
        better = _Mending(self._best, mismatch, self._excused).best_of(allowed)
        if better.progress > self._best.progress:
            self._best = better
        else:
            self._tolerated.add(pattern)

    def _mended_or_excused(self, mismatch: int) -> Attempt:
        failing = self._best.waypoints[mismatch]
        if failing.likeness.error < FAINT:
            whole = self._to_the_end(self._best)
            if whole.agrees:
                return whole
            allowed = self._allowance(failing, 0, RUNS_IF_FAINT)
        elif self._unmended >= MAX_UNMENDED:
            allowed = itertools.islice(self._runs, RUNS_IF_FOLLOWING)
        else:
            allowed = self._allowance(failing, RUNS_BEFORE_SETTINGS, RUNS_PER_MISMATCH)
        better = _Mending(self._best, mismatch, self._excused).best_of(allowed)
        if better.progress > self._best.progress:
            self._unmended = 0
            return better
        self._unmended += 1
        # The tensors may differ by design. If not, patching lets the search go on.
        whole = self._to_the_end(better)
        if whole.agrees:
            return whole
        self._excused.add(failing.pattern)
        return Attempt(self._plan, better.forced, self._excused)

    def _allowance(self, failing: Waypoint, before: int, after: int) -> Iterator[int]:
        """An item for each run: so many before the settings are checked, and so many after."""
        yield from itertools.islice(self._runs, before)
        self._to_the_end(self._best)
        if self._has_a_wrong_setting(failing.likeness.error):
            raise _WrongSettingError
        yield from itertools.islice(self._runs, after)

    def _show(self, bar: Progress, failing: Waypoint) -> None:
        decided = {decision.part for decision in self._best.decisions[: failing.decided]}
        reached = max(min(len(decided), self._parts), self._parts_shown)
        bar.advance(reached - self._parts_shown, failing.name)
        self._parts_shown = reached
        logger.debug("the input of %s is off by %.1e", failing.name, failing.likeness.error)


def _last_mismatch(attempt: Attempt, excused: Container[Hashable]) -> int | None:
    """The first waypoint since the last that matched."""
    first = None
    for index, point in reversed(list(enumerate(attempt.waypoints))):
        if point.matched:
            break
        if point.pattern not in excused:
            first = index
    return first


def _passed_mismatch(
    attempt: Attempt, before: int, given_up: Container[Hashable]
) -> tuple[int, Hashable] | None:
    """A failure with a match after it, which may have been on another branch.

    Returns where its row of failures starts, and its pattern.
    """
    start = 0
    for index, point in enumerate(attempt.waypoints[:before]):
        if point.matched:
            start = index + 1
        elif point.sure and point.pattern not in given_up:
            return start, point.pattern
    return None


@dataclass(frozen=True)
class _Lead:
    """An attempt to go on from."""

    attempt: Attempt
    rank: float  # the lower, the more promising
    moves: list[Move] | None = None  # worked out when it is first taken from the queue
    spent: int = 0  # how many of those have been taken


class _Mending:
    """A best-first search for the moves that get past one mismatch."""

    def __init__(self, start: Attempt, mismatch: int, excused: Container[Hashable]) -> None:
        self._start, self._mismatch, self._excused = start, mismatch, excused
        self._watched = []  # the names of the waypoints up to the first that must match
        for point in start.waypoints[mismatch:]:
            self._watched.append(point.name)
            if point.sure:
                break
        self._queue: list[tuple[float, int, _Lead]] = []
        self._arrivals = itertools.count()
        self._push(0.0, _Lead(start, self._error(start)))

    def best_of(self, allowed: Iterator[int]) -> Attempt:
        """The first attempt that gets further, or else the closest."""
        start = self._start
        is_faint = start.waypoints[self._mismatch].likeness.error < FAINT
        closest, least = start, self._error(start) - CLOSER
        for lead, move in self._untried_moves():
            if next(allowed, None) is None:
                break
            attempt = self._attempt({**lead.attempt.forced, **move.picks})
            error = self._error(attempt)
            logger.debug("tried %s: %.1e", move.picks, math.exp(error))
            is_fudged = self._is_fudged(attempt)
            if is_fudged and is_faint:
                continue  # a norm hides a factor, which then shrinks the share of a wrong epsilon
            if attempt.progress > start.progress:
                return self._without_passengers(attempt, move)
            if attempt.progress < start.progress:
                continue
            if error < least and not is_fudged:
                closest, least = attempt, error
            self._build_on(attempt, lead, is_fudged)
        return closest

    def _untried_moves(self) -> Iterator[tuple[_Lead, Move]]:
        tried = {frozenset(self._start.forced.items())}
        while self._queue:
            lead = heapq.heappop(self._queue)[-1]
            possible = lead.moves
            if possible is None:
                possible = moves(lead.attempt, min(self._mismatch, len(lead.attempt.waypoints)))
            if not possible:
                continue
            if lead.spent + 1 < len(possible):
                wait = ROUND_COSTS * possible[lead.spent + 1].round + RUN_COSTS * lead.spent
                self._push(lead.rank + wait, replace(lead, moves=possible, spent=lead.spent + 1))
            move = possible[lead.spent]
            picks = frozenset({**lead.attempt.forced, **move.picks}.items())
            if picks not in tried:
                tried.add(picks)
                yield lead, move

    def _build_on(self, attempt: Attempt, lead: _Lead, is_fudged: bool) -> None:
        gain = self._error(lead.attempt) - self._error(attempt)
        if gain > CLOSER and not is_fudged:
            rank = lead.rank - gain
        else:  # two mistakes may hide each other, so a move that does no good counts too, but late
            rank = lead.rank + (SIDEWAYS - min(gain, CLOSER))
        self._push(rank, _Lead(attempt, rank))

    def _push(self, priority: float, lead: _Lead) -> None:
        heapq.heappush(self._queue, (priority, next(self._arrivals), lead))

    def _attempt(self, forced: Mapping[Key, Pick]) -> Attempt:
        return Attempt(self._start.plan, forced, self._excused)

    def _error(self, attempt: Attempt) -> float:
        """The mean logarithm of the errors at the watched waypoints."""
        errors = {point.name: point.likeness.error for point in attempt.waypoints}
        watched = [max(errors.get(name, UNLIKE), attempt.plan.limit) for name in self._watched]
        return sum(map(math.log, watched)) / len(watched)

    def _is_fudged(self, attempt: Attempt) -> bool:
        """A factor, a fold or a constant that only comes closer is making up for something else."""
        for decision in attempt.decisions:
            if attempt.forced.get(decision.key) == self._start.forced.get(decision.key):
                continue
            kinds = {change.kind for change in decision.pick.changes}
            if not decision.option.rows or kinds & {"scale", "fold", "function"}:
                return True
        return False

    def _without_passengers(self, attempt: Attempt, last: Move) -> Attempt:
        """A move on the way here may have done no good, and may do harm later."""
        at_start = self._start.forced
        earlier = [key for key, pick in attempt.forced.items() if at_start.get(key) != pick]
        for key in earlier:
            if key in last.picks:
                continue
            forced = dict(attempt.forced)
            del forced[key]
            if key in at_start:
                forced[key] = at_start[key]
            undone = self._attempt(forced)
            if undone.progress >= attempt.progress:
                attempt = undone
        return attempt
