"""What to try when a run stops matching the source: other picks for the layers just before.

Each move has a round. The likelier it is, the earlier its round.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from ..core.modules import RECURRENT
from ..core.names import affinity
from .attempt import Attempt, Waypoint
from .decisions import Decision, Key, Pick
from .options import MAX_BLOCKS
from .parts import NEVER, LayerPart
from .recipes import Change

# Decisions this many further back are tried one round later, and none beyond the last round.
PER_ROUND, LAST_ROUND = 8, 8
# The delay of a decision that was made after the mismatch.
AFTER_THE_MISMATCH = 3
# In an attention, queries and keys lie among so many of the last blocks of rows.
ROPE_AMONG = 7
# Only decisions with this little delay are taken for those queries and keys.
ROPE_DELAY = 2
ROTATIONS_PER_TURN = 4
MAX_FOLDS = 3
# A bare weight, such as a decay or a temperature, may be stored as its logarithm on one side.
FUNCTIONS = ("exp", "log", "negative")
# A bare weight has the time at which its module was entered, before the layers in that module.
SCALE_AHEAD = 64


class Move(NamedTuple):
    round: int
    picks: dict[Key, Pick]


class _RowBlock(NamedTuple):
    decision: Decision
    number: int
    length: int
    words: frozenset[str] = frozenset()


_Changes = Iterator[tuple[int, Change]]  # each with its round


def moves(attempt: Attempt, mismatch: int) -> list[Move]:
    """`mismatch` is the first waypoint that fails. The likeliest come first."""
    suspects = _suspects(attempt, mismatch)
    recent = [decision for decision, delay in suspects if delay <= ROPE_DELAY]
    with_turns = []
    # Within a round, the decisions take turns. An attention's moves get several to a turn.
    turns: Counter[int] = Counter()
    for move in itertools.chain(_gate_orders(recent), _rotations(attempt, recent)):
        with_turns.append((move, turns[move.round] // ROTATIONS_PER_TURN))
        turns[move.round] += 1
    for decision, delay in suspects:
        turns = Counter()
        for round, pick in itertools.chain(_other_options(decision), _changed(decision, attempt)):
            with_turns.append((Move(round + delay, {decision.key: pick}), turns[round]))
            turns[round] += 1
    with_turns.sort(key=lambda item: (item[0].round, item[1]))
    return [move for move, _ in with_turns if move.round <= LAST_ROUND]


# Which decisions to doubt.


def _suspects(attempt: Attempt, mismatch: int) -> list[tuple[Decision, int]]:
    """The latest first, each with its delay: how many rounds later it is tried."""
    failing = next((point for point in attempt.waypoints[mismatch:] if point.sure), None)
    count = failing.decided if failing else len(attempt.decisions)
    before, after = attempt.decisions[:count], attempt.decisions[count:]
    delays = _delays_by_matches(before, attempt.waypoints[:mismatch])
    for key, delay in itertools.chain(
        _makers_of(failing, before),
        _bare_weights(before, mismatch),
        _not_yet_read(before, attempt.waypoints[:mismatch]),
    ):
        delays[key] = min(delays[key], delay)
    suspects = [(decision, delays[decision.key]) for decision in reversed(before)]
    return suspects + [(decision, AFTER_THE_MISMATCH) for decision in after]


def _delays_by_matches(decisions: list[Decision], passed: list[Waypoint]) -> dict[Key, int]:
    first_matches: dict[object, int] = {}  # for each tensor, how many decisions came before
    for point in passed:
        if point.matched:
            first_matches.setdefault(point.likeness.activation, point.decided)
    delays = {}
    for number, decision in enumerate(decisions):
        # A match after it bears it out, but of two parallel layers each matches whichever it is.
        matches = sum(decided > number for decided in first_matches.values())
        borne_out = matches // 3 if decision.has_rivals else min(2 * matches, matches + 1)
        delays[decision.key] = borne_out + (len(decisions) - 1 - number) // PER_ROUND
    return delays


def _makers_of(failing: Waypoint | None, decisions: list[Decision]) -> Iterator[tuple[Key, int]]:
    """The tensor that was expected may have been made long ago, as an encoder's output was."""
    expected = failing.likeness.activation if failing else None
    if expected is None:
        return
    times = {}
    for decision in decisions:
        if decision.option.sources:
            times[decision.key] = max(source.time for source in decision.option.sources)
    earlier = sorted((key for key in times if times[key] <= expected.index), key=times.__getitem__)
    for delay, key in enumerate(reversed(earlier)):
        yield key, delay


def _bare_weights(decisions: list[Decision], mismatch: int) -> Iterator[tuple[Key, int]]:
    """A bare weight may be read at any time while its module runs."""
    for decision in decisions:
        is_running = decision.until is None or decision.until >= mismatch
        if decision.part.hidden and is_running:
            is_the_models_own = not decision.part.module  # which runs throughout, so it says less
            yield decision.key, 1 if is_the_models_own and mismatch > 0 else 0


def _not_yet_read(decisions: list[Decision], passed: list[Waypoint]) -> Iterator[tuple[Key, int]]:
    """A bare weight is decided early. No match bears it out before the source has read its own."""
    matched = [point.likeness.activation for point in passed if point.matched]
    last = matched[-1] if matched else None
    for decision in decisions:
        times = [source.time for source in decision.option.sources]
        if last and decision.part.hidden and times and last.index < max(times) < NEVER:
            yield decision.key, 0


# What to do otherwise in one decision.


def _other_options(decision: Decision) -> Iterator[tuple[int, Pick]]:
    """Each round goes twice as far down the list of options, and takes in the plainest ones."""
    labels = [label for label in decision.options if label != decision.pick.label]
    for place, label in enumerate(labels):
        option = decision.options[label]
        by_place = int(math.log2(1 + place / 2))
        by_cost = option.cost + 2 if option.rows else option.cost
        yield min(by_place, by_cost), Pick(label)


def _changed(decision: Decision, attempt: Attempt) -> Iterator[tuple[int, Pick]]:
    """The same option with one change fewer, or with one more."""
    label, changes = decision.pick
    for dropped in changes:
        yield 1, Pick(label, tuple(change for change in changes if change != dropped))
    for round, added in _possible_changes(decision, attempt):
        if added not in changes:
            kept = (change for change in changes if not _replaces(added, change))
            yield round, Pick(label, (*kept, added))


def _replaces(new: Change, old: Change) -> bool:
    """Exchanges add up to any order of the blocks. Of another kind, a block has one change."""
    if {new.kind, old.kind} == {"offset", "function"}:  # 1 + w comes close to exp(w)
        return True
    return (new.kind, new.block) == (old.kind, old.block) and new.kind != "exchange"


def _possible_changes(decision: Decision, attempt: Attempt) -> _Changes:
    part, option = decision.part, decision.option
    role = decision.role or part.main_role
    shape = _made_shape(decision, role)
    if not option.rows or option.form == "columns" or not shape or part.kind in RECURRENT:
        return
    if len(shape) == 1 and role in ("scale", "value"):
        yield from _changes_to_a_gain(part, shape[0], attempt)
    if part.kind == "other" and len(shape) < 3 and option.form == "slot":
        for name in FUNCTIONS:
            yield 2, Change("function", 0, name)
    yield from _scalings(decision, shape, attempt)
    if len(option.rows) == 1 and not option.stacked:
        yield from _reorderings(decision, shape, attempt)
        yield from _foldings(option.sources[0], shape, attempt)
    if len(option.rows) == 1 and option.form == "rows" and part.kind == "dense":
        yield from _exchanges(shape, part, attempt)


def _made_shape(decision: Decision, role: str) -> tuple[int, ...]:
    """Of what the option makes. For a stack of experts, that is one member."""
    part, option = decision.part, decision.option
    term = part.matrices[option.view] if option.is_of_a_matrix else part.roles[role]
    return term.shape[1:] if option.stacked and not part.scanned else term.shape


def _changes_to_a_gain(part: LayerPart, length: int, attempt: Attempt) -> _Changes:
    for sign in (1, -1):  # a norm that multiplies by `1 + w`
        yield 0 if part.kind == "norm" else 1, Change("offset", 0, sign)
    if not _has_reordered_for_rope(attempt):
        return
    # A norm of the queries or the keys follows the order of their rows.
    for size, rotated, is_named in attempt.plan.sizes.rotations(length):
        for to_halves in (True, False):
            yield 1 if is_named else 5, Change("rope", 0, (size, rotated, to_halves))


def _has_reordered_for_rope(attempt: Attempt) -> bool:
    changes = (change for decision in attempt.decisions for change in decision.pick.changes)
    return any(change.kind == "rope" for change in changes)


def _scalings(decision: Decision, shape: tuple[int, ...], attempt: Attempt) -> _Changes:
    part = decision.part
    for block, rows in enumerate(decision.option.rows):
        # Ports mostly fold a factor into a table, or that of the scores into the queries.
        is_usual = part.kind == "embedding" or affinity(["query"], part.words | rows.part.words)
        block_shape = (rows.length or shape[0], *shape[1:])
        for factor in attempt.plan.sizes.scales(block_shape):
            yield 1 if is_usual else 3, Change("scale", block, factor)


def _reorderings(decision: Decision, shape: tuple[int, ...], attempt: Attempt) -> _Changes:
    if len(shape) > 1 and shape[-1] == shape[-2]:
        is_bare = "other" in (decision.part.kind, decision.option.sources[0].kind)
        yield 0 if is_bare else 3, Change("transpose")
    if len(shape) > 2:  # frameworks disagree on whether a transposed convolution is mirrored
        yield 2 if decision.part.kind == "conv" else 0, Change("mirror")
    else:
        yield from _moved_channels(shape, _channel_counts(attempt, decision))


def _exchanges(shape: tuple[int, ...], part: LayerPart, attempt: Attempt) -> _Changes:
    """Among many blocks, such as the shifts, scales and gates of two norms, or an LSTM's gates.

    The orders of two or three are options of their own.
    """
    readers = (decision.part for decision in attempt.decisions if decision.part is not part)
    widths = {reader.main.shape[-1] for reader in readers if reader.kind == "dense"}
    if shape[0] in widths:  # a later layer reads them all as one
        return
    for count in range(4, MAX_BLOCKS + 1):
        length, rest = divmod(shape[0], count)
        if not rest and length in widths | {shape[-1]}:
            for pair in itertools.combinations(range(count), 2):
                yield 2, Change("exchange", 0, (count, *pair))


def _moved_channels(shape: tuple[int, ...], counts: list[int]) -> _Changes:
    """For an axis that is a flattened map. That is more often a layer's input than its output."""
    for axis in reversed(range(len(shape))):
        round = 1 if axis == len(shape) - 1 else 3
        for channels in counts:
            if 1 < channels < shape[axis] and shape[axis] % channels == 0:
                yield round, Change("channels", 0, (axis, channels, True))
                yield round, Change("channels", 0, (axis, channels, False))


def _channel_counts(attempt: Attempt, decision: Decision) -> list[int]:
    """Of the last convolution before it, or of an image."""
    earlier = itertools.takewhile(lambda made: made is not decision, attempt.decisions)
    convolved = [len(made.part.main) for made in earlier if made.part.kind == "conv"]
    shapes = (tensor.shape for tensor in attempt.plan.target.inputs.tensors())
    of_images = [min(shape[1], shape[-1]) for shape in shapes if len(shape) > 3]
    return list(dict.fromkeys(convolved[-1:] + of_images))


def _foldings(source: LayerPart, shape: tuple[int, ...], attempt: Attempt) -> _Changes:
    foldable = (part for part in attempt.plan.sources if _folds_into(part, source, shape))
    for part in itertools.islice(foldable, MAX_FOLDS):
        yield 1 if part.kind == "batch-norm" else 2, Change("fold", 0, part.pattern)
        if part.kind == "other":
            yield 2, Change("weight-norm", 0, part.pattern)


def _folds_into(part: LayerPart, source: LayerPart, shape: tuple[int, ...]) -> bool:
    """One table into another; or a batch norm or a layer scale into the layer before it."""
    if part.kind == "embedding" or source.kind == "embedding":
        is_as_wide = part.main.shape[1:] == shape[1:]
        return part.kind == source.kind and part is not source and is_as_wide
    if len(shape) < 2 or part.main.shape != shape[:1]:
        return False
    if part.kind == "batch-norm":
        return part.time >= source.time or part.hidden
    return part.kind == "other" and part.time >= source.time - SCALE_AHEAD


# What to do otherwise in several decisions at once.


def _gate_orders(recent: list[Decision]) -> Iterator[Move]:
    """A cell's gates have one order, for its input and its state, and in each direction."""
    by_count = defaultdict(list)
    for decision in recent:
        option = decision.option
        if option.form == "rows" and len(option.rows) == 1:
            (rows,) = option.rows
            is_whole = rows.length == len(rows.part.main)
            if is_whole:
                by_count[decision.part.gates or rows.part.gates].append(decision)
    for count, halves in by_count.items():
        for order in itertools.islice(itertools.permutations(range(count)), 1, None):
            picks = {}
            for decision in halves:
                label, changes = decision.pick
                kept = [change for change in changes if change.kind != "gates"]
                picks[decision.key] = Pick(label, (*kept, Change("gates", 0, order)))
            yield Move(0, picks)


def _rotations(attempt: Attempt, recent: list[Decision]) -> Iterator[Move]:
    """The rows of queries and keys change their order together, and so do their norms."""
    for first, second in itertools.combinations(_row_blocks(recent)[-ROPE_AMONG:], 2):
        if first.decision.part.parent != second.decision.part.parent:
            continue
        names = first.words | second.words
        by_names = 0 if affinity(["query"], names) and affinity(["key"], names) else 1
        if first.length % second.length and second.length % first.length:
            continue  # each key head serves a whole number of query heads
        for size, rotated, is_named in attempt.plan.sizes.rotations(first.length, second.length):
            norms = _norms_after(first.decision, recent, (size, first.length, second.length))
            blocks = [first, second, *(_RowBlock(norm, 0, size) for norm in norms)]
            round = by_names if is_named else by_names + 3
            for to_halves in (True, False):
                picks = _with_rope(blocks, (size, rotated, to_halves))
                yield Move(round, picks)
                if is_named:  # with two mistakes in one attention, neither alone may come closer
                    for regrouped in _with_heads_regrouped(picks, first, second, size):
                        yield Move(round + 1, regrouped)
        as_picked = {block.decision.key: block.decision.pick for block in (first, second)}
        for size in attempt.plan.sizes.head_sizes_in(max(first.length, second.length)):
            for regrouped in _with_heads_regrouped(as_picked, first, second, size):
                yield Move(by_names + 1, regrouped)


def _with_heads_regrouped(
    picks: dict[Key, Pick], first: _RowBlock, second: _RowBlock, size: int
) -> Iterator[dict[Key, Pick]]:
    """Query heads that share a key head may lie side by side, or take turns with the others."""
    keys, queries = sorted((first, second), key=lambda block: block.length)
    if keys.length % size or queries.length % keys.length:
        return
    key_heads, sharing = keys.length // size, queries.length // keys.length
    if 1 in (key_heads, sharing):
        return
    label, changes = picks[queries.decision.key]
    kept = [change for change in changes if change.kind != "heads"]
    for grid in dict.fromkeys([(key_heads, sharing, size), (sharing, key_heads, size)]):
        regrouped = Pick(label, (*kept, Change("heads", queries.number, grid)))
        yield picks | {queries.decision.key: regrouped}


def _row_blocks(recent: list[Decision]) -> list[_RowBlock]:
    """In the order of the run."""
    blocks = []
    for decision in reversed(recent):
        if decision.option.form == "rows" and decision.part.kind in ("dense", "other"):
            for number, rows in enumerate(decision.option.rows):
                words = decision.part.words | rows.part.words
                blocks.append(_RowBlock(decision, number, rows.length, words))
    return blocks


def _norms_after(
    first: Decision, recent: list[Decision], widths: tuple[int, ...]
) -> list[Decision]:
    norms = []
    for decision in recent:
        part = decision.part
        follows = decision.at > first.at and part.parent == first.part.parent
        if follows and part.kind == "norm" and part.main.shape[-1] in widths:
            norms.append(decision)
    return norms


def _with_rope(blocks: list[_RowBlock], how: tuple[int, int, bool]) -> dict[Key, Pick]:
    """In the place of any earlier reordering. Two blocks may be of one decision."""
    picks = {}
    for block in blocks:
        label, changes = block.decision.pick
        picks[block.decision.key] = Pick(label, tuple(c for c in changes if c.kind != "rope"))
    for block in blocks:
        label, changes = picks[block.decision.key]
        picks[block.decision.key] = Pick(label, (*changes, Change("rope", block.number, how)))
    return picks
