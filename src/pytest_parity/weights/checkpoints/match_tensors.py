"""Matches the tensors of two checkpoints: by name, then by value, then by the company they keep."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from ...core.names import same_names
from ...formats.checkpoint import Checkpoint, Entry
from ..formulas.combined import SUM, combinable
from .by_company import by_company
from .by_value import by_value
from .derived import combination, unstacked
from .measures import measure
from .pairs import ENDS, HEAD, OPPOSITE, End, Matching, TensorPair, in_order


def match_checkpoints(
    left: Checkpoint, right: Checkpoint, without: Container[Entry] = ()
) -> Matching:
    """A format that fixes its tensors' names says first which of the other side's each is."""
    named = _by_format(left, right) or [(a, b) for b, a in _by_format(right, left)]
    known = []
    taken: set[Entry] = set()
    for a, b in named:
        if a not in without and b not in without:
            known.append(TensorPair(a, b, ("renamed",), by_name=True))
            taken |= {a, b}

    def rest(checkpoint: Checkpoint) -> list[Entry]:
        entries = checkpoint.entries.values()
        return [entry for entry in entries if entry not in taken and entry not in without]

    return match(rest(left), rest(right), known=known)


def match(
    left: Iterable[Entry],
    right: Iterable[Entry],
    *,
    unstack: bool = True,
    known: Sequence[TensorPair] = (),
) -> Matching:
    """Pairs come in the order of `left`. With `unstack`, they may name a stack's members."""
    matching = Matching(list(known), list(left), list(right))
    lefts = [pair.left for pair in known] + matching.only_left
    position = {entry.name: index for index, entry in enumerate(lefts)}

    misshapen = _by_name(matching)
    _tied(matching, copies=False)
    _combined(matching, by_name=True)
    _by_value(matching)
    if unstack:
        _as_members(matching, position)
    _combined(matching, by_name=False)
    _as_misshapen(matching, misshapen)
    by_company(matching)
    _tied(matching, copies=True)

    _mark_as_namesakes(matching, misshapen)
    matching.pairs.sort(key=lambda pair: position.get(pair.left.name, -1))
    return matching


def _by_format(other: Checkpoint, fixed: Checkpoint) -> list[tuple[Entry, Entry]]:
    """Entries of `other`, each with that of `fixed` which its format's naming gives it."""
    if other.naming or not fixed.naming:
        return []
    pairs = list(_named_by_format(other, fixed.entries, fixed.naming))
    # Where the converter transposes, only its values show the layout of a square matrix.
    if any(a.shape == b.shape[::-1] != b.shape for a, b in pairs):
        pairs = [(a, b) for a, b in pairs if len(a.shape) < 2]
    return [(a, b) for a, b in pairs if a.shape == b.shape]


def _named_by_format(
    other: Checkpoint, entries: dict[str, Entry], naming: Callable[[str], str | None]
) -> Iterator[tuple[Entry, Entry]]:
    """A name that several tensors would get pairs none of them."""
    claimants = defaultdict(list)
    for entry in other.entries.values():
        claimants[naming(entry.name)].append(entry)
    for name, (first, *rivals) in claimants.items():
        if name in entries and not rivals:
            yield first, entries[name]


def _by_name(matching: Matching) -> list[tuple[Entry, Entry]]:
    """Returns the namesakes whose shapes differ, which their values may yet explain."""
    left = {entry.name: entry for entry in matching.only_left}
    right = {entry.name: entry for entry in matching.only_right}
    misshapen = []
    for left_name, right_name in same_names(_shapes(left), _shapes(right)).items():
        if left[left_name].shape == right[right_name].shape:
            pair = TensorPair(left.pop(left_name), right.pop(right_name), by_name=True)
            matching.pairs.append(pair)
        else:
            misshapen.append((left[left_name], right[right_name]))
    matching.only_left, matching.only_right = list(left.values()), list(right.values())
    return misshapen


def _shapes(entries: dict[str, Entry]) -> dict[str, tuple[int, ...]]:
    return {name: entry.shape for name, entry in entries.items()}


def _as_misshapen(matching: Matching, namesakes: list[tuple[Entry, Entry]]) -> None:
    """Those that values did not explain are one tensor with two shapes."""
    for left, right in namesakes:
        if left in matching.only_left and right in matching.only_right:
            matching.add(TensorPair(left, right, by_name=True), left, right)


def _mark_as_namesakes(matching: Matching, namesakes: list[tuple[Entry, Entry]]) -> None:
    """Values may have paired them, but a transpose under one name is still a difference."""
    names = {(left.name, right.name) for left, right in namesakes}
    for index, pair in enumerate(matching.pairs):
        if (pair.left.name, pair.right.name) in names:
            matching.pairs[index] = replace(pair, by_name=True)


def _by_value(matching: Matching) -> None:
    matched = by_value(matching.only_left, matching.only_right)
    matching.pairs += matched.pairs
    matching.only_left, matching.only_right = matched.only_left, matched.only_right


def _as_members(matching: Matching, position: dict[str, int]) -> None:
    """Puts its members in the place and `position` of each stack, and tries their values."""
    left, right = matching.only_left, matching.only_right
    stacks = unstacked(left, right) | unstacked(right, left)
    if not stacks:
        return
    for unmatched in (left, right):
        unmatched[:] = [member for entry in unmatched for member in stacks.get(entry, [entry])]
    for stack, members in stacks.items():
        position.update({member.name: position.get(stack.name, -1) for member in members})
    _by_value(matching)


def _tied(matching: Matching, *, copies: bool) -> None:
    """A tied weight is often saved once, so its second name stands on one side only.

    A tie shows in a shared storage. With `copies`, a matrix with equal values counts too.
    """
    for end in ENDS:
        for entry in list(matching.unmatched(end)):
            pair = _pair_of_its_twin(matching, end, entry, copies)
            if pair is None:
                continue
            # A live model lists both names of a tie, so one may yet find its own match.
            opposite = matching.unmatched(OPPOSITE[end])
            if copies or all(other.size != entry.size for other in opposite):
                left, right = in_order(end, entry, pair.at(OPPOSITE[end]))
                matching.pairs.append(TensorPair(left, right, ("tied",)))
                matching.unmatched(end).remove(entry)


def _pair_of_its_twin(
    matching: Matching, end: End, entry: Entry, copies: bool
) -> TensorPair | None:
    if entry.part:
        return None
    for pair in matching.pairs:
        twin = pair.at(end)
        if twin.shape != entry.shape or twin.part or "transposed" in pair.how:
            continue
        shares_storage = entry.storage is not None and entry.storage == twin.storage
        if shares_storage or (copies and _is_the_same_matrix(entry, twin)):
            return pair
    return None


def _is_the_same_matrix(entry: Entry, twin: Entry) -> bool:
    if len(entry.shape) != 2:
        return False
    head = entry.spans()(0, min(entry.size, HEAD))
    if (head == head[:1]).all():  # constant matrices are equal with no tie
        return False
    return np.array_equal(head, twin.spans()(0, len(head))) and measure(entry, twin).equal


def _combined(matching: Matching, *, by_name: bool) -> None:
    """Pairs a weight with two that the other side keeps apart."""
    for end in ENDS:
        recipes = {combination(*recipe): recipe for recipe in combinable(matching.unmatched(end))}
        opposite = matching.unmatched(OPPOSITE[end])
        for pair in _trial_pairs(end, list(recipes), list(opposite), by_name):
            made = _labelled(recipes, pair.at(end).label)
            counterpart = _labelled(opposite, pair.at(OPPOSITE[end]).label)
            if made is None or counterpart is None:
                continue
            how, first, second = recipes[made]
            if by_name and how == SUM:
                continue  # a sum has its first bias's name, so its namesake is that bias alone
            matching.add(replace(pair, how=(*pair.how, how)), counterpart, first, second)


def _trial_pairs(
    end: End, made: list[Entry], opposite: list[Entry], by_name: bool
) -> list[TensorPair]:
    if not made:
        return []
    trial = Matching([], made, opposite) if end == "left" else Matching([], opposite, made)
    if by_name:
        _by_name(trial)
    else:
        _by_value(trial)
    return trial.pairs


def _labelled(entries: Iterable[Entry], label: str) -> Entry | None:
    """A pair may hold an entry in another layout, which is then known only by its label."""
    return next((entry for entry in entries if entry.label == label), None)
