"""Puts results of the reference's operations in the place of the candidate's."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache

import numpy as np

from ..backends.programs import Edits, Op, Stack
from ..core.alignment import alignments
from ..core.masks import visible
from ..core.relative_error import SENTINEL
from ..core.tensors import Array
from ..verdict.causes import Cause
from .counterparts import layouts
from .diff import MOVES, Diff
from .fault import Fault, Idea, Repair
from .fitting import at, at_frame
from .signs import in_words
from .site import broadcasts
from .unloaded import unloaded_stand_in
from .weights import account_for

MAX_TRIED = 24
# Of the reference's results, for each of the candidate's.
MAX_SOURCES = 12
# A norm or a rotation, written out. More are no one step.
MAX_LEFT_OUT = 10


def narrowed(fault: Fault) -> Diff | None:
    """Without the suspects after the first result that the reference's own would repair."""
    diff = fault.diff
    if diff is None:
        return None
    ref, cand = diff.ref, diff.cand
    moves = [index for index in cand.weak if cand.steps[index].inputs][-MAX_TRIED:]
    for c, op, own in _results(fault, moves):
        alike = [r for r in cand.partners[c] if getattr(ref.values(r), "shape", ()) == own.shape]
        if alike and fault.repairs(fault.rerun({op: ref.values(alike[-1])})):
            return Diff(ref.before(alike[-1:]), cand.before([c]))
    made = (i for i in cand.suspects[:-1] if cand.steps[i].name not in MOVES or i in cand.masks)
    for c, op, own in _results(fault, [i for i in made if cand.steps[i].inputs][:MAX_TRIED]):
        for r, values in _nearest(diff, own):
            if fault.repairs(fault.rerun({op: values})):
                return Diff(ref.before([r]), cand.before([c]))
    return diff


def left_out(fault: Fault) -> Iterator[Idea]:
    """The reference takes further steps from a value that both have, and the candidate does not."""
    diff = fault.diff
    if diff is None or not diff.cand.steps:
        return
    ref, cand = diff.ref, diff.cand
    read = {i for each in cand.suspects for i in cand.steps[each].inputs} | {len(cand.steps) - 1}
    made = {index for index in ref.suspects if ref.steps[index].inputs}
    idle = cache(lambda layer: layer is not None and unloaded_stand_in(fault, layer))
    shared = {(step.name, step.stack[:1]) for step in diff.cand.steps if step.stack}
    grafts: dict[Stack, Edits] = defaultdict(dict)  # one line's, as for Q and for K, go together
    said: dict[Stack, tuple[Cause, str]] = {}
    for r in sorted(made)[: MAX_TRIED * MAX_SOURCES]:
        values, steps = ref.values(r), sorted(ref.ancestry([r]) & made)
        if values is None or sum(ref.steps[i].name not in MOVES for i in steps) > MAX_LEFT_OUT:
            continue
        if any(map(idle, {ref.steps[i].layer for i in steps})):
            continue
        if all((ref.steps[i].name, ref.steps[i].stack[:1]) in shared for i in steps):
            continue  # the candidate runs these very lines
        sources = {i for each in steps for i in ref.steps[each].inputs if i in ref.partners}
        for source in sorted(sources - ref.masks, reverse=True):  # any mask can be cut to another
            before, holders = ref.values(source), [c for c in ref.partners[source] if c in read]
            for _, op, own in _results(fault, holders[-1:]):
                fits = before is not None and before.size == values.size and not op.weight
                if fits and (laid := _laid_out(values, own, before)) is not None:
                    grafts[ref.steps[r].stack[:1]].setdefault(op, laid)
                    said.setdefault(ref.steps[r].stack[:1], _missing(diff, steps, op))
    for line, edits in itertools.islice(grafts.items(), MAX_TRIED):
        yield Repair(fault.rerun(edits), *said[line], ops=(*edits,))


def _missing(diff: Diff, steps: list[int], op: Op) -> tuple[Cause, str]:
    taken = [diff.ref.steps[index] for index in steps]
    taken = [step for step in taken if step.name not in MOVES] or taken
    cause: Cause = (
        "mask" if any(i in diff.ref.masks for s in taken for i in s.inputs) else "missing-op"
    )
    if len(taken) == 1 and len(taken[0].inputs) == 1 and taken[0].name in ("mul", "div"):
        cause = "scale"
    where = f"its {op.name}{at(op)}" if op.function else "its input"
    what = in_words(taken) + at_frame(taken[0].stack)
    return cause, f"after {where}, the candidate lacks the reference's {what}"


def part_of_a_weight(fault: Fault) -> Iterator[Idea]:
    """One slice of a stacked or fused weight, where the reference has a weight of its own."""
    diff, site = fault.diff, fault.site
    if diff is None or site is None:
        return
    ref, cand = diff.ref, diff.cand
    for c, op, own in _results(fault, sorted({*cand.suspects, *cand.weak})):
        whole = op.inputs[0].weight if op.name in ("getitem", "slice", "gather") else None
        others = (cand.partners.get(c) or ref.suspects) if whole else ()
        sources = (ref.values(r) for r in others if ref.steps[r].weight)
        laid = (each for s in sources if s is not None for each in layouts(s, own.shape))
        for right in itertools.islice(laid, MAX_SOURCES):
            if fault.repairs(trial := fault.rerun({op: right})):
                index = op.argument("index")
                part = replace(op, weight=f"{whole}[{index if type(index) is int else '...'}]")
                yield Repair(trial, *account_for(site, part, right, own), whole, ops=(op,))


def other_table(fault: Fault) -> Iterator[Idea]:
    """The candidate stores what the reference computes, and has other values."""
    diff, site = fault.diff, fault.site
    if diff is None or site is None:
        return
    buffers = {weight.name for weight in site.modules.cand.weights if weight.buffer}
    for _, op, own in _results(fault, diff.cand.suspects):
        for r, values in _nearest(diff, own) if op.weight in buffers else ():
            where = at_frame(diff.ref.steps[r].stack)
            message = f"{op.weight} is not what the reference computes{where}"
            yield Repair({op: values}, "buffer-differs", message)


def _results(fault: Fault, steps: Iterable[int]) -> Iterator[tuple[int, Op, Array]]:
    """Those of the candidate's steps that can be overwritten, with their values."""
    for index in steps if fault.operations and fault.diff else ():
        assert fault.operations and fault.diff
        step = fault.diff.cand.steps[index]
        if step.op is not None and step.value is not None and step.value.size:
            yield index, fault.operations.ops[step.op], step.value.values()


def _nearest(diff: Diff, own: Array) -> list[tuple[int, Array]]:
    """Of the reference's suspects, laid out as `own` is."""
    known = ((r, each) for r in diff.ref.suspects if (each := diff.ref.values(r)) is not None)
    laid = (
        (r, _as_mask(each, own) if visible(own) is not None else _laid_out(each, own, each))
        for r, each in known
    )
    fitting = itertools.islice(((r, each) for r, each in laid if each is not None), MAX_SOURCES)
    return sorted(fitting, key=lambda each: _apart(each[1], own))[:2]


def _laid_out(values: Array, own: Array, like: Array | None) -> Array | None:
    """`values` in the layout that brings `like` nearest to `own`."""
    if like is None or values.size != own.size or values.dtype.kind != own.dtype.kind:
        return None
    model, ways = like.reshape(values.shape), alignments(values.shape, own.shape)
    way = min(ways, key=lambda way: _apart(way.of_ref(model), way.of_cand(own)), default=None)
    return None if way is None else way.whole(values, own.shape)


def _as_mask(values: Array, own: Array) -> Array | None:
    """Another mask's pattern, in the two values that `own` has."""
    shown, now = visible(values), visible(own)
    if shown is None or now is None or now.all() or not now.any():
        return None
    while shown.ndim > own.ndim and len(shown) == 1:
        shown = shown[0]
    if not broadcasts(shown.shape, own.shape):
        return None
    shown = shown if (shown == now).mean() >= 0.5 else ~shown
    return np.asarray(np.where(np.broadcast_to(shown, own.shape), own[now][0], own[~now][0]))


def _apart(one: Array, other: Array) -> float:
    sample = slice(None, None, max(1, one.size // 509) | 1)
    a, b = (np.nan_to_num(each.flat[sample].real.astype(float)) for each in (one, other))
    return float(np.linalg.norm(a.clip(-SENTINEL, SENTINEL) - b.clip(-SENTINEL, SENTINEL)))
