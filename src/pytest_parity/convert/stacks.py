"""A stacked weight of the target, from the way in which its first member is made."""

from __future__ import annotations

from collections.abc import Sequence

from ..core.names import numbers, pattern
from ..weights.terms import Term, lifted, stack
from .parts import Part


def family(first: Part, parts: Sequence[Part], count: int, *, blocks: bool) -> list[Part] | None:
    """The source's parts for each member. `blocks` go by a name's first number, experts last."""
    if first.member is not None:
        members = [part for part in parts if part.unit is first.unit and part.member is not None]
        return members if len(members) == count and not first.member else None
    alike: dict[tuple[int, ...], Part] = {}
    for part in parts:
        if pattern(part.name) == pattern(first.name) and part.main.shape == first.main.shape:
            alike.setdefault(numbers(part.name), part)
    own = numbers(first.name)
    for at in range(len(own)) if blocks else range(len(own))[::-1]:
        series = sorted(n for n in alike if n[:at] == own[:at] and n[at + 1 :] == own[at + 1 :])
        # Layers that are numbered straight through, as Keras does, come round once in each block.
        step = max(1, len(series) // count) if blocks and len(series) % count == 0 else 1
        chosen = series[series.index(own) :: step] if own in series else []
        if len(chosen) == count:
            return [alike[each] for each in chosen]
    return None


def for_all_members(term: Term, families: Sequence[list[Part]], count: int) -> Term:
    stacks: dict[Term, Term] = {}
    for members in families:
        for role, slot in members[0].unit.slots.items():
            names = [member.unit.slots[role].weight.name for member in members]
            if members[0].member is None:
                reads = [Term.read(name, slot.weight.shape) for name in names]
                stacks[reads[0]] = stack(reads)
            else:
                whole = next(step for step in members[0].roles[role].walk() if step.op == "read")
                stacks[whole[0]] = whole

    def whole_of(step: Term) -> Term | None:
        return stacks.get(step) if step in stacks or step.op != "read" else stack([step] * count)

    return lifted(term, count, whole_of)
