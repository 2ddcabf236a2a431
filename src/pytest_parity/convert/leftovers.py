"""The target's weights that no run reached: by their siblings' pattern, or else by name."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

from ..core.names import affinity, numbers, pattern, same_names, words
from ..weights.links import links_of, pieces_of
from ..weights.live import Live
from ..weights.terms import Term

SIBLINGS, NAME = "its siblings", "name"


def leftovers(
    source: Live, target: Live, settled: Mapping[str, Term | None], skipped: set[str]
) -> dict[str, tuple[Term, str]]:
    """`skipped` are the weights of either side that rules have dealt with."""
    used = {step for term in settled.values() if term is not None for step in _leaves(term)}
    found: dict[str, tuple[Term, str]] = {}
    # What is not saved is made again from the target's settings on loading, so it must stay.
    saved = (weight for weight in target.weights.values() if weight.persistent)
    open_ = [weight.name for weight in saved if not weight.tied_to and weight.name not in settled]
    for name in (name for name in open_ if name not in skipped):
        if (term := next(_like_a_sibling(name, source, settled, used), None)) is not None:
            found[name] = term, SIBLINGS
            used.update(_leaves(term))
    taken = {name for step in used for name in step.sources}
    by_name = _by_name(source, target, taken | skipped, {*open_} - found.keys() - skipped)
    return found | {name: (term, NAME) for name, term in by_name}


def _leaves(term: Term) -> Iterator[Term]:
    """The weights that it reads, or the members of stacked ones."""
    if term.op == "read" or _is_member(term):
        yield term
    else:
        yield from (leaf for arg in term.args for leaf in _leaves(arg))


def _is_member(term: Term) -> bool:
    return term.op == "index" and term.args[0].op == "read" and isinstance(term.how[0], int)


def _like_a_sibling(
    name: str, source: Live, settled: Mapping[str, Term | None], used: set[Term]
) -> Iterator[Term]:
    own = numbers(name)
    siblings = []
    for other, term in settled.items():
        apart = [n for n, (a, b) in enumerate(zip(own, numbers(other))) if a != b]
        if term is None or pattern(other) != pattern(name) or len(apart) != 1:
            continue
        # A number within a name, as in w1, is no place in a list.
        if re.search(rf"(^|[._]){own[apart[0]]}\.", name):
            siblings.append((-apart[0], numbers(other)[apart[0]], term))
    for at, old, term in sorted(siblings, key=lambda each: each[:2]):
        moved = {leaf: _renumbered(leaf, old, own[-at], source, used) for leaf in _leaves(term)}
        if None not in moved.values():
            yield term.rewritten(moved.get)


def _renumbered(leaf: Term, old: int, new: int, source: Live, used: set[Term]) -> Term | None:
    if leaf.op == "index":
        fits = leaf.how[0] == old and new < len(leaf.args[0])
        return replace(leaf, how=(new, *leaf.how[1:])) if fits else None
    name: str = leaf.how
    places = [found.span() for found in re.finditer(rf"(?<![^._]){old}(?=\.)", name)]
    others = [Term.read(f"{name[:a]}{new}{name[b:]}", leaf.shape) for a, b in places[::-1]]
    known = [
        t for t in others if t.how in source.weights and source.weights[t.how].shape == t.shape
    ]
    # One that is used already may still be right, if it is fused from several.
    return next((each for each in sorted(known, key=used.__contains__)), None)


def _by_name(
    source: Live, target: Live, taken: set[str], wanted: set[str]
) -> Iterator[tuple[str, Term]]:
    """Layers of one kind and shape, with the same name, or each the other's only likely one."""
    left = {u.name: u for u in source.units if u.main.weight.name not in taken}
    right = {
        u.name: u for u in target.units if any(s.weight.name in wanted for s in u.slots.values())
    }
    tables = ({unit.name: unit.main.shape for unit in side.units} for side in (source, target))
    pairs = {a: b for a, b in same_names(*tables).items() if a in left and b in right}
    scores = {
        (a, b): affinity(words(a), words(b))
        for a in left.keys() - pairs.keys()
        for b in right.keys() - set(pairs.values())
        if left[a].signature == right[b].signature and numbers(a) == numbers(b)
    }
    for (a, b), score in scores.items():
        rivals = [other for (x, y), other in scores.items() if (x == a) != (y == b)]
        if score > max(rivals, default=0):
            pairs[a] = b
    alike = (
        (left[a], right[b]) for a, b in pairs.items() if left[a].signature == right[b].signature
    )
    links = links_of((piece, NAME) for pair in alike for piece in pieces_of(*pair))
    return ((name, link.as_term()) for name, link in links.items() if name in wanted)
