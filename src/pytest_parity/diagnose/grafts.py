"""Puts results of the reference's operations in the place of the candidate's."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import numpy as np

from ..backends.programs import Edits, ListedOp, Op, Stack
from ..core.alignment import alignments
from ..core.masks import visible
from ..core.tensors import Array
from ..core.thresholds import SENTINEL
from ..verdict.causes import Cause
from .calls import MOVES
from .diff import Diff, PairedSteps
from .fault import Fault, Idea, Repair
from .signs import steps_in_words
from .site import broadcasts
from .unloaded import unloaded_stand_in
from .words import at, at_frame

MAX_TRIED = 24
# Of the reference's results, for each of the candidate's.
MAX_SOURCES = 12
# A norm or a rotation, written out. More are no one step.
MAX_LEFT_OUT = 10


class CandResult(NamedTuple):
    """A step of the candidate that can be overwritten."""

    step: int
    op: Op
    values: Array


class RefResult(NamedTuple):
    """A step of the reference, with its values laid out as one of the candidate's."""

    step: int
    values: Array


@dataclass(frozen=True)
class Graft:
    """Puts in what one line of the reference computes. Its results for Q and K go together."""

    cause: Cause
    message: str
    edits: Edits = field(default_factory=dict)
    control: Edits = field(default_factory=dict)  # the reference's values from before that line


def narrowed(fault: Fault, diff: Diff) -> Diff:
    """Without the suspects after the first result that the reference's own would repair."""
    tries = itertools.chain(_in_the_right_order(fault, diff), _with_the_right_values(fault, diff))
    for cand, ref in tries:
        if fault.repairs(fault.rerun({cand.op: ref.values})):
            return Diff(diff.ref.up_to(ref.step), diff.cand.up_to(cand.step))
    return diff


def _in_the_right_order(fault: Fault, diff: Diff) -> Iterator[tuple[CandResult, RefResult]]:
    """Each of the last moves, with the last of its partners that has its shape."""
    moves = diff.cand.computed(diff.cand.weak)[-MAX_TRIED:]
    for cand in _results(fault, diff, moves):
        for partner in reversed(diff.cand.partners[cand.step]):
            values = diff.ref.values(partner)
            if values is not None and values.shape == cand.values.shape:
                yield cand, RefResult(partner, values)
                break


def _with_the_right_values(fault: Fault, diff: Diff) -> Iterator[tuple[CandResult, RefResult]]:
    """Each suspect before the wrong tensor that makes new values, with the nearest to them."""
    side = diff.cand
    inner = side.computed(side.suspects[:-1])
    made = [step for step in inner if side.steps[step].name not in MOVES or step in side.masks]
    for cand in _results(fault, diff, made[:MAX_TRIED]):
        for ref in _nearest(diff.ref, cand.values):
            yield cand, ref


def left_out(fault: Fault) -> Iterator[Idea]:
    """The reference takes further steps from a value that both have, and the candidate does not."""
    diff = fault.diff
    if diff is None or not diff.cand.steps:
        return
    grafts: dict[Stack, Graft] = {}
    for steps, result in _further_steps(fault, diff):
        line = diff.ref.steps[steps[-1]].stack[:1]
        for op, before, after in _places_for(fault, diff, steps, result):
            if line not in grafts:
                grafts[line] = Graft(*_lacking(diff.ref, steps, op))
            grafts[line].edits.setdefault(op, after)
            grafts[line].control.setdefault(op, before)
    for graft in list(grafts.values())[:MAX_TRIED]:
        trial = fault.rerun(graft.edits)
        # Two values that only look equal, as they may in 16 bits, are mended without those steps.
        if fault.repairs(trial) and fault.repairs(fault.rerun(graft.control)):
            continue
        yield Repair(trial, graft.cause, graft.message, ops=tuple(graft.edits))


def _further_steps(fault: Fault, diff: Diff) -> Iterator[tuple[list[int], Array]]:
    """Short runs of the reference's suspects that the candidate may lack, each with its result."""
    ref = diff.ref
    suspects = set(ref.computed(ref.suspects))
    cand_calls = {_call_site(step) for step in diff.cand.steps if step.stack}

    @cache
    def is_only_unloaded(layer: str) -> bool:
        return unloaded_stand_in(fault, layer) is not None

    for end in sorted(suspects)[: MAX_TRIED * MAX_SOURCES]:
        result, run = ref.values(end), sorted(ref.ancestry(end) & suspects)
        steps = ref.at(run)
        if result is None or sum(step.name not in MOVES for step in steps) > MAX_LEFT_OUT:
            continue
        if any(is_only_unloaded(step.layer) for step in steps):
            continue  # the candidate has that step, with a weight that does nothing
        if cand_calls.issuperset(map(_call_site, steps)):
            continue  # the candidate runs these very lines
        yield run, result


def _call_site(step: ListedOp) -> tuple[str, Stack]:
    return step.name, step.stack[:1]


def _places_for(
    fault: Fault, diff: Diff, steps: list[int], result: Array
) -> Iterator[tuple[Op, Array, Array]]:
    """The candidate's results that these steps start from, with the values before and after."""
    ref, cand = diff.ref, diff.cand
    still_read = {*cand.read_by(cand.suspects), len(cand.steps) - 1}
    # A mask is no start, since any mask can be cut to another.
    starts = (ref.partners.keys() & ref.read_by(steps)) - ref.masks
    for start in sorted(starts, reverse=True):
        before = ref.values(start)
        if before is None or before.size != result.size:
            continue
        holders = [partner for partner in ref.partners[start] if partner in still_read]
        for holder in _results(fault, diff, holders[-1:]):
            if holder.op.weight:
                continue
            after = _laid_out(result, holder.values, like=before)
            if after is not None:
                as_before = before.reshape(result.shape).astype(result.dtype)
                control = _laid_out(as_before, holder.values, like=before)
                yield holder.op, holder.values if control is None else control, after


def _lacking(ref: PairedSteps, run: list[int], op: Op) -> tuple[Cause, str]:
    steps = [step for step in ref.at(run) if step.name not in MOVES] or ref.at(run)
    where = f"its {op.name}{at(op)}" if op.function else "its input"
    what = steps_in_words(steps) + at_frame(steps[0].stack)
    message = f"after {where}, the candidate lacks the reference's {what}"
    is_one_factor = len(steps) == 1 and len(steps[0].inputs) == 1
    if is_one_factor and steps[0].name in ("mul", "div"):
        return "scale", message
    if any(ref.masks.intersection(step.inputs) for step in steps):
        return "mask", message
    return "missing-op", message


def other_table(fault: Fault) -> Iterator[Idea]:
    """The candidate stores what the reference computes, as a graph does, and has other values."""
    diff, site = fault.diff, fault.site
    if diff is None or site is None:
        return
    buffers = {weight.name: weight for weight in site.modules.cand.weights if weight.buffer}
    for table in _results(fault, diff, diff.cand.suspects):
        if table.op.weight not in buffers:
            continue
        # The reference's values confirm the place. If code computes the table, the cause is there.
        buffer = buffers[table.op.weight]
        is_computed = not buffer.persistent and not buffer.is_constant
        for ref in _nearest(diff.ref, table.values):
            where = at_frame(diff.ref.steps[ref.step].stack)
            message = f"{table.op.weight} is not what the reference computes{where}"
            yield Repair({table.op: ref.values}, "buffer-differs", message, ambiguous=is_computed)


def _results(fault: Fault, diff: Diff, indices: Iterable[int]) -> Iterator[CandResult]:
    """Those of the candidate's steps that can be overwritten. A part of a fused call cannot."""
    if fault.operations is None:
        return
    for index in indices:
        step = diff.cand.steps[index]
        if step.op is not None and step.value is not None and step.value.size:
            yield CandResult(index, fault.operations.ops[step.op], step.value.values())


def _nearest(ref: PairedSteps, cand: Array) -> list[RefResult]:
    """The two of the reference's suspects that are nearest to these values."""
    fitting = itertools.islice(_fitting_suspects(ref, cand), MAX_SOURCES)
    return sorted(fitting, key=lambda result: _apart(result.values, cand))[:2]


def _fitting_suspects(ref: PairedSteps, cand: Array) -> Iterator[RefResult]:
    is_mask = visible(cand) is not None
    for index in ref.suspects:
        values = ref.values(index)
        if values is None:
            continue
        laid_out = _as_mask(values, cand) if is_mask else _laid_out(values, cand, like=values)
        if laid_out is not None:
            yield RefResult(index, laid_out)


def _laid_out(values: Array, cand: Array, like: Array) -> Array | None:
    """`values` in the layout that brings `like` nearest to `cand`."""
    if values.size != cand.size or values.dtype.kind != cand.dtype.kind:
        return None
    like = like.reshape(values.shape)
    ways = alignments(values.shape, cand.shape)
    best = min(ways, key=lambda way: _apart(way.of_ref(like), way.of_cand(cand)), default=None)
    return None if best is None else best.whole(values, cand.shape)


def _as_mask(values: Array, cand: Array) -> Array | None:
    """Another mask's pattern, in the two values that `cand` has."""
    pattern, now = visible(values), visible(cand)
    if pattern is None or now is None or now.all() or not now.any():
        return None
    while pattern.ndim > cand.ndim and len(pattern) == 1:
        pattern = pattern[0]
    if not broadcasts(pattern.shape, cand.shape):
        return None
    if (pattern == now).mean() < 0.5:  # one marks what is seen, and the other what is hidden
        pattern = ~pattern
    return np.asarray(np.where(np.broadcast_to(pattern, cand.shape), cand[now][0], cand[~now][0]))


def _apart(a: Array, b: Array) -> float:
    """On a sample, and with one value for every fill of a mask."""
    sample = slice(None, None, max(1, a.size // 509) | 1)

    def plain(values: Array) -> Array:
        floats: Array = np.nan_to_num(values.flat[sample].real.astype(float))
        return floats.clip(-SENTINEL, SENTINEL)

    return float(np.linalg.norm(plain(a) - plain(b)))
