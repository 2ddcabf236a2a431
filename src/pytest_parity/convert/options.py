"""The ways in which a part of the target may be made from parts of the source."""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from ..core.names import affinity, numbers, words
from .parts import MATRICES, Part
from .sizes import Sizes

# Of the source's parts that fit and are free, only so many of the next ones are tried.
NEAREST, FUSED_AMONG, MAX_FUSED = 8, 5, 3
# A table may be padded to a round size, or begin with unused rows.
MAX_SPARE_ROWS, MAX_SEGMENTS = 256, 16
# The cost of a grouping or an arrangement that no setting names.
UNNAMED = 3
_USUAL_ORDER = ("query", "key", "value", "gate", "up")

# 0 for a source that was given the target's own input, and more the less is known.
Fit = Callable[[Part], int]


class Rows(NamedTuple):
    """Some rows of a view of a source. In a fused weight, the same share of each group."""

    part: Part
    view: int = 0
    start: int = 0
    stop: int = 0
    groups: int = 1


@dataclass(frozen=True)
class Option:
    form: Literal["rows", "table", "roles", "slot", "constant", "keep"]
    rows: tuple[Rows, ...] = ()
    view: int = 0  # of the target
    groups: int = 1  # in which the target interleaves the rows
    detail: Hashable = None  # a constant, a table's offset, or a slot's role and order of axes
    stacked: bool = False  # it makes the first member of a stack, and the others follow
    cost: int = 0  # how unusual it is


class Pool:
    """The source's parts, and what of them has been taken."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self.parts = parts
        self._rows: dict[Part, list[Rows]] = defaultdict(list)
        self._roles: set[tuple[Part, str]] = set()
        self._gone: set[Part] = set()

    def take(self, option: Option, roles: Sequence[str]) -> None:
        for rows in option.rows:
            if option.form == "rows":
                self._rows[rows.part].append(rows)
            self._roles.update((rows.part, role) for role in roles)
            if option.form in ("roles", "table") or not self.free_rows(rows.part):
                self._gone.add(rows.part)

    def remove(self, part: Part) -> None:
        self._gone.add(part)
        self._roles.update((part, role) for role in part.roles)

    def is_free(self, part: Part) -> bool:
        return part not in self._gone

    def has(self, part: Part, role: str) -> bool:
        return (part, role) not in self._roles

    def free_rows(self, part: Part) -> list[Rows]:
        """Once some rows are taken, the rest are read in the same view and the same groups."""
        taken = sorted(self._rows.get(part, ()), key=lambda rows: rows.start)
        if not taken:
            whole = self.has(part, next(iter(part.roles)))
            return [Rows(part, n, 0, len(view)) for n, view in enumerate(part.matrices) if whole]
        edges = [0, *(n for rows in taken for n in (rows.start, rows.stop))]
        edges.append(len(part.matrices[taken[0].view]))
        return [
            taken[0]._replace(start=a, stop=b) for a, b in zip(edges[::2], edges[1::2]) if a < b
        ]


def whole_options(target: Part, pool: Pool, sizes: Sizes, fit: Fit) -> list[Option]:
    """For all the part's roles at once."""
    if target.kind not in (*MATRICES, "other"):
        fitting = (
            p for p in pool.parts if p.kind == target.kind and p.main.shape == target.main.shape
        )
        near = itertools.islice(filter(pool.is_free, fitting), NEAREST)
        backward = target.unit.traits.get("backward")
        return [
            Option("roles", (Rows(part),), cost=int(part.unit.traits.get("backward") != backward))
            for part in near
        ]
    options = []
    for view, matrix in enumerate(target.matrices):
        free = _nearest_rows(target, pool, matrix.shape)
        # Only what reads the same input, or else comes next, is worth splitting or fusing.
        likely = [rows for rows in free if not fit(rows.part)] or free[:FUSED_AMONG]
        free = [
            r
            for r in free
            if r in likely
            or r.stop - r.start == len(matrix)
            or "embedding" in (target.kind, r.part.kind)
            or r.part.kind == "other"
        ]
        for option in _arrangements(len(matrix), free, sizes, target.kind):
            kinds = {target.kind, *(rows.part.kind for rows in option.rows)}
            odd = len(kinds - {"other"}) > 1 or any(r.view for r in option.rows) or bool(view)
            options.append(replace(option, view=view, cost=option.cost + odd))
    return options


def _nearest_rows(target: Part, pool: Pool, shape: tuple[int, ...]) -> list[Rows]:
    found: list[Rows] = []
    counts: Counter[int] = Counter()
    for part in pool.parts:
        # An output layer may be the table of embeddings again, and so may a second table.
        again = part.kind == "embedding" and part.main.shape == shape and not pool.is_free(part)
        if not (again or pool.is_free(part)) or not _is_its_member(part, target):
            continue
        for rows in [Rows(part, stop=shape[0])] if again else pool.free_rows(part):
            size = rows.stop - rows.start
            if part.matrices[rows.view].shape[1:] == shape[1:] and counts[size] < NEAREST:
                counts[size] += not again
                found.append(rows)
    return found


def _is_its_member(part: Part, target: Part) -> bool:
    """Of a stack of experts, a layer takes the member with its own number."""
    own = (0,) if target.count else numbers(target.name.rpartition(".")[0])[-1:]
    return part.member is None or part.scanned or (part.member,) == own or part.count <= MAX_FUSED


def _arrangements(length: int, free: list[Rows], sizes: Sizes, kind: str) -> Iterator[Option]:
    for rows in free:
        size = rows.stop - rows.start
        table = "embedding" in (kind, rows.part.kind)
        if size == length:
            yield Option("rows", (rows,))
            yield from _refused(rows, sizes) if not table else ()
        elif size > length and not table:
            yield from _split(rows, length, sizes)
        if (table or kind == "other") and 0 < abs(size - length) <= min(
            MAX_SPARE_ROWS, length // 2
        ):
            yield from (Option("table", (rows,), detail=n, cost=2) for n in (size - length, 0))
    smaller = [
        r for r in free if r.stop - r.start < length and "embedding" not in (kind, r.part.kind)
    ]
    for first, rows in enumerate(smaller[:FUSED_AMONG]):
        # What is fused lies side by side in one module, and is read in one way.
        parent = rows.part.name.rpartition(".")[0]
        beside = [
            r for r in smaller[first + 1 :] if r.view == rows.view and r.part is not rows.part
        ]
        beside.sort(key=lambda each: not each.part.name.startswith(parent))
        for count in range(1, MAX_FUSED):
            for others in itertools.combinations(beside[: FUSED_AMONG - 1], count):
                if sum(each.stop - each.start for each in (rows, *others)) == length:
                    yield from _joined((rows, *others), sizes, 1)


def _split(rows: Rows, length: int, sizes: Sizes) -> Iterator[Option]:
    size = rows.stop - rows.start
    starts = [0, length, size - 2 * length, size - length, (size - length) // 2]
    untouched = size == len(rows.part.matrices[rows.view])
    groupings = [(rows.groups, True), *(sizes.groups(length, size) if untouched else ())]
    for groups, named in groupings:
        for start in dict.fromkeys(n for n in starts if 0 <= n <= size - length):
            first = rows.start + start
            if first % groups == length % groups == 0:
                picked = rows._replace(start=first, stop=first + length, groups=groups)
                cost = untouched + (groups != rows.groups) + UNNAMED * (not named)
                yield Option("rows", (picked,), cost=cost)


def _joined(blocks: Sequence[Rows], sizes: Sizes, cost: int) -> Iterator[Option]:
    for groups, named in [(1, True), *sizes.groups(*(each.stop - each.start for each in blocks))]:
        extra = (groups > 1) + UNNAMED * (not named)
        for number, order in enumerate(itertools.permutations(sorted(blocks, key=_usual_place))):
            yield Option(
                "rows", order, groups=groups, cost=cost + extra + bool(number) * (1 + (groups > 1))
            )


def _usual_place(rows: Rows) -> int:
    own = words(rows.part.name.rpartition(".")[2])
    return next((n for n, word in enumerate(_USUAL_ORDER) if affinity([word], own)), 0)


def _refused(rows: Rows, sizes: Sizes) -> Iterator[Option]:
    """Fused on both sides, in another order or grouping."""
    size, columns = rows.stop - rows.start, rows.part.matrices[rows.view].shape[1]
    if rows.start or size <= columns:
        return
    splits = [[size // n] * n for n in (3, 2) if size % n == 0]
    for queries, keys in itertools.permutations((1, *sizes.heads), 2):
        unit, rest = divmod(size, queries + 2 * keys)
        splits += [[unit * queries, unit * keys, unit * keys]] * (queries > keys and not rest)
    for lengths in splits:
        stops = list(itertools.accumulate(lengths))
        for groups, named in [(1, True), *sizes.groups(*lengths)]:
            blocks = [
                rows._replace(start=b - n, stop=b, groups=groups) for n, b in zip(lengths, stops)
            ]
            for option in _joined(blocks, sizes, (groups > 1) + UNNAMED * (not named)):
                changed = option.groups != groups or list(option.rows) != blocks
                if changed and (1 in (groups, option.groups) or option.groups == groups):
                    yield option


def slot_options(target: Part, role: str, pool: Pool, sizes: Sizes) -> list[Option]:
    """For one weight alone: any of the source's with as many values, a constant, or its own."""
    shape, options = tuple(n for n in target.roles[role].shape if n != 1), list[Option]()
    slots = (
        (part, name, term)
        for part in pool.parts
        for name, term in part.roles.items()
        if term.size == target.roles[role].size and pool.has(part, name)
        if _is_its_member(part, target) and name != "count"
    )
    # What belongs to a layer that is still free is likely to be taken with it.
    ranked = sorted(slots, key=lambda each: pool.is_free(each[0]) and each[0].kind != "other")
    for part, name, term in ranked[:NEAREST]:
        own = tuple(n for n in term.shape if n != 1)
        orders = itertools.permutations(range(len(own))) if len(own) <= 4 else [range(len(own))]
        fits = [tuple(o) for o in orders if tuple(own[axis] for axis in o) == shape]
        whole = pool.is_free(part) and part.kind != "other" and target.kind != "other"
        for order in fits or [tuple(range(len(own))), *[(1, 0)] * (len(own) == 2)]:
            cost = 2 * whole + (not fits) + (list(order) != sorted(order))
            options.append(Option("slot", (Rows(part),), detail=(name, order), cost=cost))
    usual = float(role in ("scale", "variance"))
    made = not target.unit.slots[role].weight.trainable and role == next(iter(target.roles))
    if made and target.kind == "other":  # a table that the model computes for itself
        return [*options, Option("keep")]
    rare = 1 if len(shape) < 2 or target.kind == "embedding" else 4
    # A table with no source is likely sines if it is long, and segments if it is short.
    made |= target.kind == "embedding" and math.prod(shape[:-1]) > MAX_SEGMENTS
    options += [Option("constant", detail=v, cost=rare + (v != usual)) for v in (usual, 1 - usual)]
    return [*options, Option("keep", cost=0 if made else rare + (target.kind != "embedding"))]


def ranked(options: list[Option], target: Part, fit: Fit) -> dict[Hashable, Option]:
    """The likeliest first, each under a label that means the same in the next block."""
    firsts: dict[str, int] = {}
    ranks: dict[Part, int] = {}
    seen: Counter[Hashable] = Counter()
    parts = dict.fromkeys(rows.part for option in options for rows in option.rows)
    for part in sorted(parts, key=lambda part: (fit(part), part.time)):
        firsts.setdefault(part.name.rpartition(".")[0], part.time)
        ranks[part] = seen[part.pattern]
        seen[part.pattern] += 1

    def likelihood(option: Option) -> tuple[int, ...]:
        if not option.rows:
            return 1, option.cost, 1 << 62
        part = option.rows[0].part
        alike = affinity(part.words, target.words) if len(option.rows) == 1 else 0
        spread = max(r.part.time for r in option.rows) - min(r.part.time for r in option.rows)
        around = firsts[part.name.rpartition(".")[0]]
        return max(fit(r.part) for r in option.rows), option.cost, around, -alike, spread, part.time

    def label(option: Option) -> Hashable:
        rows = tuple((r.part.pattern, ranks[r.part], *r[1:]) for r in option.rows)
        return option.form, rows, option.view, option.groups, option.detail, option.stacked

    return {label(option): option for option in sorted(options, key=likelihood)}
