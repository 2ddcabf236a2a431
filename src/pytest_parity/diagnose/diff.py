"""Pairs the two sides' operations by the values that they give, and finds where they part.

A result is known by its sorted values, which no layout and no repetition changes. What is unpaired
before a later agreement is only another spelling, so the suspects are found by walking back from
the wrong tensor through unpaired results alone. A result that is paired but lies in another order
may hide a wrong permutation, so the moves that led to it stay weak suspects.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice, product

import numpy as np

from ..backends.programs import Step
from ..core.masks import visible
from ..core.relative_error import SENTINEL
from ..core.tensors import Array, Tensor
from ..core.thresholds import FACTOR, SAME_RESULT
from .site import Site

BINS = 64
# Enough to tell tokens apart, and the lists of them that are held against each other.
CHANNELS, MAX_LISTS = 8, 60
# Of a longer segment, such as a loop over many steps, only the first are paired.
MAX_STEPS = 3000
# Set a mask's profile far from any other.
_MASK = 1e30


@dataclass(frozen=True)
class Side:
    label: str
    steps: list[Step]
    partners: dict[int, list[int]]  # the other side's steps that hold the same values
    suspects: list[int]  # in the order of execution, as all these are
    weak: list[int]  # moves whose values are right, perhaps in a wrong order
    masks: frozenset[int]

    @cached_property
    def first(self) -> list[int]:
        """The suspects that no other comes before, those on the data's own path first.

        A mask or a table that is spelled another way does not hide what reads it.
        """
        suspects, tainted, first = set(self.suspects), set[int](), []
        for index, step in enumerate(self.steps):
            on_path = index in self.data
            after = any(each in tainted and (each in self.data) == on_path for each in step.inputs)
            if after or (index in suspects and step.name != "given"):
                tainted.add(index)
                first += [index] * (not after)
        return sorted(first, key=lambda index: index not in self.data)

    @cached_property
    def data(self) -> set[int]:
        """The floats that come from an activation."""
        found = set[int]()
        for index, step in enumerate(self.steps):
            floats = step.value is not None and "float" in step.value.dtype and step.value.size > 1
            given = step.name == "given" and floats and not step.weight and index not in self.masks
            if given or ((floats or step.value is None) and not found.isdisjoint(step.inputs)):
                found.add(index)
        return found

    def ancestry(self, ends: Iterable[int]) -> set[int]:
        found = set(ends)
        for index in reversed(range(len(self.steps))):
            found.update(self.steps[index].inputs if index in found else ())
        return found

    def before(self, ends: Collection[int]) -> Side:
        """With only the suspects that lead to these steps."""
        kept = self.ancestry(ends)
        suspects, weak = ([i for i in each if i in kept] for each in (self.suspects, self.weak))
        return replace(self, suspects=suspects, weak=weak)

    def values(self, index: int) -> Array | None:
        value = self.steps[index].value
        return None if value is None else value.values()


@dataclass(frozen=True)
class Diff:
    ref: Side
    cand: Side

    @property
    def shares_nothing(self) -> bool:
        """Each side takes several steps, of which none gives a value that the other has."""
        sides = self.ref, self.cand
        several = all(len({s.steps[i].stack[:1] for i in s.suspects}) > 3 for s in sides)
        inputs = {i for i, step in enumerate(self.cand.steps) if step.name == "given"}
        for index, step in enumerate(self.cand.steps):
            if step.name in MOVES and inputs.issuperset(step.inputs):
                inputs.add(index)
        return several and inputs.issuperset(self.cand.partners)


# These only move values about.
MOVES = frozenset(
    "view reshape transpose permute contiguous t T mT flip roll getitem item clone detach to "  # noqa: SIM905
    "float double type type_as expand flatten cat stack split chunk unbind squeeze unsqueeze "
    "unflatten view_as reshape_as slice".split()
)


def diff_of(site: Site, error: float) -> Diff:
    """`error` is that of the wrong tensor, relative to its size."""
    listings = site.ref_operations(), site.operations
    ref, cand = (each.steps({}) if each else [] for each in listings)
    # Rounding must not part two results, and the fault must.
    limit = max(FACTOR * site.roundoff, min(SAME_RESULT, np.nan_to_num(error, nan=1) / 100))
    plain = _diff(site, ref, cand, limit)
    # Ports fill their padding in their own ways, and then nothing pairs until it is the same.
    masks = [_padding(site, each) for each in (ref, cand)] if ref and cand and site.masks else []
    if not any(masks):
        return plain
    ref, cand = (each.steps(own) if each else [] for each, own in zip(listings, masks))
    zeroed = _diff(site, ref, cand, limit)
    still_wrong = len(ref) - 1 not in zeroed.cand.partners.get(len(cand) - 1, ())
    return zeroed if still_wrong and len(zeroed.cand.suspects) < len(plain.cand.suspects) else plain


def _padding(site: Site, steps: list[Step]) -> dict[int, Tensor]:
    """For each given activation that has some: where it counts."""
    found = {}
    for step in steps:
        if step.name == "given" and step.value and step.op is not None and not step.weight:
            link = site.identify(step.value.values()) if "float" in step.value.dtype else None
            if link and link.has_padding(site.masks):
                mask = np.broadcast_to(site.masks[link.activation.index], link.activation.shape)
                found[step.op] = Tensor.of(link.alignment.whole(mask, step.value.shape))
    return found


def _diff(site: Site, ref: list[Step], cand: list[Step], limit: float) -> Diff:
    of_ref, of_cand = ([_profile(step) for step in each[:MAX_STEPS]] for each in (ref, cand))
    pairs = _equal(of_ref, of_cand, limit)
    pairs += _gathered(ref, cand, pairs, limit)
    for c, step in enumerate(cand):
        equals = site.modules.equals.get(step.weight or "", ())
        pairs += [(r, c) for r, other in enumerate(ref if equals else ()) if other.weight in equals]
    return Diff(
        _side("reference", ref, cand, pairs, of_ref, limit),
        _side("candidate", cand, ref, [(c, r) for r, c in pairs], of_cand, limit),
    )


def _profile(step: Step) -> Array | None:
    """The means of its sorted values in equal bins, and the shares that are masked or overflow."""
    values = step.value.values() if step.value else None
    if values is None or not values.size or values.dtype.kind not in "biufc":
        return None
    if values.dtype.kind == "c":
        values = np.stack([values.real, values.imag])
    if (shown := visible(values)) is not None:
        share = float(shown.mean())
        return np.append(np.full(BINS, _MASK), [min(share, 1 - share), 0])
    kept = np.sort(values[np.abs(values) < SENTINEL] if values.dtype.kind == "f" else values, None)
    if not kept.size:
        kept = np.sort(np.nan_to_num(values), None)
    sums, edges = np.append(0, kept.cumsum(dtype=float)), np.linspace(0, kept.size, BINS + 1)
    whole = np.minimum(edges.astype(int), kept.size - 1)
    means = np.diff(sums[whole] + (edges - whole) * kept[whole]) * (BINS / kept.size)
    overflowed = (~(values < SENTINEL)).mean() if kept.size < values.size else 0
    return np.append(means, [1 - kept.size / values.size, overflowed])


def _equal(
    ref: list[Array | None], cand: list[Array | None], limit: float
) -> list[tuple[int, int]]:
    known = [index for index, each in enumerate(ref) if each is not None]
    table = np.array([ref[index] for index in known]).reshape(-1, BINS + 2)
    pairs = []
    for c, profile in enumerate(cand):
        if profile is not None:
            near = np.abs(table - profile)[:, :BINS].max(1) <= limit * np.abs(profile[:BINS]).max()
            near &= np.abs(table[:, BINS:] - profile[BINS:]).max(1) < 1e-9
            pairs += [(known[r], c) for r in np.flatnonzero(near)]
    return pairs


def _gathered(
    ref: list[Step], cand: list[Step], pairs: list[tuple[int, int]], limit: float
) -> Iterator[tuple[int, int]]:
    """Lists of tokens of which one holds all the other's rows, as an expert's are among all."""

    def lists(steps: list[Step], paired: set[int]) -> list[tuple[int, Array]]:
        own = (
            (i, step.value) for i, step in enumerate(steps) if i not in paired and not step.weight
        )
        found = (
            (i, t.values())
            for i, t in own
            if t and t.size and len(t.shape) == 2 and "float" in t.dtype
        )
        return [
            (i, rows[:, :CHANNELS])
            for i, rows in islice(found, MAX_LISTS)
            if rows.shape[1] >= CHANNELS
        ]

    of_ref, of_cand = (lists(s, {p[side] for p in pairs}) for side, s in enumerate((ref, cand)))
    for (r, a), (c, b) in product(of_ref, of_cand):
        few, many = sorted((a, b), key=len)
        probes, scale = few[[0, len(few) // 2, -1], None], np.abs(few).max()
        if len(few) < len(many) and np.abs(probes - many).max(2).min(1).max() < limit * scale:
            yield r, c


def _side(
    label: str,
    steps: list[Step],
    others: list[Step],
    pairs: list[tuple[int, int]],
    profiles: list[Array | None],
    limit: float,
) -> Side:
    partners: dict[int, list[int]] = {}
    for own, other in pairs:
        partners.setdefault(own, []).append(other)
    last = len(steps) - 1
    open_, closed = {last}, set[int]()  # reached through unpaired results alone, or not
    suspects, weak = [], []
    for index in reversed(range(len(steps))):
        step = steps[index]
        if index not in open_ and index not in closed:
            continue
        if index in partners and index != last:
            if not any(_lie_alike(step, others[each], limit) for each in partners[index]):
                weak += [index] * bool(
                    step.name in MOVES or not step.inputs or _is_mask(profiles, index)
                )
                closed.update(step.inputs)
        elif index in open_:
            suspects += [index] * (step.value is not None or index == last)
            open_.update(step.inputs)
        elif step.value is None:
            closed.update(step.inputs)
    masks = frozenset(index for index in range(len(profiles)) if _is_mask(profiles, index))
    return Side(label, steps, partners, suspects[::-1], weak[::-1], masks)


def _is_mask(profiles: list[Array | None], index: int) -> bool:
    profile = profiles[index] if index < len(profiles) else None
    return profile is not None and bool(profile[0] == _MASK)


def _lie_alike(one: Step, other: Step, limit: float) -> bool:
    if one.value is None or other.value is None:
        return True
    a, b = one.value.values(), other.value.values()
    if a.shape != b.shape:
        return False
    a, b = (
        np.clip(np.nan_to_num(each.astype(complex).real), -SENTINEL, SENTINEL) for each in (a, b)
    )
    return bool(np.linalg.norm(a - b) <= BINS * limit * np.linalg.norm(a[np.abs(a) < SENTINEL]))
