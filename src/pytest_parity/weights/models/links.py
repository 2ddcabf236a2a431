"""From a pair of units to a term for each weight of the target, with what to tell a reader."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ...backends.layout import Unit, WeightSlot, as_stored
from ...core.modules import RECURRENT, Weight
from ...core.terms import Term, norm_of
from ..formulas.assembly import assembled
from ..formulas.combined import FOLD, SUM, combined
from ..formulas.rule_functions import rule_term

# Beside a copy, SUM and FOLD: one weight spread over two. Any other way to share it out would
# serve as well, so the two need not equal what a port holds.
FIRST, ZERO = "as the first of two", "zero"
DIRECTION, GAIN = "as the direction", "as its norm"
SHARED_OUT = frozenset((FIRST, ZERO, DIRECTION, GAIN))
# Not a GRU's new gate, in which the second bias is multiplied by the reset gate.
_ADDED_BIASES = ("bias", "bias.reset", "bias.update")


@dataclass(frozen=True)
class WeightLink:
    """A row of the map: the term for one weight of the target, and where that came from."""

    target: Weight
    sources: tuple[Weight, ...]
    term: Term
    evidence: str
    """What paired them, such as "name" or "data flow"."""
    layout: str
    """What happens on the way, in words."""
    operations: frozenset[str] = frozenset()
    """Which of SUM, FOLD and SHARED_OUT the layers called for."""


@dataclass(frozen=True)
class FilledSlot:
    """One slot of the target, and the term for what goes in it."""

    target: WeightSlot
    sources: tuple[WeightSlot, ...]
    term: Term
    evidence: str
    operation: str = ""

    @classmethod
    def copy(cls, source: WeightSlot, target: WeightSlot, evidence: str) -> FilledSlot:
        return cls(target, (source,), source.term, evidence)

    @property
    def layout(self) -> str:
        """What both ends do alike cancels, as a transpose does between two Keras models."""
        one_sided = set(self.sources[0].layout.split(", ")) ^ set(self.target.layout.split(", "))
        return ", ".join(filter(None, [*sorted(one_sided), self.operation]))


def filled_slots(source: Unit, target: Unit, evidence: str) -> Iterator[FilledSlot]:
    """Each slot of the target that the source can fill."""
    for role, slot in target.slots.items():
        unlike = _with_other_biases(source, target, role) or _with_other_gain(source, target, role)
        if unlike:
            operation, sources, term = unlike
            yield FilledSlot(slot, sources, term, evidence, operation)
        elif role in source.slots and source.slots[role].shape == slot.shape:
            yield FilledSlot.copy(source.slots[role], slot, evidence)


_Made = tuple[str, tuple[WeightSlot, ...], Term]  # an operation, its sources, and its result


def _with_other_biases(source: Unit, target: Unit, role: str) -> _Made | None:
    """Where one recurrent layer has two biases, as torch's has, and the other only their sum."""
    first = role.removeprefix("recurrent_")
    second = f"recurrent_{first}"
    if source.kind not in RECURRENT or first not in _ADDED_BIASES or first not in source.slots:
        return None
    bias = source.slots[first]
    if second in source.slots and second not in target.slots:
        recurrent_bias = source.slots[second]
        return SUM, (bias, recurrent_bias), combined(SUM, recurrent_bias.term, bias.term)
    if second in target.slots and second not in source.slots:
        if role == first:
            return FIRST, (bias,), bias.term
        return ZERO, (bias,), Term("zeros_like", bias.shape, (bias.term,))
    return None


def _with_other_gain(source: Unit, target: Unit, role: str) -> _Made | None:
    """Where only one of the layers has weight norm."""
    if role not in ("kernel", "gain") or ("gain" in source.slots) == ("gain" in target.slots):
        return None
    kernel = source.slots["kernel"]
    if "gain" in source.slots:
        gain = source.slots["gain"]
        return FOLD, (kernel, gain), combined(FOLD, gain.term, kernel.term)
    if role == "gain":
        return GAIN, (kernel,), norm_of(kernel.term, target.slots["gain"].shape)
    return DIRECTION, (kernel,), kernel.term


def links_of(filled: Iterable[FilledSlot]) -> dict[str, WeightLink]:
    """By the target's names. Only a weight whose every value is filled just once gets a link."""
    by_weight = defaultdict(list)
    for slot in filled:
        by_weight[slot.target.weight].append(slot)
    links = {}
    for target, slots in by_weight.items():
        if sum(slot.target.term.size for slot in slots) != target.size:
            continue
        term = assembled({slot.target.term: slot.term for slot in slots})
        if term is not None:
            links[target.name] = _link(target, slots, term)
    return links


def _link(target: Weight, slots: Sequence[FilledSlot], term: Term) -> WeightLink:
    sources: list[Weight] = []
    for slot in slots:
        sources += [source.weight for source in slot.sources]
    operations = frozenset(slot.operation for slot in slots if slot.operation)
    first = slots[0]
    return WeightLink(
        target, tuple(dict.fromkeys(sources)), term, first.evidence, first.layout, operations
    )


def by_function(
    function: Callable[..., Any], sources: tuple[Weight, ...], target: Weight
) -> WeightLink:
    term = rule_term(function, [as_stored(source).term for source in sources], target)
    return WeightLink(target, sources, term, "rule", "by the rule's function")
