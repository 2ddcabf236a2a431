"""`rope`, and the faults of position that show through it: `cache`, `padding` and `precision`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np

from ..frameworks.programs import Edits
from ..numerics.tensors import Array
from .attention import Attention
from .evidence import Evidence, Explanation
from .fitting import at, fit
from .rotations import HALVES, KEPT, PAIRS, Rotation, rotations_in, turned, turns_at

CAUSE = "rope"
_BASES = (1e4, 1e5, 5e5, 1e6, 5e4, 1e3)
# Angles that are off by less than this share of themselves were rounded, not miscomputed.
_ROUNDED = 2.0**-7


def other_rotation(evidence: Evidence) -> Iterator[Explanation]:
    program = evidence.program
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
        yield from evidence.edited(edits, CAUSE, message)
        edits = {r.op: r.turned(style, r.turns(style).conj()) for r in rotations}
        message = f"the candidate rotates the other way{where}; change the sign of the sine"
        yield from evidence.edited(edits, CAUSE, message)
    for style in styles:
        for positions in _positions(evidence, rotations):
            yield from _other_angles(evidence, rotations, style, positions)


def _positions(evidence: Evidence, rotations: list[Rotation]) -> Iterator[Array]:
    """What the reference's positions may be, shaped to broadcast over the rotated tensors."""
    attention, shape = Attention.last(evidence.program), rotations[0].before.shape
    for axis in reversed(range(len(shape) - 1)):
        length = shape[axis]
        if any(each.before.shape[axis] != length for each in rotations):
            continue
        if attention and length != attention.shape[-2]:
            continue
        along = [length if each == axis else 1 for each in range(len(shape))]
        start = attention.shape[-1] - length if attention else 0
        yield np.arange(start, start + length).reshape(along)
        for real in evidence.site.paddings(start + length)[:1] if evidence.site and axis else ():
            if len(real) == shape[0]:
                yield (real.cumsum(axis=1) - 1)[:, start:].reshape(-1, *along[1:])


def _other_angles(
    evidence: Evidence, rotations: list[Rotation], style: str, positions: Array
) -> Iterator[Explanation]:
    planes = rotations[0].before.shape[-1] // 2

    def edits(rates: Array) -> Edits:
        return {r.op: r.turned(style, turns_at(positions, rates)) for r in rotations}

    def geometric(base: float) -> Array:
        return _geometric(base, planes)

    tables = [*_reference_rates(evidence, range(planes, planes + 1)), *map(geometric, _BASES)]
    distances = []
    for rates in tables:
        trial = evidence.rerun(edits(rates))
        if evidence.distance(trial) < 1:
            yield from evidence.tried(trial, *_account(rotations, style, positions, rates))
        distances.append(evidence.distance(trial))
    if min(distances) < 1 and planes > 1:
        start = math.log(_base(tables[int(np.argmin(distances))]) or _BASES[0])
        found = fit(evidence, lambda log: edits(geometric(np.exp(log))), start, start + 0.05)
        if found is not None:
            rates = geometric(float(f"{np.exp(found):.4g}"))
            yield from evidence.edited(edits(rates), *_account(rotations, style, positions, rates))


def other_channels(evidence: Evidence) -> Iterator[Explanation]:
    """The reference rotates Q and K, or the first channels of each head, and nothing else."""
    attention = Attention.last(evidence.program)
    operands = attention.operands() if attention else {}
    if attention is None or not operands or attention.shape[-1] != attention.shape[-2]:
        return
    width = (next(iter(operands)).shape or (0,))[-1]
    stated = list(_reference_rates(evidence, range(2, width // 2 + 1)))
    rotations = rotations_in(attention.program)
    if not (stated or rotations or attention.is_causal) or width % 2:
        return
    sizes = {each.before.shape[-1] for each in rotations}
    count = len(rotations)
    has = f"rotates {min(sizes)} channels in {count} tensor{'s' * (count > 1)}" if sizes else ""
    where = at(rotations[-1].op if rotations else attention.op)
    undone: Edits = {each.op: each.before for each in rotations}
    usual = [_geometric(_BASES[0], planes) for planes in (width // 2, width // 4) if planes]
    for rates, style in itertools.product(stated or usual, (HALVES, PAIRS)):
        turns = turns_at(np.arange(attention.shape[-1])[:, None], rates)
        edits = {op: _turning(undone.get(op), style, turns, axes) for op, axes in operands.items()}
        message = (
            f"the candidate {has or 'has no rotary positions'}{where}; the reference rotates "
            f"{2 * len(rates)} of each head's {width} channels, in the queries and the keys"
        )
        yield from evidence.edited({**undone, **edits}, CAUSE, message)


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


def _reference_rates(evidence: Evidence, planes: range) -> Iterator[Array]:
    site = evidence.site
    weights = [w for w in site.search.ours.weights if w.buffer] if site else []
    for weight in [w for w in weights if len(w.shape) == 1 and w.shape[0] in planes][:2]:
        rates = site.read(weight) if site else None
        if rates is not None:
            yield rates


def _base(rates: Array) -> float | None:
    """Of rates that fall geometrically from 1."""
    middle = len(rates) // 2
    if not middle or not 0 < rates[middle] < 1 or abs(rates[0] - 1) > KEPT:
        return None
    return math.pow(rates[middle], -len(rates) / middle)


def _time_axis(positions: Array) -> int:
    return max((axis for axis, length in enumerate(positions.shape) if length > 1), default=0)


def _account(
    rotations: list[Rotation], style: str, positions: Array, rates: Array
) -> tuple[str, str]:
    """How the candidate's angles differ from the right ones."""
    right = positions * rates.astype(np.float64)

    def miss(rotation: Rotation) -> Array:
        return np.asarray(np.angle(rotation.turns(style) * np.exp(-1j * right)))

    rotation = max(rotations, key=lambda each: np.abs(miss(each)).mean())
    off, where = miss(rotation), at(rotation.op)
    if np.mean(np.abs(off) <= _ROUNDED * (np.abs(right) + 1)) > 0.99:
        return "precision", f"the rotary angles{where} are rounded; compute them in float32"
    slow = len(rates) * 3 // 4  # a plane that turns too slowly to have come full circle
    steps = np.round(off[..., slow : slow + 1] / rates[slow])
    if np.mean(np.abs(np.angle(np.exp(1j * (off - steps * rates)))) < KEPT) > 0.99:
        worst = np.unravel_index(np.abs(steps).argmax(), steps.shape)
        ours = int(np.broadcast_to(positions, steps.shape)[worst])
        cause = "cache" if positions.min() > 0 else "padding" if len(positions) > 1 else CAUSE
        seen = f"position {ours + int(steps[worst])}{where} where the reference takes {ours}"
        remedy = {"cache": "; count the cached tokens, once", "padding": "; leave the padding out"}
        return cause, f"the candidate rotates by {seen}{remedy.get(cause, '')}"
    # From one position to the next, since a padded row may start counting anywhere.
    turns = np.moveaxis(rotation.turns(style), _time_axis(positions), 0)
    steps = np.angle(turns[1:] * turns[:-1].conj()).reshape(-1, len(rates))
    theirs = _base(np.median(steps, axis=0)) if len(steps) else None
    base = _base(rates)
    if theirs and base and abs(theirs / base - 1) > KEPT:
        ours_base, their_base = (f"{float(f'{each:.3g}'):,.0f}" for each in (base, theirs))
        return CAUSE, f"the candidate's rotary base is {their_base} and the reference's {ours_base}"
    return CAUSE, f"the candidate's rotary rates{where} are not the reference's"
