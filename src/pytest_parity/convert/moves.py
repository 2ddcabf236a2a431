"""What to try when a run stops matching the source: other choices for the layers just before."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from ..core.names import affinity
from .attempt import Attempt, Choice, Decision, Key
from .parts import Part
from .recipes import Change

# Decisions this many further back are tried one round later, and none beyond the last round.
PER_ROUND, LAST_ROUND = 8, 8
# In an attention, queries and keys lie among so many of the last blocks of rows.
ROPE_AMONG = 7


class Move(NamedTuple):
    round: int
    choices: dict[Key, Choice]


class _Block(NamedTuple):
    decision: Decision
    number: int
    rows: int
    words: frozenset[str]


def moves(attempt: Attempt, gap: int) -> list[Move]:
    """`gap` is the first checkpoint that fails. The likeliest come first."""
    suspects = _suspects(attempt, gap)
    found = [*_rotations(attempt, [d for d, away in suspects if away <= 2])]
    turns = [(move.round, 0, move) for move in found]
    for decision, away in suspects:
        taken: Counter[int] = Counter()  # within a round, the decisions take turns
        for round, choice in itertools.chain(_others(decision), _changes(decision, attempt)):
            turns.append((round + away, taken[round], Move(round + away, {decision.key: choice})))
            taken[round] += 1
    return [move for round, _, move in sorted(turns, key=lambda t: t[:2]) if round <= LAST_ROUND]


def _suspects(attempt: Attempt, gap: int) -> list[tuple[Decision, int]]:
    """The latest first, each with how many rounds later it is tried."""
    decisions, checkpoints = attempt.decisions, attempt.checkpoints
    last = next((each for each in checkpoints[gap:] if each.sure), None)
    before = decisions[: last.decided if last else None]
    matched = {c.likeness.activation: c.decided for c in checkpoints[:gap][::-1] if c.matched}
    away = {}
    for number, decision in enumerate(before):
        # A match after it bears it out, but of two parallel layers each matches whichever it is.
        since = sum(decided > number for decided in matched.values())
        doubt = since // 3 if decision.rivals else min(2 * since, since + 1)
        away[decision.key] = doubt + (len(before) - 1 - number) // PER_ROUND
    # The tensor that was expected may have been made long ago, as an encoder's output was.
    expected = last and last.likeness.activation
    times = {d.key: max(r.part.time for r in d.option.rows) for d in before if d.option.rows}
    earlier = [key for key, time in times.items() if expected and time <= expected.index]
    for number, key in enumerate(sorted(earlier, key=times.__getitem__)[::-1]):
        away[key] = min(away[key], number)
    for decision in before:  # a bare weight may be read at any time while its module runs
        if decision.part.hidden and (decision.until is None or decision.until >= gap):
            away[decision.key] = min(away[decision.key], int(not decision.part.module and gap > 0))
    after = decisions[len(before) :]
    return [(each, away[each.key]) for each in before[::-1]] + [(each, 3) for each in after]


def _others(decision: Decision) -> Iterator[tuple[int, Choice]]:
    """Each round goes twice as far down the list of options, and takes in the plainest ones."""
    others = [each for each in decision.options.items() if each[0] != decision.choice.label]
    for place, (label, option) in enumerate(others):
        late = int(math.log2(1 + place / 2))
        yield min(late, option.cost + 2 * bool(option.rows)), Choice(label)


def _changes(decision: Decision, attempt: Attempt) -> Iterator[tuple[int, Choice]]:
    label, changes = decision.choice
    for change in changes:
        yield 1, Choice(label, tuple(each for each in changes if each != change))
    for round, change in _fitting(decision, attempt):
        kept = tuple(each for each in changes if each[:2] != change[:2])
        if change not in changes:
            yield round, Choice(label, (*kept, change))


def _fitting(decision: Decision, attempt: Attempt) -> Iterator[tuple[int, Change]]:
    part, option, sizes = decision.part, decision.option, attempt.plan.sizes
    role = decision.key[1] or next(iter(part.roles))
    shape = (
        part.matrices[option.view].shape
        if option.form in ("rows", "table")
        else part.roles[role].shape
    )
    shape = shape[1:] if option.stacked and not part.scanned else shape
    if not option.rows or not shape or part.kind in ("lstm", "gru", "rnn"):
        return
    if len(shape) == 1 and role in ("scale", "value"):
        yield from ((part.kind != "norm", Change("offset", 0, sign)) for sign in (1, -1))
        for size, rotated, named in sizes.rotations(shape[0]):
            rope = (Change("rope", 0, (size, rotated, way)) for way in (True, False))
            yield from ((1 if named else 5, change) for change in rope if _turns(attempt))
    for block, rows in enumerate(option.rows):
        usual = part.kind == "embedding" or affinity(["query"], part.words | rows.part.words)
        own = (rows.stop - rows.start or shape[0], *shape[1:])
        yield from ((1 if usual else 3, Change("scale", block, v)) for v in sizes.scales(own))
    if len(option.rows) > 1 or option.stacked:
        return
    if len(shape) > 1 and shape[-1] == shape[-2]:
        yield 3, Change("transpose")
    if len(shape) > 2:
        yield 2 if part.kind == "conv" else 0, Change("mirror")
    for axis, channels, last in itertools.product(
        range(len(shape))[:2][::-1], _channels(attempt, decision), (True, False)
    ):
        if len(shape) <= 2 and 1 < channels < shape[axis] and shape[axis] % channels == 0:
            yield 1 + 2 * (axis < len(shape) - 1), Change("channels", 0, (axis, channels, last))
    source = option.rows[0].part
    free = (
        each
        for each in attempt.plan.sources
        if each.time >= source.time or each.hidden or each.kind == "embedding"
    )
    for other in itertools.islice((each for each in free if _folds(each, source, shape)), 3):
        yield 1 + (other.kind != "batch-norm"), Change("fold", 0, other.pattern)


def _turns(attempt: Attempt) -> bool:
    return any(
        change.kind == "rope" for each in attempt.decisions for change in each.choice.changes
    )


def _folds(other: Part, source: Part, shape: tuple[int, ...]) -> bool:
    if other.kind == "embedding":
        return (
            source.kind == "embedding" and other is not source and other.main.shape[1:] == shape[1:]
        )
    scales = other.kind == "batch-norm" or (
        other.kind == "other" and other.time >= source.time - 64
    )
    return (
        scales and len(shape) > 1 and other.main.shape == shape[:1] and source.kind != "embedding"
    )


def _channels(attempt: Attempt, decision: Decision) -> list[int]:
    """Of the last convolution before it, or of an image."""
    earlier = itertools.takewhile(lambda each: each is not decision, attempt.decisions)
    convolved = [len(each.part.main) for each in earlier if each.part.kind == "conv"]
    images = (t.shape for t in attempt.plan.runner.inputs.tensors() if len(t.shape) > 3)
    return list(dict.fromkeys([*convolved[-1:], *(min(shape[1], shape[-1]) for shape in images)]))


def _rotations(attempt: Attempt, recent: list[Decision]) -> Iterator[Move]:
    """The rows of queries and keys change their order together, and so do their norms."""
    blocks = [
        _Block(decision, number, rows.stop - rows.start, decision.part.words | rows.part.words)
        for decision in recent[::-1]
        if decision.option.form == "rows" and decision.part.kind in ("dense", "other")
        for number, rows in enumerate(decision.option.rows)
    ]
    for first, second in itertools.combinations(blocks[-ROPE_AMONG:], 2):
        home = _parent(first.decision)
        if home != _parent(second.decision):
            continue
        named = all(affinity([word], first.words | second.words) for word in ("query", "key"))
        for size, rotated, known in attempt.plan.sizes.rotations(first.rows, second.rows):
            norms = [
                _Block(each, 0, size, frozenset())
                for each in recent
                if each.part.kind == "norm"
                and each.at > first.decision.at
                and _parent(each) == home
                if each.part.main.shape[-1] in (size, first.rows, second.rows)
            ]
            for way in (True, False):
                choices = _turned([first, second, *norms], (size, rotated, way))
                yield Move((not named) + 3 * (not known), choices)


def _turned(blocks: list[_Block], how: tuple[int, int, bool]) -> dict[Key, Choice]:
    choices = {
        key: Choice(label, tuple(each for each in changes if each.kind != "rope"))
        for key, (label, changes) in ((b.decision.key, b.decision.choice) for b in blocks)
    }
    for block in blocks:
        label, changes = choices[block.decision.key]
        choices[block.decision.key] = Choice(label, (*changes, Change("rope", block.number, how)))
    return choices


def _parent(decision: Decision) -> str:
    return decision.part.name.rpartition(".")[0]
