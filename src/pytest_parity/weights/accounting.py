"""Accounts for what two checkpoints hold beside their tensors: constants, and what is unread."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from .. import backends
from ..core.names import named_by
from ..formats.checkpoint import Checkpoint, Constant, Entry, Unread
from ..verdict.gaps import Gap, GapKind
from .pairs import Matching, Pair

_WIDEST = {"f": np.float64, "i": np.int64, "c": np.complex128}


@dataclass
class Account:
    """A side is 0 for the left and 1 for the right."""

    equal_constants: int = 0
    lone_constants: tuple[list[str], list[str]] = field(default_factory=lambda: ([], []))
    """Of each side: those that the other has no place for, which are only noted."""
    identical: list[str] = field(default_factory=list)
    """What could not be read, but has the same bytes on both sides."""
    unread: list[tuple[int, Unread]] = field(default_factory=list)
    """While any is left, the two cannot be called the same."""

    def gaps(self) -> list[Gap]:
        return [Gap(GapKind.UNREAD, each.name, facts=(each.why,)) for _, each in self.unread]


def account_for(
    sides: Sequence[Checkpoint],
    matching: Matching,
    include: Sequence[str] = (),
    ignore: Sequence[str] = (),
) -> Account:
    """Adds to `matching` the constants that differ, and those that the other side should have."""
    account = Account()
    _constants(sides, matching, account)
    idle = {name for backend in backends.declared().values() for name in backend.bookkeeping}
    for rest, lone in zip((matching.only_left, matching.only_right), account.lone_constants):
        kept_books = [e for e in rest if e.size == 1 and e.name.rpartition(".")[2] in idle]
        rest[:] = [entry for entry in rest if entry not in kept_books]
        lone += [entry.name for entry in kept_books]
    kept = [{e.name: e for e in side.unread if _is_kept(e, include, ignore)} for side in sides]
    for name, left in kept[0].items():
        right = kept[1].get(name)
        if right and left.digest and right.digest and left.digest() == right.digest():
            account.identical.append(name)
    identical = set(account.identical)
    account.unread = [(n, e) for n in (0, 1) for e in kept[n].values() if e.name not in identical]
    return account


def _is_kept(unread: Unread, include: Sequence[str], ignore: Sequence[str]) -> bool:
    # A file may hold any tensor, and its tensors' names would start with its own.
    stem = unread.name.partition(".")[0]
    may_hold = not unread.is_tensor and any(glob.startswith((*"*?[", stem)) for glob in include)
    included = not include or may_hold or named_by(unread.name, include)
    return included and not named_by(unread.name, ignore)


def _constants(sides: Sequence[Checkpoint], matching: Matching, account: Account) -> None:
    pairs = dict.fromkeys(_counterparts(sides[0].constants, sides[1].constants))
    for left, right in pairs:
        if _key(left) == _key(right):
            account.equal_constants += 1
        else:
            matching.pairs.append(Pair(left, right, by_name=True))
    rests = matching.only_left, matching.only_right
    for side, other in ((0, 1), (1, 0)):
        paired = {pair[side] for pair in pairs}
        lone = {c.entry: c for c in sides[side].constants if c.entry not in paired}
        unmatched = {entry.label: entry for entry in rests[other]}
        values: set[Hashable] | None = None
        for entry, constant in lone.items():
            if tensor := unmatched.pop(entry.name, None):  # the other side keeps it as a weight
                rests[other].remove(tensor)
                ends = (entry, tensor) if side == 0 else (tensor, entry)
                matching.pairs.append(Pair(*ends, by_name=True))
                continue
            if constant.program in sides[other].programs and entry.name not in sides[other].entries:
                values = values or {_key(each.entry) for each in sides[other].constants}
                if _key(entry) not in values:
                    rests[side].append(entry)
                    continue
            account.lone_constants[side].append(entry.name)


def _counterparts(left: list[Constant], right: list[Constant]) -> Iterator[tuple[Entry, Entry]]:
    """By their surest place first."""
    for rank in range(max((len(each.places) for each in left), default=0)):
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
        left, right = rest, [constant for each in offered.values() for constant in each]


def _key(entry: Entry) -> Hashable:
    """Equal for equal values. Exporters differ in whether one number has an axis."""
    values = entry.values()
    shape = entry.shape if entry.size != 1 else ()
    return shape, values.dtype.kind, np.asarray(values, _WIDEST.get(values.dtype.kind)).tobytes()
