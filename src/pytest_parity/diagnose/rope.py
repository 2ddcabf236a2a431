"""`rope`, and the faults of position that show through it: `cache`, `padding` and `precision`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np

from ..backends.programs import Edits
from ..core.tensors import Array
from ..verdict.causes import Cause
from .attention import Attention
from .fault import Fault, Idea, Repair, Wanted
from .fitting import at, fit
from .rope_pairs import HALVES, KEPT, PAIRS, Rotation, rotations_in, turned, turns_at

CAUSE: Cause = "rope"
_BASES = (1e4, 1e5, 5e5, 1e6, 5e4, 1e3)
# Angles that are off by less than this share of themselves were rounded, not miscomputed.
_ROUNDED = 2.0**-7


def other_rope(fault: Fault) -> Iterator[Idea]:
    program = fault.program
    # Those of the queries and the keys. Earlier ones belong to cached steps.
    rotations = rotations_in(program)[-2:] if program and program.named("mul") else []
    if not rotations:
        return
    where = at(rotations[0].op)
    styles = [style for style in (HALVES, PAIRS) if all(each.fits(style) for each in rotations)]
    for style in styles[:1]:
        other = PAIRS if style == HALVES else HALVES
        edits: Edits = {r.op: r.turned(other, r.turns(style)) for r in rotations}
        message = f"the candidate rotates {style}{where}, the reference {other}"
        yield Repair(edits, CAUSE, message)
        edits = {r.op: r.turned(style, r.turns(style).conj()) for r in rotations}
        message = f"the candidate rotates the other way{where}; change the sign of the sine"
        yield Repair(edits, CAUSE, message)
    for style in styles:
        for positions in _positions(fault, rotations):
            yield from _other_angles(fault, rotations, style, positions)


def _positions(fault: Fault, rotations: list[Rotation]) -> Iterator[Array]:
    """What the reference's positions may be, shaped to broadcast over the rotated tensors."""
    attention, shape = Attention.last(fault.program), rotations[0].before.shape
    for axis in reversed(range(len(shape) - 1)):
        length = shape[axis]
        if any(each.before.shape[axis] != length for each in rotations):
            continue
        if attention and length != attention.shape[-2]:
            continue
        along = [length if each == axis else 1 for each in range(len(shape))]
        start = attention.shape[-1] - length if attention else 0
        yield np.arange(start, start + length).reshape(along)
        for real in fault.site.paddings(start + length)[:1] if fault.site and axis else ():
            if len(real) == shape[0]:
                yield (real.cumsum(axis=1) - 1)[:, start:].reshape(-1, *along[1:])


def _other_angles(
    fault: Fault, rotations: list[Rotation], style: str, positions: Array
) -> Iterator[Idea]:
    planes = rotations[0].before.shape[-1] // 2

    def edits(frequencies: Array) -> Edits:
        return {r.op: r.turned(style, turns_at(positions, frequencies)) for r in rotations}

    def repair(trial: Array | Edits | None, frequencies: Array) -> Repair:
        wants = base_wanted(frequencies)
        return Repair(trial, *_account(rotations, style, positions, frequencies), wants=wants)

    def geometric(base: float) -> Array:
        return _geometric(base, planes)

    tables = [*_reference_frequencies(fault, range(planes, planes + 1)), *map(geometric, _BASES)]
    distances = []
    for frequencies in tables:
        trial = fault.rerun(edits(frequencies))
        if fault.distance(trial) < 1:
            yield repair(trial, frequencies)
        distances.append(fault.distance(trial))
    if min(distances) < 1 and planes > 1:
        start = math.log(_base(tables[int(np.argmin(distances))]) or _BASES[0])
        found = fit(fault, lambda log: edits(geometric(np.exp(log))), start, start + 0.05)
        if found is not None:
            frequencies = geometric(float(f"{np.exp(found):.4g}"))
            yield repair(edits(frequencies), frequencies)


def other_channels(fault: Fault) -> Iterator[Idea]:
    """The reference rotates Q and K, or the first channels of each head, and nothing else."""
    attention = Attention.last(fault.program)
    operands = attention.operands() if attention else {}
    if attention is None or not operands or attention.shape[-1] != attention.shape[-2]:
        return
    width = (next(iter(operands)).shape or (0,))[-1]
    stated = list(_reference_frequencies(fault, range(2, width // 2 + 1)))
    rotations = rotations_in(attention.program)
    if not (stated or rotations or attention.is_causal) or width % 2:
        return
    sizes = {each.before.shape[-1] for each in rotations}
    count = len(rotations)
    has = f"rotates {min(sizes)} channels in {count} tensor{'s' * (count > 1)}" if sizes else ""
    where = at(rotations[-1].op if rotations else attention.op)
    undone: Edits = {each.op: each.before for each in rotations}
    usual = [_geometric(_BASES[0], planes) for planes in (width // 2, width // 4) if planes]
    for frequencies, style in itertools.product(stated or usual, (HALVES, PAIRS)):
        turns = turns_at(np.arange(attention.shape[-1])[:, None], frequencies)
        edits = {op: _turning(undone.get(op), style, turns, axes) for op, axes in operands.items()}
        message = (
            f"the candidate {has or 'has no rotary positions'}{where}; the reference rotates "
            f"{2 * len(frequencies)} of each head's {width} channels, in the queries and the keys"
        )
        yield Repair({**undone, **edits}, CAUSE, message)


def _turning(
    plain: Array | None, style: str, turns: Array, axes: tuple[int, int]
) -> Callable[[Array], Array]:
    """Rotates the first channels of `plain`, or else of the call's own result."""

    def edit(values: Array) -> Array:
        values = np.array(values if plain is None else plain, np.float64)
        first = np.moveaxis(values, axes, (-2, -1))[..., : 2 * turns.shape[-1]]
        first[...] = turned(first, style, turns)
        return values

    return edit


def _geometric(base: float, planes: int) -> Array:
    return np.asarray(base ** (-np.arange(planes) / planes))


def _reference_frequencies(fault: Fault, planes: range) -> Iterator[Array]:
    site = fault.site
    weights = [w for w in site.modules.ref.weights if w.buffer] if site else []
    for weight in [w for w in weights if len(w.shape) == 1 and w.shape[0] in planes][:2]:
        frequencies = site.read(weight) if site else None
        if frequencies is not None:
            yield frequencies


def _base(frequencies: Array) -> float | None:
    """Of frequencies that fall geometrically from 1."""
    middle = len(frequencies) // 2
    if not middle or not 0 < frequencies[middle] < 1 or abs(frequencies[0] - 1) > KEPT:
        return None
    return math.pow(frequencies[middle], -len(frequencies) / middle)


def base_wanted(frequencies: Array) -> Wanted | None:
    base = _base(frequencies)
    return ("theta|base", float(f"{base:.4g}")) if base else None


def _time_axis(positions: Array) -> int:
    return max((axis for axis, length in enumerate(positions.shape) if length > 1), default=0)


def _account(
    rotations: list[Rotation], style: str, positions: Array, frequencies: Array
) -> tuple[Cause, str]:
    """How the candidate's angles differ from the right ones."""
    right = positions * frequencies.astype(np.float64)

    def miss(rotation: Rotation) -> Array:
        return np.asarray(np.angle(rotation.turns(style) * np.exp(-1j * right)))

    rotation = max(rotations, key=lambda each: np.abs(miss(each)).mean())
    off, where = miss(rotation), at(rotation.op)
    if np.mean(np.abs(off) <= _ROUNDED * (np.abs(right) + 1)) > 0.99:
        return "precision", f"the rotary angles{where} are rounded; compute them in float32"
    slow = len(frequencies) * 3 // 4  # a plane that turns too slowly to have come full circle
    steps = np.round(off[..., slow : slow + 1] / frequencies[slow])
    if np.mean(np.abs(np.angle(np.exp(1j * (off - steps * frequencies)))) < KEPT) > 0.99:
        worst = np.unravel_index(np.abs(steps).argmax(), steps.shape)
        ref = int(np.broadcast_to(positions, steps.shape)[worst])
        cause = "cache" if positions.min() > 0 else "padding" if len(positions) > 1 else CAUSE
        seen = f"position {ref + int(steps[worst])}{where} where the reference takes {ref}"
        remedy = {"cache": "; count the cached tokens, once", "padding": "; leave the padding out"}
        return cause, f"the candidate rotates by {seen}{remedy.get(cause, '')}"
    # From one position to the next, since a padded row may start counting anywhere.
    turns = np.moveaxis(rotation.turns(style), _time_axis(positions), 0)
    steps = np.angle(turns[1:] * turns[:-1].conj()).reshape(-1, len(frequencies))
    cand = _base(np.median(steps, axis=0)) if len(steps) else None
    base = _base(frequencies)
    if cand and base and abs(cand / base - 1) > KEPT:
        ref_base, cand_base = (f"{float(f'{each:.3g}'):,.0f}" for each in (base, cand))
        return CAUSE, f"the candidate's rotary base is {cand_base} and the reference's {ref_base}"
    return CAUSE, f"the candidate's rotary frequencies{where} are not the reference's"
