"""Finds where the two sides' operations part, once they are paired by the values that they give.

What is unpaired before a later agreement is only another spelling, so the suspects are found by
walking back from the wrong tensor through unpaired results alone. A result that is paired but lies
in another order may hide a wrong permutation, so the moves that led to it stay weak suspects.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np

from ..backends.programs import ListedOp
from ..core.tensors import Array, Tensor
from ..core.thresholds import FACTOR, SAME_RESULT
from .calls import GIVEN, MOVES
from .same_values import (
    SortedValues,
    equal_results,
    equal_weights,
    gathered_tokens,
    lie_alike,
    sorted_values,
)
from .site import Site


@dataclass(frozen=True)
class PairedSteps:
    """One side's steps. Each is known by its index, and they are listed as they ran."""

    label: str  # "reference" or "candidate"
    steps: list[ListedOp]
    partners: dict[int, list[int]]  # the other side's steps that hold the same values
    masks: frozenset[int]
    suspects: list[int] = field(default_factory=list)
    weak: list[int] = field(default_factory=list)  # right values, perhaps in a wrong order
    known_data: set[int] | None = None  # for a whole run, whose data need not be given as floats

    @cached_property
    def first(self) -> list[int]:
        """The suspects that no other comes before, those on the data's own path first.

        A mask or a table that is spelled another way does not hide what reads it.
        """
        suspects = set(self.suspects)
        tainted: set[int] = set()
        first = []
        for index, step in enumerate(self.steps):
            is_data = index in self.data
            same_path = [source for source in step.inputs if (source in self.data) == is_data]
            if not tainted.isdisjoint(same_path):
                tainted.add(index)
            elif index in suspects and not only_hands_on(step):
                tainted.add(index)
                first.append(index)
        return sorted(first, key=lambda index: index not in self.data)

    @cached_property
    def data(self) -> set[int]:
        """The floats that come from an activation."""
        if self.known_data is not None:
            return self.known_data
        data: set[int] = set()
        for index, step in enumerate(self.steps):
            floats = _holds_floats(step)
            if step.name == GIVEN and floats and not step.weight and index not in self.masks:
                data.add(index)
            # A result that is not listed, such as a tuple, may hold some.
            if (floats or step.value is None) and not data.isdisjoint(step.inputs):
                data.add(index)
        return data

    def at(self, indices: Iterable[int]) -> list[ListedOp]:
        return [self.steps[index] for index in indices]

    def computed(self, indices: Iterable[int]) -> list[int]:
        """Of these steps, those that read another."""
        return [index for index in indices if self.steps[index].inputs]

    def read_by(self, indices: Iterable[int]) -> list[int]:
        """The inputs of these steps."""
        return [source for index in indices for source in self.steps[index].inputs]

    def ancestry(self, end: int) -> set[int]:
        """This step and all that it depends on."""
        ancestry = {end}
        for index in reversed(range(len(self.steps))):
            if index in ancestry:
                ancestry.update(self.steps[index].inputs)
        return ancestry

    def up_to(self, end: int) -> PairedSteps:
        """With only the suspects that lead to this step."""
        kept = self.ancestry(end)
        suspects = [index for index in self.suspects if index in kept]
        weak = [index for index in self.weak if index in kept]
        return replace(self, suspects=suspects, weak=weak)

    def values(self, index: int) -> Array | None:
        value = self.steps[index].value
        return None if value is None else value.values()


def _holds_floats(step: ListedOp) -> bool:
    return step.value is not None and "float" in step.value.dtype and step.value.size > 1


def only_hands_on(step: ListedOp) -> bool:
    """A tensor that is given, or a dropout that is off. Neither can make a value wrong."""
    is_off = step.literals.get("training") is False or step.literals.get("p") == 0
    return step.name == GIVEN or ("dropout" in step.name and is_off)


def does_arithmetic(step: ListedOp) -> bool:
    return not only_hands_on(step) and step.name not in MOVES


@dataclass(frozen=True)
class Diff:
    ref: PairedSteps
    cand: PairedSteps

    @property
    def has_both_sides(self) -> bool:
        """A recording or a dump lists no operations."""
        return bool(self.ref.steps and self.cand.steps)

    @property
    def shares_nothing(self) -> bool:
        """Each side takes several steps, of which none gives a value that the other has."""
        if min(_suspect_lines(self.ref), _suspect_lines(self.cand)) <= 3:
            return False
        inputs: set[int] = set()  # as they were given, or only moved about
        for index, step in enumerate(self.cand.steps):
            if step.name == GIVEN or (step.name in MOVES and inputs.issuperset(step.inputs)):
                inputs.add(index)
        return inputs.issuperset(self.cand.partners)

    @property
    def results_agree(self) -> bool:
        ref_result, cand_result = len(self.ref.steps) - 1, len(self.cand.steps) - 1
        return ref_result in self.cand.partners.get(cand_result, ())


def _suspect_lines(side: PairedSteps) -> int:
    return len({step.stack[:1] for step in side.at(side.suspects)})


def diff_of(site: Site, error: float) -> Diff:
    """`error` is that of the wrong tensor, relative to its size."""
    ref_listing, cand_listing = site.ref_operations(), site.operations
    ref = ref_listing.steps({}) if ref_listing else []
    cand = cand_listing.steps({}) if cand_listing else []
    # Rounding must not part two results, and the fault must.
    limit = max(FACTOR * site.roundoff, min(SAME_RESULT, np.nan_to_num(error, nan=1) / 100))
    plain = _diff(site, ref, cand, limit)
    if ref_listing is None or cand_listing is None or not (plain.has_both_sides and site.masks):
        return plain

    # Ports fill their padding in their own ways, and then nothing pairs until it is the same.
    ref_masks, cand_masks = _padding(site, ref), _padding(site, cand)
    if not (ref_masks or cand_masks):
        return plain
    zeroed = _diff(site, ref_listing.steps(ref_masks), cand_listing.steps(cand_masks), limit)
    if zeroed.results_agree:  # the fault lies in the padding, and zeroing that has hidden it
        return plain
    return zeroed if len(zeroed.cand.suspects) < len(plain.cand.suspects) else plain


def _padding(site: Site, steps: list[ListedOp]) -> dict[int, Tensor]:
    """For each given activation that has some: where it counts."""
    masks = {}
    for step in steps:
        value = step.value
        if step.name != GIVEN or step.weight or step.op is None:
            continue
        if value is None or "float" not in value.dtype:
            continue
        link = site.identify(value.values())
        if link and link.has_padding(site.masks):
            mask = np.broadcast_to(site.masks[link.activation.index], link.activation.shape)
            masks[step.op] = Tensor.of(link.alignment.whole(mask, value.shape))
    return masks


def _diff(site: Site, ref: list[ListedOp], cand: list[ListedOp], limit: float) -> Diff:
    ref_values, cand_values = sorted_values(ref), sorted_values(cand)
    pairs = list(equal_results(ref_values, cand_values, limit))
    pairs += list(gathered_tokens(ref, cand, pairs, limit))
    pairs += equal_weights(ref, cand, site.modules.equals)

    ref_partners: dict[int, list[int]] = {}
    cand_partners: dict[int, list[int]] = {}
    for pair in pairs:
        ref_partners.setdefault(pair.ref, []).append(pair.cand)
        cand_partners.setdefault(pair.cand, []).append(pair.ref)
    ref_side = PairedSteps("reference", ref, ref_partners, _masks_among(ref_values))
    cand_side = PairedSteps("candidate", cand, cand_partners, _masks_among(cand_values))
    return Diff(_with_suspects(ref_side, cand, limit), _with_suspects(cand_side, ref, limit))


def _masks_among(results: Mapping[int, SortedValues]) -> frozenset[int]:
    return frozenset(index for index, result in results.items() if result.is_mask)


def _with_suspects(side: PairedSteps, opposite: list[ListedOp], limit: float) -> PairedSteps:
    """Walks back from the wrong tensor, which is the last step."""
    last = len(side.steps) - 1
    unexplained = {last}  # reached through unpaired results alone
    reordered: set[int] = set()  # reached through one that is paired, but lies in another order
    suspects, weak = [], []
    for index in reversed(range(len(side.steps))):
        if index not in unexplained and index not in reordered:
            continue
        step = side.steps[index]
        # The wrong tensor has a partner if only its order is wrong, and is a suspect all the same.
        partners = [] if index == last else side.partners.get(index, [])
        if partners:
            if not _lies_as_any(step, partners, opposite, limit):
                reordered.update(step.inputs)
                weak.append(index)
        elif index in unexplained:
            unexplained.update(step.inputs)
            suspects.append(index)
        elif step.value is None:  # it could not be compared, so the walk goes on through it
            reordered.update(step.inputs)
    suspects = sorted(filter(partial(_can_be_blamed, side), suspects))
    weak = sorted(filter(partial(_may_set_the_order, side), weak))
    return replace(side, suspects=suspects, weak=weak)


def _lies_as_any(
    step: ListedOp, partners: list[int], opposite: list[ListedOp], limit: float
) -> bool:
    return any(lie_alike(step, opposite[partner], limit) for partner in partners)


def _can_be_blamed(side: PairedSteps, index: int) -> bool:
    """A step whose values are not listed has no partner, though it may well be right."""
    return side.steps[index].value is not None or index == len(side.steps) - 1


def _may_set_the_order(side: PairedSteps, index: int) -> bool:
    """Arithmetic only keeps the order that it was given."""
    step = side.steps[index]
    return step.name in MOVES or not step.inputs or index in side.masks
