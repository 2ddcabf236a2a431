"""A stacked weight of the target, from the way in which its first member is made."""

from __future__ import annotations

from collections.abc import Sequence

from ..core.names import numbers, pattern
from ..core.terms import Term, stack
from ..weights.formulas.assembly import lifted
from .parts import LayerPart


def family(first: LayerPart, sources: Sequence[LayerPart], target: LayerPart) -> list[LayerPart]:
    """The source's part for each member of `target`, given that for the first. Empty if none."""
    if first.member is None:
        return _numbered_like(first, sources, target)
    members = [part for part in sources if part.unit is first.unit and part.member is not None]
    return members if first.member == 0 and len(members) == target.count else []


def _numbered_like(
    first: LayerPart, sources: Sequence[LayerPart], target: LayerPart
) -> list[LayerPart]:
    alike: dict[tuple[int, ...], LayerPart] = {}
    for part in sources:
        if pattern(part.name) == pattern(first.name) and part.main.shape == first.main.shape:
            alike.setdefault(numbers(part.name), part)
    start = numbers(first.name)
    # Blocks are counted by a name's first number, and experts by its last.
    columns = range(len(start))
    for column in columns if target.scanned else reversed(columns):
        series = sorted(key for key in alike if _without(key, column) == _without(start, column))
        members = _from(start, series, target)
        if len(members) == target.count:
            return [alike[key] for key in members]
    return []


def _without(key: tuple[int, ...], column: int) -> tuple[int, ...]:
    return key[:column] + key[column + 1 :]


def _from(
    start: tuple[int, ...], series: list[tuple[int, ...]], target: LayerPart
) -> list[tuple[int, ...]]:
    if start not in series:
        return []
    # Layers that are numbered straight through, as Keras does, come round once in each block.
    per_block, rest = divmod(len(series), target.count)
    step = per_block if target.scanned and not rest else 1
    return series[series.index(start) :: step]


def for_all_members(term: Term, families: Sequence[list[LayerPart]], count: int) -> Term:
    stacks: dict[Term, Term] = {}  # for the first member of each
    for members in families:
        stacks |= _stacks(members)

    def stack_of(step: Term) -> Term | None:
        if step in stacks:
            return stacks[step]
        if step.op == "read":  # a weight that all the members share
            return stack([step] * count)
        return None

    return lifted(term, count, stack_of)


def _stacks(members: list[LayerPart]) -> dict[Term, Term]:
    first = members[0]
    stacks = {}
    for role, slot in first.unit.slots.items():
        if first.member is None:
            names = [member.unit.slots[role].weight.name for member in members]
            reads = [Term.read(name, slot.weight.shape) for name in names]
            stacks[reads[0]] = stack(reads)
        else:
            stored = next(step for step in first.roles[role].walk() if step.op == "read")
            stacks[stored[0]] = stored
    return stacks
