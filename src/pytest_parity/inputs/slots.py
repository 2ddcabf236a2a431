"""Which input of one model is which of another's, and in what layout."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product

from ..backends.conventions import IMPLIED, Slot
from ..core.roles import role_of
from .fields import FLOATS

Shape = tuple[int | None, ...]


def slot_for(name: str, dtype: str, shape: tuple[int, ...]) -> Slot:
    """Of a tensor that was given."""
    role = role_of(name, dtype, shape)
    return Slot(name, role, shape, dtype, required=role not in IMPLIED)


def matched(first: Sequence[Slot], second: Sequence[Slot]) -> dict[str, Slot]:
    """The partner in `second` of each slot in `first`, by its name. The surest pairs come first."""
    partners: dict[str, Slot] = {}
    for are_alike in (_same_name, _same_role_and_need, _same_role, _same_kind):
        unmatched = [slot for slot in first if slot.name not in partners]
        for slot in unmatched:
            free = (other for other in second if other not in partners.values())
            if partner := next((other for other in free if are_alike(slot, other)), None):
                partners[slot.name] = partner
    return partners


def _same_name(a: Slot, b: Slot) -> bool:
    return a.name == b.name


def _same_role_and_need(a: Slot, b: Slot) -> bool:
    return a.role == b.role != "other" and a.required == b.required


def _same_role(a: Slot, b: Slot) -> bool:
    """Inputs of no known role are paired in order, but only if both must be given."""
    if a.role == b.role == "other":
        return a.required and b.required
    return a.role == b.role


def _same_kind(a: Slot, b: Slot) -> bool:
    """Both must be given, and they are floats of one rank, or one has no declared shape."""
    if not (a.required and b.required):
        return False
    if not a.shape or not b.shape:
        return True
    return a.role in FLOATS and b.role in FLOATS and len(a.shape) == len(b.shape)


def moves(rank: int) -> Iterator[tuple[int, ...]]:
    """The plain order, then each in which one axis has moved, as channels or time do."""
    orders = [tuple(range(rank))]
    for source, destination in product(range(rank), repeat=2):
        order = list(range(rank))
        order.insert(destination, order.pop(source))
        orders.append(tuple(order))
    return iter(dict.fromkeys(orders))


def layout(shape: Shape, wanted: Shape) -> tuple[int, ...]:
    """The order of axes that fits best, with channels first or last. Empty for the plain one."""
    rank = len(shape)
    if rank != len(wanted) or rank < 3:
        return ()
    plain = tuple(range(rank))
    to_channels_last = (0, *range(2, rank), 1)
    to_channels_first = (0, rank - 1, *range(1, rank - 1))

    def fit(order: tuple[int, ...]) -> int:
        """One size that differs outweighs all those that agree."""
        sizes = ((shape[axis], size) for axis, size in zip(order, wanted))
        return sum(1 if a == b else -rank for a, b in sizes if a and b)

    best = max([plain, to_channels_last, to_channels_first], key=fit)
    return () if best == plain else best
