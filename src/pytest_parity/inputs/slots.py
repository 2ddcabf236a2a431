"""Which input of one model is which of another's, and in what layout."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from ..backends.conventions import IMPLIED, Slot
from ..core.roles import role_of
from .fields import FLOATS

Shape = tuple[int | None, ...]


def slot_for(name: str, dtype: str, shape: tuple[int, ...]) -> Slot:
    """Of a tensor that was given."""
    role = role_of(name, dtype, shape)
    return Slot(name, role, shape, dtype, required=role not in IMPLIED)


def matched(first: Sequence[Slot], second: Sequence[Slot]) -> dict[str, Slot]:
    """By the name of each in `first`: by name, then by role, then in order."""

    def same_kind(a: Slot, b: Slot) -> bool:
        floats = a.role in FLOATS and b.role in FLOATS and len(a.shape) == len(b.shape)
        return a.required and b.required and (floats or not a.shape or not b.shape)

    tests: list[Callable[[Slot, Slot], bool]] = [
        lambda a, b: a.name == b.name,
        lambda a, b: a.role == b.role != "other" and a.required == b.required,
        lambda a, b: a.role == b.role and (a.role != "other" or (a.required and b.required)),
        same_kind,
    ]
    pairs: dict[str, Slot] = {}
    for test in tests:
        for slot in (slot for slot in first if slot.name not in pairs):
            free = (each for each in second if each not in pairs.values() and test(slot, each))
            if partner := next(free, None):
                pairs[slot.name] = partner
    return pairs


def moves(rank: int) -> Iterator[tuple[int, ...]]:
    """The plain order, then each in which one axis has moved, as channels or time do."""
    orders = [list(range(rank)) for _ in range(rank * rank + 1)]
    for number, order in enumerate(orders[1:]):
        order.insert(number % rank, order.pop(number // rank))
    return iter(dict.fromkeys(map(tuple, orders)))


def layout(own: Shape, wanted: Shape) -> tuple[int, ...]:
    """The order of axes that fits best, with channels first or last. Empty for the plain one."""
    rank = len(own)
    if rank != len(wanted) or rank < 3:
        return ()
    orders = [(*range(rank),), (0, *range(2, rank), 1), (0, rank - 1, *range(1, rank - 1))]

    def fit(order: tuple[int, ...]) -> int:
        pairs = ((own[axis], size) for axis, size in zip(order, wanted))
        return sum(1 if a == b else -rank for a, b in pairs if a and b)

    best = max(orders, key=fit)
    return () if best == orders[0] else best
