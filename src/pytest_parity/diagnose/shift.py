"""`shift`: the right values one place off, from an index, a crop or uneven padding."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from ..backends.programs import Op
from ..core.tensors import Array
from ..verdict.causes import Cause
from .fault import MIN_ELEMENTS, Fault, Guess, Idea, Repair
from .fitting import at, given

CAUSE: Cause = "shift"
MAX_SHIFT = 8
# The edges of a map depend on what the padding holds, so a shifted input is judged inside them.
MARGIN = 2


def shifted(fault: Fault) -> Iterator[Idea]:
    shape = fault.actual.shape
    if not shape:
        return
    moves = [
        {axis: step}
        for size in range(1, MAX_SHIFT + 1)
        for axis, length in enumerate(shape)
        for step in (size, -size)
        if 2 * size <= length > 2
    ]
    if len(shape) == 4:
        moves += [
            {a: s, a + 1: s} for a in (1, 2) for s in (1, -1, 2, -2) if min(shape[a : a + 2]) > 4
        ]
    index = np.unravel_index(fault.sample[:: max(1, len(fault.sample) // 256)], shape)
    wanted = fault.expected[index].astype(np.float64)
    before = np.abs(fault.actual[index] - wanted)
    for move in moves:
        moved = [each + move.get(axis, 0) for axis, each in enumerate(index)]
        inside = np.all([(moved[axis] >= 0) & (moved[axis] < shape[axis]) for axis in move], axis=0)
        left = np.abs(fault.actual[tuple(each[inside] for each in moved)] - wanted[inside])
        # Most of what was wrong must be put right, and not merely cut off with the edge.
        axis, step = next(iter(move.items()))
        mended = index[axis][inside][left < before[inside] / 100]
        enough = len(mended) >= max(MIN_ELEMENTS - 2, np.count_nonzero(before) / 3)
        if enough and np.ptp(mended) and not _swaps_blocks(fault, axis, step):
            message = (
                f"the candidate's values come {abs(step)} {'later' if step > 0 else 'earlier'} "
                f"along axis {' and '.join(map(str, move))}; check padding, cropping and offsets"
            )
            yield Repair(_moved_back(fault, move), CAUSE, message)


def _swaps_blocks(fault: Fault, axis: int, step: int) -> bool:
    large = 3 * abs(step) >= fault.actual.shape[axis]
    return large and fault.repairs(np.roll(fault.actual, -step, axis))


def _moved_back(fault: Fault, move: dict[int, int]) -> Array:
    """Where the shift leaves nothing to compare, the reference's own values stand in."""
    known = np.ones(fault.actual.shape, bool) if fault.mask is None else fault.mask
    return np.where(_slid(known, move), _slid(fault.actual, move), fault.expected)


def _slid(array: Array, move: dict[int, int]) -> Array:
    """Element i is what element i + step was, or zero."""
    result = np.zeros_like(array)
    steps = [move.get(axis, 0) for axis in range(array.ndim)]
    to, source = (
        tuple(slice(max(0, sign * s), n + min(0, sign * s)) for s, n in zip(steps, array.shape))
        for sign in (-1, 1)
    )
    result[to] = array[source]
    return result


def uneven_padding(fault: Fault) -> Iterator[Idea]:
    """With a stride, the output is no shift of the right one, but the input was read as if so."""
    program, shape = fault.program, fault.actual.shape
    windows = [op for op in program.ops if is_window(op)] if program else []
    if program is None or not windows or not given(program) or len(shape) < 3:
        return
    source = next((op for op in windows[0].inputs if op.weight is None), None)
    if source is None or len(source.shape or ()) != len(shape):
        return
    last = windows[0].arguments.get("data_format") == "channels_last"
    space = range(1, len(shape) - 1) if last else range(2, len(shape))
    inner = np.zeros(shape, bool)
    margins = (min(MARGIN, n // 4) if axis in space else 0 for axis, n in enumerate(shape))
    inner[tuple(slice(margin, n - margin) for margin, n in zip(margins, shape))] = True
    if np.abs(fault.error[inner]).max() < np.abs(fault.error).max() / 100:
        yield Guess("padding", "only the edges differ; check what the padding is filled with")
        return
    for step in (-1, 1):
        trial = fault.rerun({source: _slid(program.value(source), dict.fromkeys(space, step))})
        message = (
            f"its windows start one element too {'late' if step < 0 else 'early'}; pad as the "
            "reference does, since 'same' padding is uneven at a stride over 1"
        )
        if trial is not None:
            yield Repair(np.where(inner, trial, fault.expected), CAUSE, message)


def is_window(op: Op) -> bool:
    return "conv" in op.name.lower() or "pool" in op.name.lower()


def other_indices(fault: Fault) -> Iterator[Idea]:
    """A table that is read at other rows."""
    program, site = fault.program, fault.site
    if program is None or site is None:
        return
    later = site.match.origin.tap.call > 0
    for op in program.named("embedding", "Embedding", "getitem", "index_select")[-4:]:
        indices = next((each for each in op.inputs if each.dtype.startswith("int")), None)
        if indices is None:
            yield from _other_slice(fault, op)
            continue
        cand = program.value(indices)
        rights = [each for each in _reference_indices(fault, op) if _fits(each, cand)]
        gaps = [int(np.median(each - cand)) for each in rights]
        for step in dict.fromkeys(gap for gap in (*gaps, 1, -1, 2, -2) if gap):
            cause = "cache" if later and cand.shape[-1:] == (1,) else CAUSE
            message = f"the rows that it looks up{at(op)} must be {_further(step)}"
            yield Repair({indices: np.maximum(cand + step, 0)}, cause, message)
        for right in rights:
            gap = np.atleast_2d(right - cand)
            padded = any(len(real) == len(gap) for real in site.paddings(gap.shape[-1]))
            if padded and not gap.any(axis=-1).all():
                message = f"it counts padding among the positions that it looks up{at(op)}"
                yield Repair({indices: right}, "padding", message)
            elif gap.any():
                first = tuple(np.argwhere(gap)[0])
                ref = int(np.broadcast_to(right, gap.shape)[first])
                message = f"it looks up row {ref - gap[first]} where the reference takes {ref}"
                if fault.repairs(fault.rerun({indices: right})):
                    yield Guess(CAUSE, message + at(op))


def _further(step: int) -> str:
    return f"{abs(step)} {'higher' if step > 0 else 'lower'}"


def _fits(a: Array, b: Array) -> bool:
    return all(m == n or 1 in (m, n) for m, n in zip(a.shape[::-1], b.shape[::-1]))


def _reference_indices(fault: Fault, op: Op) -> Iterator[Array]:
    assert fault.site is not None
    site = fault.site
    tables = {name for each in op.inputs for name in site.modules.equals.get(each.weight or "", ())}
    number = fault.site.match.origin.tap.call
    for module, weights in site.modules.held.items():
        if any(weight.name in tables for weight in weights):
            for call in site.trace.calls[module][number : number + 1]:
                yield from itertools.islice(call.integers.values(), 1)


def _other_slice(fault: Fault, op: Op) -> Iterator[Idea]:
    index = op.argument("index")
    parts = index if isinstance(index, tuple) else (index,)
    for place, part in enumerate(parts):
        if type(part) is int and part in (0, -1) and "float" in op.dtype:
            other = {op: {op.key("index"): (*parts[:place], -1 - part, *parts[place + 1 :])}}
            message = f"the index {part}{at(op)} must be {-1 - part}"
            yield Repair(other, CAUSE, message)
    table = op.inputs[0].weight or op.inputs[0].name in ("sin", "cos", "cat")
    for place, part in enumerate(parts) if table else ():
        if isinstance(part, slice) and isinstance(part.stop, int):
            for step in (1, 2, -1, -2):
                moved = slice((part.start or 0) + step, part.stop + step, part.step)
                edits = {op: {op.key("index"): (*parts[:place], moved, *parts[place + 1 :])}}
                message = f"the slice{at(op)} must start {_further(step)}"
                yield Repair(edits, CAUSE, message)
