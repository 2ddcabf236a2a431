"""The target's weights that no run reached: by their siblings' pattern, by name, or by place."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from ..backends.layout import Unit
from ..core.names import affinity, numbers, pattern, same_names, words
from ..core.terms import Term
from ..weights.formulas.rule_functions import spelled_out
from ..weights.live import Live
from ..weights.models.links import FilledSlot, filled_slots, links_of
from ..weights.models.pair_units import Group
from .unreached import unreached_pairs

SIBLINGS, NAME, PLACE = "its siblings", "name", "its place"


class _Sibling(NamedTuple):
    """A settled weight whose name differs from an open one's in one number."""

    column: int  # which of the numbers
    old: int
    new: int
    term: Term


def leftovers(
    source: Live, target: Live, settled: Mapping[str, Term | None], skipped: set[str]
) -> dict[str, tuple[Term, str]]:
    """Each with its evidence. `skipped` are the weights of either side that rules dealt with."""
    used: set[Term] = set()
    for term in settled.values():
        if term is not None:
            used.update(_leaves(term))
    terms: dict[str, tuple[Term, str]] = {}
    wanted = set()
    for name in _open_weights(target, {*settled, *skipped}):
        term = _like_a_sibling(name, source, settled, used)
        if term is None:
            wanted.add(name)
        else:
            terms[name] = term, SIBLINGS
            used.update(_leaves(term))
    taken = {name for leaf in used for name in leaf.sources}
    for name, term in _by_name(source, target, taken | skipped, wanted):
        terms[name] = term, NAME
        taken.update(term.sources)
    for name, term in _by_place(source, target, settled, taken | skipped, wanted - terms.keys()):
        terms[name] = term, PLACE
    return terms


def _by_place(
    source: Live,
    target: Live,
    settled: Mapping[str, Term | None],
    taken: set[str],
    wanted: set[str],
) -> Iterator[tuple[str, Term]]:
    storages = {source.weights[name].first_name for name in taken if name in source.weights}
    learnt = (unit for unit in source.units if not unit.main.weight.buffer)
    sources = [unit for unit in learnt if unit.main.weight.first_name not in storages]
    learnt = (unit for unit in target.units if not unit.main.weight.buffer)
    targets = [unit for unit in learnt if unit.main.weight.name in wanted]
    filled: list[FilledSlot] = []
    for pair in unreached_pairs(source, target, Group(sources, targets), settled):
        filled += filled_slots(*pair, PLACE)
    for name, link in links_of(filled).items():
        if name in wanted:
            yield name, spelled_out(link.term)


def _open_weights(target: Live, done: set[str]) -> Iterator[str]:
    for weight in target.weights.values():
        # What is not saved is made again from the target's settings on loading, so it must stay.
        if weight.persistent and not weight.tied_to and weight.name not in done:
            yield weight.name


def _leaves(term: Term) -> Iterator[Term]:
    """The weights that it reads, or the members of stacked ones."""
    is_a_member = term.op == "index" and term.args[0].op == "read" and isinstance(term.how[0], int)
    if term.op == "read" or is_a_member:
        yield term
    else:
        for arg in term.args:
            yield from _leaves(arg)


def _like_a_sibling(
    name: str, source: Live, settled: Mapping[str, Term | None], used: set[Term]
) -> Term | None:
    """A sibling's term, with the number of each of its sources changed as the target's is."""
    # Another expert of the same block comes before the same expert of another block.
    for sibling in sorted(_siblings(name, settled), key=lambda s: (-s.column, s.old)):
        moved = {leaf: _renumbered(leaf, sibling, source, used) for leaf in _leaves(sibling.term)}
        if None not in moved.values():
            return sibling.term.rewritten(moved.get)
    return None


def _siblings(name: str, settled: Mapping[str, Term | None]) -> Iterator[_Sibling]:
    new = numbers(name)
    for settled_name, term in settled.items():
        if term is None or pattern(settled_name) != pattern(name):
            continue
        old = numbers(settled_name)
        columns = [column for column, (a, b) in enumerate(zip(old, new)) if a != b]
        # A number within a name, as in w1, is no place in a list.
        if len(columns) == 1 and re.search(rf"(^|[._]){new[columns[0]]}\.", name):
            yield _Sibling(columns[0], old[columns[0]], new[columns[0]], term)


def _renumbered(leaf: Term, sibling: _Sibling, source: Live, used: set[Term]) -> Term | None:
    if leaf.op == "index":
        fits = leaf.how[0] == sibling.old and sibling.new < len(leaf.args[0])
        return replace(leaf, how=(sibling.new, *leaf.how[1:])) if fits else None
    name: str = leaf.how
    known = []
    for number in reversed(list(re.finditer(rf"(?<![^._]){sibling.old}(?=\.)", name))):
        weight = source.weights.get(f"{name[: number.start()]}{sibling.new}{name[number.end() :]}")
        if weight and weight.shape == leaf.shape:
            known.append(Term.read(weight.name, weight.shape))
    # One that is used already may still be right, if it is fused from several.
    return min(known, key=lambda read: read in used, default=None)


def _by_name(
    source: Live, target: Live, taken: set[str], wanted: set[str]
) -> Iterator[tuple[str, Term]]:
    """Layers of one kind and shape, with the same name, or each the other's only likely one."""
    sources = {unit.name: unit for unit in source.units if unit.main.weight.name not in taken}
    targets = {unit.name: unit for unit in target.units if _has_any(unit, wanted)}
    pairs = _namesakes(source, target, sources, targets)
    pairs |= _likest_names(sources, targets, pairs)
    filled: list[FilledSlot] = []
    for a, b in pairs.items():
        if sources[a].signature == targets[b].signature:
            filled += filled_slots(sources[a], targets[b], NAME)
    for name, link in links_of(filled).items():
        if name in wanted:
            yield name, spelled_out(link.term)


def _has_any(unit: Unit, names: set[str]) -> bool:
    return any(weight.name in names for weight in unit.weights)


def _namesakes(
    source: Live, target: Live, sources: dict[str, Unit], targets: dict[str, Unit]
) -> dict[str, str]:
    """Of these units. All of both models' names show what a wrapper's prefix is."""
    shapes = ({unit.name: unit.main.shape for unit in model.units} for model in (source, target))
    return {a: b for a, b in same_names(*shapes).items() if a in sources and b in targets}


def _likest_names(
    sources: dict[str, Unit], targets: dict[str, Unit], paired: dict[str, str]
) -> dict[str, str]:
    free_targets = targets.keys() - set(paired.values())
    scores = {}
    for a in sources.keys() - paired.keys():
        for b in free_targets:
            if sources[a].signature == targets[b].signature and numbers(a) == numbers(b):
                scores[a, b] = affinity(words(a), words(b))
    likest = {}
    for (a, b), score in scores.items():
        rivals = [rival for (x, y), rival in scores.items() if (x == a) != (y == b)]
        if score > max(rivals, default=0):
            likest[a] = b
    return likest
