"""`rope`, and the faults of position that show through it: `cache`, `padding` and `precision`.

A rotation is known by what it does, however it is written: it keeps the length of every head.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..frameworks.programs import Edits, Op, Program
from ..numerics.tensors import Array
from .attention import Attention
from .evidence import Evidence, Explanation
from .fitting import at, fit

CAUSE = "rope"
HALVES, PAIRS = "the two halves of each head", "neighbouring pairs"
_BASES = (1e4, 1e5, 5e5, 1e6, 5e4, 1e3)
# Lengths are kept to within this, even by tables in 16 bits.
_KEPT = 1e-2
# Angles that are off by less than this share of themselves were rounded, not miscomputed.
_ROUNDED = 2.0**-7


@dataclass(frozen=True, eq=False)
class Rotation:
    op: Op
    before: Array
    after: Array

    def planes(self, style: str) -> tuple[Array, Array]:
        return _as_complex(self.before, style), _as_complex(self.after, style)

    def fits(self, style: str) -> bool:
        before, after = map(np.abs, self.planes(style))
        return bool(np.abs(before - after).max() <= _KEPT * before.max())

    def turns(self, style: str) -> Array:
        """The unit number by which each plane was multiplied."""
        before, after = self.planes(style)
        return np.asarray(np.exp(1j * np.angle(after * before.conj())))

    def turned(self, style: str, turns: Array) -> Array:
        planes = _as_complex(self.before, style) * turns
        if style == HALVES:
            return np.concatenate([planes.real, planes.imag], axis=-1)
        return np.stack([planes.real, planes.imag], axis=-1).reshape(self.before.shape)


def _as_complex(array: Array, style: str) -> Array:
    real, imag = (
        np.split(array, 2, axis=-1) if style == HALVES else (array[..., ::2], array[..., 1::2])
    )
    return np.asarray(real + 1j * imag.astype(np.float64))


def _rotations(program: Program) -> list[Rotation]:
    """The last two: of the queries and the keys. Earlier ones are those of cached steps."""
    found: list[Rotation] = []
    for op in program.named("add", "sub", "cat", "flatten", "reshape", "view", "setitem"):
        shape = op.shape or ()
        if len(shape) < 3 or shape[-1] % 2 or "float" not in op.dtype:
            continue
        ancestry = op.ancestry()[:-1]
        # At position 0 a turn changes nothing, so each half of it passes for one as well.
        inner = [rotation for rotation in found if rotation.op in ancestry]
        if inner and any(2 * each.before.shape[-1] != shape[-1] for each in inner):
            continue
        products = [each for each in ancestry if each.name == "mul"]
        for source in (each for each in ancestry if each.shape == shape and "float" in each.dtype):
            if any(source in product.ancestry()[:-1] for product in products):
                rotation = Rotation(op, program.value(source), program.value(op))
                if rotation.fits(HALVES) or rotation.fits(PAIRS):
                    found = [each for each in found if each not in inner] + [rotation]
                    break
    return found[-2:]


def other_rotation(evidence: Evidence) -> Iterator[Explanation]:
    program = evidence.program
    rotations = _rotations(program) if program and program.named("mul") else []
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
        # In float32, as references take them: at a late position, that rounding is felt.
        angles = positions.astype(np.float32) * rates.astype(np.float32)
        return {r.op: r.turned(style, np.exp(1j * angles.astype(np.float64))) for r in rotations}

    def geometric(base: float) -> Array:
        return np.asarray(base ** (-np.arange(planes) / planes))

    tables = [*_reference_rates(evidence, planes), *map(geometric, _BASES)]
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


def _reference_rates(evidence: Evidence, planes: int) -> Iterator[Array]:
    site = evidence.site
    weights = [w for w in site.search.ours.weights if w.buffer] if site else []
    for weight in [w for w in weights if w.shape == (planes,)][:2]:
        rates = site.read(weight) if site else None
        if rates is not None:
            yield rates


def _base(rates: Array) -> float | None:
    """Of rates that fall geometrically from 1."""
    middle = len(rates) // 2
    if not middle or not 0 < rates[middle] < 1 or abs(rates[0] - 1) > _KEPT:
        return None
    return math.pow(rates[middle], -len(rates) / middle)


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
    if np.mean(np.abs(np.angle(np.exp(1j * (off - steps * rates)))) < _KEPT) > 0.99:
        worst = np.unravel_index(np.abs(steps).argmax(), steps.shape)
        ours = int(np.broadcast_to(positions, steps.shape)[worst])
        cause = "cache" if positions.min() > 0 else "padding" if len(positions) > 1 else CAUSE
        seen = f"position {ours + int(steps[worst])}{where} where the reference takes {ours}"
        remedy = {"cache": "; count the cached tokens, once", "padding": "; leave the padding out"}
        return cause, f"the candidate rotates by {seen}{remedy.get(cause, '')}"
    first = np.broadcast_to(positions, off.shape)[..., 0] == 1
    theirs = (
        _base(np.median(np.angle(rotation.turns(style)[first]), axis=0)) if first.any() else None
    )
    base = _base(rates)
    if theirs and base and abs(theirs / base - 1) > _KEPT:
        ours_base, their_base = (f"{float(f'{each:.3g}'):,.0f}" for each in (base, theirs))
        return CAUSE, f"the candidate's rotary base is {their_base} and the reference's {ours_base}"
    return CAUSE, f"the candidate's rotary rates{where} are not the reference's"
