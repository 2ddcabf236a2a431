"""`rope`, and the faults of position that show through it: `cache`, `padding` and `precision`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from ..backends.programs import Edits, Op, Program
from ..core.tensors import Array
from ..phrases import count
from ..verdict.causes import Cause
from .attention import Attention, TimeAndChannels, last_attention
from .fault import Fault, FieldNamed, Idea, Repair
from .fitting import fit, rounded
from .paddings import real_positions
from .rotations import HALVES, KEPT, PAIRS, Rotation, rotations_in, turned, turns_at
from .words import at

CAUSE: Cause = "rope"
_BASES = (1e4, 1e5, 5e5, 1e6, 5e4, 1e3)  # the usual one first
# Angles that are off by less than this share of themselves were rounded, not miscomputed.
_ROUNDED = 2.0**-7
# The share of the angles that must fit a mistake for it to be named.
_NEARLY_ALL = 0.99


def other_rope(fault: Fault) -> Iterator[Idea]:
    if fault.program is None or not fault.calls_named("mul"):
        return
    # Those of the queries and the keys. Earlier ones belong to cached steps.
    rotations = rotations_in(fault.program)[-2:]
    if not rotations or _reads_a_blank_table(fault.program, rotations[0]):
        return
    styles = [style for style in (HALVES, PAIRS) if all(r.fits(style) for r in rotations)]
    if styles:
        yield from _by_the_same_angles(rotations, styles[0])
        yield from _after_the_norm(fault.program, rotations, styles[0])
    for style in styles:
        for positions in _positions(fault, rotations):
            yield from _other_frequencies(fault, RotaryTrial(rotations, style, positions))


def _reads_a_blank_table(program: Program, rotation: Rotation) -> bool:
    """Rates that were never loaded turn nothing, just as if every position were 0."""
    planes = rotation.before.shape[-1] // 2
    tables = [op for op in rotation.op.ancestry() if op.weight and op.shape == (planes,)]
    return any(not program.value(table).any() for table in tables)


def _by_the_same_angles(rotations: list[Rotation], style: str) -> Iterator[Idea]:
    where = at(rotations[0].op)
    other_style = PAIRS if style == HALVES else HALVES
    edits: Edits = {r.op: r.turned(other_style, r.turns(style)) for r in rotations}
    yield Repair(edits, CAUSE, f"the candidate rotates {style}{where}, the reference {other_style}")
    edits = {r.op: r.turned(style, r.turns(style).conj()) for r in rotations}
    message = f"the candidate rotates the other way{where}; change the sign of the sine"
    yield Repair(edits, CAUSE, message)


def _after_the_norm(program: Program, rotations: list[Rotation], style: str) -> Iterator[Idea]:
    """The gains of a norm on the queries and the keys belong before their rotation."""
    norms = [norm for r in rotations if (norm := _next_weighted_call(program, r.op))]
    if len(norms) < len(rotations):
        return
    edits: Edits = {}
    for rotation, norm in zip(rotations, norms):
        edits[rotation.op] = rotation.before
        edits[norm] = partial(turned, style=style, turns=rotation.turns(style))
    message = f"{norms[0].name}{at(norms[0])} must come before the rotation{at(rotations[0].op)}"
    yield Repair(edits, "op-order", message)


def _next_weighted_call(program: Program, source: Op) -> Op | None:
    """The first that applies a weight to what follows from `source`, and keeps its shape."""
    for op in program.ops:
        is_weighted = any(operand.weight for operand in op.inputs)
        if is_weighted and op.shape == source.shape and source in op.ancestry()[:-1]:
            return op
    return None


def _positions(fault: Fault, rotations: list[Rotation]) -> Iterator[Array]:
    """What the reference's positions may be, shaped to broadcast over the rotated tensors."""
    attention, shape = last_attention(fault.program), rotations[0].before.shape
    for axis in _possible_time_axes(rotations, attention):
        length = shape[axis]
        along = [length if index == axis else 1 for index in range(len(shape))]
        cached = attention.shape[-1] - length if attention else 0
        yield np.arange(cached, cached + length).reshape(along)
        # In a padded batch, the reference may count the real tokens alone.
        masks = real_positions(fault.site, cached + length) if fault.site and axis > 0 else []
        if masks and len(masks[0]) == shape[0]:
            yield (masks[0].cumsum(axis=1) - 1)[:, cached:].reshape(-1, *along[1:])


def _possible_time_axes(rotations: list[Rotation], attention: Attention | None) -> Iterator[int]:
    """Those along which each rotated tensor is as long as there are queries."""
    for axis in reversed(range(rotations[0].before.ndim - 1)):
        lengths = {rotation.before.shape[axis] for rotation in rotations}
        if attention:
            lengths.add(attention.shape[-2])
        if len(lengths) == 1:
            yield axis


@dataclass(frozen=True, eq=False)
class RotaryTrial:
    """The candidate's rotations, made again at these positions, with any frequencies."""

    rotations: list[Rotation]
    style: str
    positions: Array

    def edits(self, frequencies: Array) -> Edits:
        turns = turns_at(self.positions, frequencies)
        return {rotation.op: rotation.turned(self.style, turns) for rotation in self.rotations}

    def repair(self, trial: Array | Edits | None, frequencies: Array) -> Repair:
        return Repair(trial, *self._account(frequencies), wants=base_wanted(frequencies))

    def _account(self, frequencies: Array) -> tuple[Cause, str]:
        """How the candidate's angles differ from the right ones."""
        right = self.positions * frequencies.astype(np.float64)
        misses = {r: np.angle(r.turns(self.style) * np.exp(-1j * right)) for r in self.rotations}
        worst = max(misses, key=lambda rotation: np.abs(misses[rotation]).mean())
        miss, where = misses[worst], at(worst.op)
        is_small = np.mean(np.abs(miss) <= _ROUNDED * (np.abs(right) + 1)) > _NEARLY_ALL
        # Another scaling leaves the fast planes as they are, and rounding spares none.
        fast, slow = np.array_split(np.abs(miss), 2, axis=-1)
        if is_small and fast.max() >= slow.max(initial=0) / 2:
            return "precision", f"the rotary angles{where} are rounded; compute them in float32"
        shifts = _as_whole_positions(miss, frequencies)
        if shifts is not None:
            return self._other_positions(shifts, where)
        cand, ref = self._base_of(worst, len(frequencies)), _base(frequencies)
        if cand and ref and abs(cand / ref - 1) > KEPT:
            bases = f"{rounded(cand, 3):,.0f} and the reference's {rounded(ref, 3):,.0f}"
            return CAUSE, f"the candidate's rotary base is {bases}"
        return CAUSE, f"the candidate's rotary frequencies{where} are not the reference's"

    def _other_positions(self, shifts: Array, where: str) -> tuple[Cause, str]:
        farthest = np.unravel_index(np.abs(shifts).argmax(), shifts.shape)
        ref = int(np.broadcast_to(self.positions, shifts.shape)[farthest])
        cand = ref + int(shifts[farthest])
        message = f"the candidate rotates by position {cand}{where} where the reference takes {ref}"
        if self.positions.min() > 0:
            return "cache", f"{message}; count the cached tokens, once"
        if len(self.positions) > 1:  # each row has its own
            return "padding", f"{message}; leave the padding out"
        return CAUSE, message

    def _base_of(self, rotation: Rotation, planes: int) -> float | None:
        """From one position to the next, since a padded row may start counting anywhere."""
        long_axes = [axis for axis, length in enumerate(self.positions.shape) if length > 1]
        turns = np.moveaxis(rotation.turns(self.style), max(long_axes, default=0), 0)
        steps = np.angle(turns[1:] * turns[:-1].conj()).reshape(-1, planes)
        return _base(np.median(steps, axis=0)) if len(steps) else None


def _as_whole_positions(miss: Array, frequencies: Array) -> Array | None:
    """By how many positions each token is off, if that accounts for the miss in every plane."""
    slow = len(frequencies) * 3 // 4  # a plane that turns too slowly to have come full circle
    shifts: Array = np.round(miss[..., slow : slow + 1] / frequencies[slow])
    left = np.angle(np.exp(1j * (miss - shifts * frequencies)))
    return shifts if np.mean(np.abs(left) < KEPT) > _NEARLY_ALL else None


def _other_frequencies(fault: Fault, rotary: RotaryTrial) -> Iterator[Idea]:
    """The reference's table, then the usual bases, and then a base fitted from the best of them."""
    planes = rotary.rotations[0].before.shape[-1] // 2
    tables = [*_ref_frequencies(fault, {planes}), *(_geometric(base, planes) for base in _BASES)]
    distances = []
    for frequencies in tables:
        trial = fault.rerun(rotary.edits(frequencies))
        distances.append(fault.distance(trial))
        if distances[-1] < 1:
            yield rotary.repair(trial, frequencies)
    if min(distances) >= 1 or planes == 1:
        return

    def with_log_of_base(log: float) -> Edits:
        return rotary.edits(_geometric(np.exp(log), planes))

    best = tables[int(np.argmin(distances))]
    start = math.log(_base(best) or _BASES[0])
    log = fit(fault, with_log_of_base, start, start + 0.05)
    if log is not None:
        frequencies = _geometric(rounded(np.exp(log), 4), planes)
        yield rotary.repair(rotary.edits(frequencies), frequencies)


def other_channels(fault: Fault) -> Iterator[Idea]:
    """The reference rotates Q and K, or the first channels of each head, and nothing else."""
    attention = last_attention(fault.program)
    if attention is None or attention.shape[-1] != attention.shape[-2]:
        return
    operands = attention.operands()
    if not operands:
        return
    queries = next(iter(operands))
    width = queries.shape[-1] if queries.shape else 0
    rotations = rotations_in(attention.program)
    where = at(rotations[-1].op if rotations else attention.op)
    undone: Edits = {rotation.op: rotation.before for rotation in rotations}
    tables = _tables_for_a_head(fault, attention, width, rotates=bool(rotations))
    for frequencies, style in itertools.product(tables, (HALVES, PAIRS)):
        turns = turns_at(np.arange(attention.shape[-1])[:, None], frequencies)
        edits = {op: _turning(undone.get(op), style, turns, axes) for op, axes in operands.items()}
        message = (
            f"the candidate {_rotations_in_words(rotations)}{where}; the reference rotates "
            f"{2 * len(frequencies)} of each head's {width} channels, in the queries and the keys"
        )
        yield Repair({**undone, **edits}, CAUSE, message)


def _tables_for_a_head(
    fault: Fault, attention: Attention, width: int, rotates: bool
) -> list[Array]:
    """The reference's frequencies, or else the usual ones for all of a head and for half of it."""
    if width % 2:
        return []
    stated = _ref_frequencies(fault, set(range(2, width // 2 + 1)))
    if stated:
        return stated
    # With no table and no rotation to go by, only a decoder is taken to have rotary positions.
    if not (rotates or attention.is_causal):
        return []
    return [_geometric(_BASES[0], planes) for planes in (width // 2, width // 4) if planes]


def _rotations_in_words(rotations: list[Rotation]) -> str:
    if not rotations:
        return "has no rotary positions"
    channels = min(rotation.before.shape[-1] for rotation in rotations)
    return f"rotates {channels} channels in {count(len(rotations), 'tensor')}"


def _turning(
    plain: Array | None, style: str, turns: Array, axes: TimeAndChannels
) -> Callable[[Array], Array]:
    """Rotates the first channels of `plain`, or else of the call's own result."""

    def edit(values: Array) -> Array:
        values = np.array(values if plain is None else plain, np.float64)
        first = np.moveaxis(values, axes, (-2, -1))[..., : 2 * turns.shape[-1]]
        first[...] = turned(first, style, turns)
        return values

    return edit


def _ref_frequencies(fault: Fault, lengths: set[int]) -> list[Array]:
    """The reference's first two buffers that are vectors of such a length."""
    site = fault.site
    if site is None:
        return []
    vectors = [w for w in site.modules.ref.weights if w.buffer and len(w.shape) == 1]
    tables = [weight for weight in vectors if weight.size in lengths][:2]
    return [values for values in map(site.read, tables) if values is not None]


def _geometric(base: float, planes: int) -> Array:
    return np.asarray(base ** (-np.arange(planes) / planes))


def _base(frequencies: Array) -> float | None:
    """Of frequencies that fall geometrically from 1."""
    middle = len(frequencies) // 2
    if not middle or not 0 < frequencies[middle] < 1 or abs(frequencies[0] - 1) > KEPT:
        return None
    return math.pow(frequencies[middle], -len(frequencies) / middle)


def base_wanted(frequencies: Array) -> FieldNamed | None:
    base = _base(frequencies)
    return FieldNamed("theta|base", rounded(base, 4)) if base else None
