"""Accounts for what two checkpoints hold beside their tensors: constants, and what is unread."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache

import numpy as np

from ...core.names import named_by
from ...formats.checkpoint import Checkpoint, Constant, Entry, Unread
from ...verdict.gaps import Gap
from ...verdict.kinds import GapKind
from ..live import bookkeeping_names
from .pairs import ENDS, OPPOSITE, End, Matching, TensorPair, in_order

_WIDEST = {"f": np.float64, "i": np.int64, "c": np.complex128}


@dataclass
class Account:
    equal_constants: int = 0
    lone_constants: dict[End, list[str]] = field(default_factory=lambda: {end: [] for end in ENDS})
    """Of each side: those that the other has no place for, which are only noted."""
    identical: list[str] = field(default_factory=list)
    """What could not be read, but has the same bytes on both sides."""
    unread: list[tuple[End, Unread]] = field(default_factory=list)
    """While any is left, the two cannot be called the same."""

    def gaps(self) -> list[Gap]:
        return [Gap(GapKind.UNREAD, item.name, facts=(item.why,)) for _, item in self.unread]


def account_for(
    sides: Sequence[Checkpoint],
    matching: Matching,
    include: Sequence[str] = (),
    ignore: Sequence[str] = (),
) -> Account:
    """Adds to `matching` the constants that differ, and those that the other side should have."""
    checkpoints = dict(zip(ENDS, sides))
    account = Account()
    paired = dict.fromkeys(_counterparts(sides[0].constants, sides[1].constants))
    for left, right in paired:
        if _key(left) == _key(right):
            account.equal_constants += 1
        else:
            matching.pairs.append(TensorPair(left, right, by_name=True))
    for index, end in enumerate(ENDS):
        taken = {pair[index] for pair in paired}
        lone = [constant for constant in checkpoints[end].constants if constant.entry not in taken]
        account.lone_constants[end] = _place_lone(lone, end, checkpoints[OPPOSITE[end]], matching)
    for end in ENDS:
        account.lone_constants[end] += _set_bookkeeping_aside(matching.unmatched(end))
    _account_for_unread(checkpoints, account, include, ignore)
    return account


def _place_lone(
    constants: list[Constant], end: End, other: Checkpoint, matching: Matching
) -> list[str]:
    """Adds to `matching` those that must be compared, and returns the names of the rest."""
    opposite = matching.unmatched(OPPOSITE[end])
    weights = {entry.label: entry for entry in opposite}

    @cache
    def other_values() -> set[Hashable]:
        return {_key(constant.entry) for constant in other.constants}

    only_noted = []
    # One that is used in several places is listed for each.
    for entry, constant in {constant.entry: constant for constant in constants}.items():
        weight = weights.pop(entry.name, None)
        should_have_it = constant.program in other.programs and entry.name not in other.entries
        if weight:  # the other side keeps it as a weight
            opposite.remove(weight)
            matching.pairs.append(TensorPair(*in_order(end, entry, weight), by_name=True))
        elif should_have_it and _key(entry) not in other_values():
            matching.unmatched(end).append(entry)
        else:
            only_noted.append(entry.name)
    return only_noted


def _set_bookkeeping_aside(unmatched: list[Entry]) -> list[str]:
    """Takes out single numbers that a library keeps for itself, as fairseq does a version."""
    names = bookkeeping_names()
    aside = [e for e in unmatched if e.size == 1 and e.name.rpartition(".")[2] in names]
    unmatched[:] = [entry for entry in unmatched if entry not in aside]
    return [entry.name for entry in aside]


def _account_for_unread(
    checkpoints: dict[End, Checkpoint],
    account: Account,
    include: Sequence[str],
    ignore: Sequence[str],
) -> None:
    unread = {
        end: {item.name: item for item in checkpoint.unread if _is_kept(item, include, ignore)}
        for end, checkpoint in checkpoints.items()
    }
    for name, left in unread["left"].items():
        if _has_the_same_bytes(left, unread["right"].get(name)):
            account.identical.append(name)
    identical = set(account.identical)
    for end in ENDS:
        account.unread += [
            (end, item) for name, item in unread[end].items() if name not in identical
        ]


def _has_the_same_bytes(left: Unread, right: Unread | None) -> bool:
    if right is None or left.digest is None or right.digest is None:
        return False
    return left.digest() == right.digest()


def _is_kept(unread: Unread, include: Sequence[str], ignore: Sequence[str]) -> bool:
    if named_by(unread.name, ignore):
        return False
    if not include or named_by(unread.name, include):
        return True
    # A file may hold any tensor, and its tensors' names would start with its own.
    stem = unread.name.partition(".")[0]
    return not unread.is_tensor and any(glob.startswith((*"*?[", stem)) for glob in include)


def _counterparts(left: list[Constant], right: list[Constant]) -> Iterator[tuple[Entry, Entry]]:
    """By their surest place first."""
    for rank in range(max((len(constant.places) for constant in left), default=0)):
        offered = defaultdict(list)
        for constant in right:
            offered[constant.places[rank : rank + 1]].append(constant)
        rest = []
        for constant in left:
            place = constant.places[rank : rank + 1]
            if place and offered[place]:
                yield constant.entry, offered[place].pop(0).entry
            else:
                rest.append(constant)
        left = rest
        right = [constant for untaken in offered.values() for constant in untaken]


def _key(entry: Entry) -> Hashable:
    """Equal for equal values. Exporters differ in whether one number has an axis."""
    values = entry.values()
    shape = entry.shape if entry.size != 1 else ()
    return shape, values.dtype.kind, np.asarray(values, _WIDEST.get(values.dtype.kind)).tobytes()
