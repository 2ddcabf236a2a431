"""The ways in which a part of the target may be made from parts of the source."""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from ..core.names import affinity, numbers, words
from .parts import MATRICES, LayerPart
from .sizes import Sizes

# Of the source's parts that fit and are free, only so many of the next ones are tried.
NEAREST, FUSED_AMONG, MAX_FUSED = 8, 5, 4
# A stack of more than so many is of experts or blocks, and not of Q, K and V.
MAX_STACKED_ROLES = 3
# A fused weight has at most so many equal blocks, as the modulation of a block's norms has.
MAX_BLOCKS = 9
# A table may be padded to a round size, or begin with unused rows.
MAX_SPARE_ROWS, MAX_SEGMENTS = 256, 16
# The cost of a grouping or an arrangement that no setting names.
UNNAMED = 3
_USUAL_ORDER = ("query", "key", "value", "gate", "up")

SameInput = Callable[[LayerPart], bool]
"""Whether a part of the source is known to have been given the target's own input."""


class Rows(NamedTuple):
    """Some rows of a view of a source. In a fused weight, the same share of each group."""

    part: LayerPart
    view: int = 0  # which of its `matrices`
    start: int = 0
    stop: int = 0
    groups: int = 1

    @property
    def length(self) -> int:
        return self.stop - self.start


@dataclass(frozen=True)
class SourceOption:
    """One way to make a part of the target, or one of its weights.

    | `form`   | Takes                                                        |
    |----------|--------------------------------------------------------------|
    | rows     | Rows of one or more matrices, joined, with their biases      |
    | columns  | Columns of one or more matrices, joined; `rows` says which   |
    | table    | A matrix with a few rows more or fewer, from row `offset`    |
    | roles    | Each weight of a layer of the same kind, such as a norm      |
    | slot     | The one weight `role` of any layer, with its axes in `order` |
    | constant | Nothing: the weight is all `value`                           |
    | keep     | Nothing: the weight stays as it is                           |
    """

    form: Literal["rows", "columns", "table", "roles", "slot", "constant", "keep"]
    rows: tuple[Rows, ...] = ()
    view: int = 0  # of the target
    groups: int = 1  # in which the target interleaves the rows
    offset: int = 0
    role: str = ""
    order: tuple[int, ...] = ()
    value: float = 0.0
    stacked: bool = False  # it makes the first member of a stack, and the others follow
    cost: int = 0  # how unusual it is

    @property
    def sources(self) -> list[LayerPart]:
        return [rows.part for rows in self.rows]

    @property
    def is_of_a_matrix(self) -> bool:
        return self.form in ("rows", "table")

    @property
    def is_of_a_whole_part(self) -> bool:
        return self.form in ("rows", "columns", "table", "roles")

    def dearer(self, by: int) -> SourceOption:
        return replace(self, cost=self.cost + by)


class Pool:
    """The source's parts, and what of them has been taken."""

    def __init__(self, parts: Sequence[LayerPart]) -> None:
        self.parts = parts
        self.now = 0  # the time of the last source that was known to be given the target's input
        self.avoided: Container[Hashable] = ()  # the patterns that are offered last, for now
        self._rows: dict[LayerPart, list[Rows]] = defaultdict(list)
        self._columns: Counter[LayerPart] = Counter()
        self._roles: set[tuple[LayerPart, str]] = set()
        self._gone: set[LayerPart] = set()
        self._taken_calls: dict[Hashable, LayerPart] = {}  # the first of each layer

    def take(self, option: SourceOption, roles: Sequence[str]) -> None:
        for rows in option.rows:
            self._taken_calls.setdefault(rows.part.identity, rows.part)
            if option.form == "columns":
                self._take_columns(rows, roles)
                continue
            if option.form == "rows":
                self._rows[rows.part].append(rows)
            self._roles.update((rows.part, role) for role in roles)
            if option.is_of_a_whole_part:  # the gain of a weight norm goes with its kernel
                self._roles.add((rows.part, "gain"))
            if option.form in ("roles", "table") or not self.free_rows(rows.part):
                self._gone.add(rows.part)
            self._remove_other_views(rows.part)

    def _take_columns(self, columns: Rows, roles: Sequence[str]) -> None:
        part = columns.part
        self._roles.update((part, role) for role in roles)
        self._columns[part] += columns.length
        if self._columns[part] >= part.width:
            self._gone.add(part)

    def _remove_other_views(self, taken: LayerPart) -> None:
        """A stack is on offer both whole and by its members, but is taken in only one way."""
        if taken.count and not taken.scanned:
            for part in self.parts:
                is_another_view = (part.member is None) != (taken.member is None)
                if part.unit is taken.unit and part.call is taken.call and is_another_view:
                    self.remove(part)

    def remove(self, part: LayerPart) -> None:
        self._gone.add(part)
        self._roles.update((part, role) for role in part.roles)

    def is_free(self, part: LayerPart) -> bool:
        return part not in self._gone

    def is_a_further_call(self, part: LayerPart) -> bool:
        return self._taken_calls.get(part.identity, part) is not part

    def on_offer(self) -> Iterator[LayerPart]:
        """Of the free calls of a layer, such as the steps of a cell, the next stands for all."""
        offered = set()
        for part in sorted(self.parts, key=lambda part: part.pattern in self.avoided):
            if not self.is_free(part):
                yield part
            elif (part.identity, self.is_behind(part)) not in offered:
                offered.add((part.identity, self.is_behind(part)))
                yield part

    def is_behind(self, part: LayerPart) -> bool:
        """The target may run its branches in another order, so this may yet be wanted."""
        return part.time < self.now

    def has(self, part: LayerPart, role: str) -> bool:
        return (part, role) not in self._roles

    def free_rows(self, part: LayerPart) -> list[Rows]:
        """Once some rows are taken, the rest are read in the same view and the same groups."""
        taken = sorted(self._rows.get(part, ()), key=lambda rows: rows.start)
        if not taken:
            if not self.has(part, part.main_role):
                return []
            return [Rows(part, view, 0, len(matrix)) for view, matrix in enumerate(part.matrices)]
        starts = [0, *(rows.stop for rows in taken)]
        stops = [*(rows.start for rows in taken), len(part.matrices[taken[0].view])]
        return [taken[0]._replace(start=a, stop=b) for a, b in zip(starts, stops) if a < b]


def whole_options(
    target: LayerPart, pool: Pool, sizes: Sizes, same_input: SameInput
) -> list[SourceOption]:
    """For all the part's roles at once."""
    if target.kind not in (*MATRICES, "other"):
        return _layers_of_its_kind(target, pool)
    options = []
    for view, matrix in enumerate(target.matrices):
        free = _nearest_rows(target, pool, matrix.shape)
        # Only what reads the same input, or else comes next, is worth splitting or fusing.
        likely = [rows for rows in free if same_input(rows.part)] or free[:FUSED_AMONG]
        for option in _arrangements(target, len(matrix), free, likely, sizes):
            if view and any(_is_built_like(source, target) for source in option.sources):
                continue  # two convolutions of one shape need not be read as dense layers
            option = replace(option, view=view)
            if _cuts_across_a_stack(option):
                option = option.dearer(UNNAMED)
            options.append(option.dearer(1) if _is_unusual(option, target) else option)
    return options


def _layers_of_its_kind(target: LayerPart, pool: Pool) -> list[SourceOption]:
    signature = target.kind, target.main.shape
    alike = (part for part in pool.on_offer() if (part.kind, part.main.shape) == signature)
    options = []
    for part in _nearest(list(filter(pool.is_free, alike)), pool):
        same_direction = part.unit.traits.get("backward") == target.unit.traits.get("backward")
        options.append(SourceOption("roles", (Rows(part),), cost=0 if same_direction else 1))
    return options


def _nearest(parts: list[LayerPart], pool: Pool) -> list[LayerPart]:
    """The first few that the run has passed by, and the first few that are still to come."""
    behind = [part for part in parts if pool.is_behind(part)]
    ahead = [part for part in parts if not pool.is_behind(part)]
    return behind[:NEAREST] + ahead[:NEAREST]


def _is_unusual(option: SourceOption, target: LayerPart) -> bool:
    """Whether it pairs layers of two kinds, or reads either side in another view than usual."""
    kinds = {target.kind, *(source.kind for source in option.sources)} - {"other"}
    return len(kinds) > 1 or option.view > 0 or any(rows.view > 0 for rows in option.rows)


def _is_built_like(source: LayerPart, target: LayerPart) -> bool:
    return source.kind == target.kind == "conv" and source.main.shape[1:] == target.main.shape[1:]


def _cuts_across_a_stack(option: SourceOption) -> bool:
    """Whether it takes some rows of a whole stack of experts, where a member would be plainer."""
    for rows in option.rows:
        is_a_whole_stack = rows.part.count > MAX_STACKED_ROLES and rows.part.member is None
        if is_a_whole_stack and rows.length < len(rows.part.matrices[rows.view]):
            return True
    return False


def _nearest_rows(target: LayerPart, pool: Pool, shape: tuple[int, ...]) -> list[Rows]:
    """The next few of each length that are as wide as a matrix of this shape."""
    nearest: list[Rows] = []
    counts: Counter[tuple[int, bool]] = Counter()  # by length, and whether they are behind
    for part in pool.on_offer():
        is_behind = pool.is_behind(part)
        if not pool.is_free(part):
            # An output layer may be the table of embeddings again, and so may a second table.
            fits = part.kind == "embedding" and part.main.shape == shape
            if fits and _is_its_member(part, target) and counts[shape[0], is_behind] < NEAREST:
                nearest.append(Rows(part, stop=shape[0]))
        elif _is_its_member(part, target):
            for rows in pool.free_rows(part):
                is_as_wide = part.matrices[rows.view].shape[1:] == shape[1:]
                if is_as_wide and counts[rows.length, is_behind] < NEAREST:
                    counts[rows.length, is_behind] += 1
                    nearest.append(rows)
    return nearest


def _is_its_member(part: LayerPart, target: LayerPart) -> bool:
    """Of a stack of experts, a layer takes the member with its own number."""
    if part.member is None or part.scanned or part.count <= MAX_STACKED_ROLES:
        return True
    if target.count:
        return part.member == 0
    return (part.member,) == numbers(target.parent)[-1:]


def _is_table(rows: Rows, target: LayerPart) -> bool:
    return "embedding" in (target.kind, rows.part.kind)


def _arrangements(
    target: LayerPart, length: int, free: list[Rows], likely: list[Rows], sizes: Sizes
) -> Iterator[SourceOption]:
    """The ways to get `length` rows. A table is never split or fused."""
    worth_trying = []
    for rows in free:
        has_no_input_to_go_by = _is_table(rows, target) or rows.part.kind == "other"
        if rows in likely or has_no_input_to_go_by:
            worth_trying.append(rows)
            yield from _from_one(target, length, rows, sizes)
        elif rows.length == length:
            yield SourceOption("rows", (rows,))
    shorter = [
        rows for rows in worth_trying if rows.length < length and not _is_table(rows, target)
    ]
    for blocks in _adding_up(shorter, length):
        yield from _joined(blocks, sizes, cost=1)
        if len(blocks) == 2:
            yield from _joined_in_pieces(*blocks, sizes)


def _from_one(target: LayerPart, length: int, rows: Rows, sizes: Sizes) -> Iterator[SourceOption]:
    is_table = _is_table(rows, target)
    if rows.length == length:
        yield SourceOption("rows", (rows,))
        if not is_table:
            yield from _fused_otherwise(rows, sizes)
        return
    if rows.length > length and not is_table:
        yield from _split(rows, length, sizes)
    surplus = rows.length - length
    if (is_table or target.kind == "other") and abs(surplus) <= min(MAX_SPARE_ROWS, length // 2):
        for offset in (surplus, 0):  # the spare rows come first, or last
            yield SourceOption("table", (rows,), offset=offset, cost=2)


def _adding_up(shorter: list[Rows], length: int) -> Iterator[tuple[Rows, ...]]:
    for position, first in enumerate(shorter[:FUSED_AMONG]):
        # What is fused lies side by side in one module, and is read in one way.
        later = shorter[position + 1 :]
        beside = [rows for rows in later if rows.view == first.view and rows.part is not first.part]
        beside.sort(key=lambda rows: not rows.part.name.startswith(first.part.parent))
        for count in range(1, MAX_FUSED):
            for others in itertools.combinations(beside[: FUSED_AMONG - 1], count):
                if first.length + sum(rows.length for rows in others) == length:
                    yield (first, *others)


def _split(rows: Rows, length: int, sizes: Sizes) -> Iterator[SourceOption]:
    """A block of them: one near either end, the middle one, or any of a few equal ones."""
    last = rows.length - length
    possible = [0, length, last - length, last, last // 2]
    if rows.length % length == 0 and rows.length <= MAX_BLOCKS * length:
        possible += range(0, last, length)
    offsets = [n for n in dict.fromkeys(possible) if 0 <= n <= last]
    groupings = {rows.groups: 0}  # each with its cost
    is_untouched = rows.length == len(rows.part.matrices[rows.view])
    if is_untouched:  # or else the first block to be taken has settled the grouping
        groupings = {groups: cost + 1 for groups, cost in _groupings(sizes, length, rows.length)}
    for groups, cost in groupings.items():
        for offset in offsets:
            start = rows.start + offset
            if start % groups == 0 and length % groups == 0:
                block = rows._replace(start=start, stop=start + length, groups=groups)
                if groups > 1 and cost < UNNAMED and offset in (0, last):
                    yield from _split_in_pieces(block, sizes, cost)
                yield SourceOption("rows", (block,), cost=cost)


def _split_in_pieces(block: Rows, sizes: Sizes, cost: int) -> Iterator[SourceOption]:
    """A block that is fused too, but end to end: Q, K and V out of Q, K, V and a gate by head."""
    for pieces in _subdivided(block, sizes):
        settings_fit = all(rows.length in sizes.widths for rows in pieces)
        yield SourceOption("rows", pieces, cost=cost if settings_fit else cost + 2)


def _subdivided(rows: Rows, sizes: Sizes) -> Iterator[tuple[Rows, ...]]:
    """As the blocks that may be fused in them."""
    for lengths in _fused_lengths(rows.length, sizes):
        if all(length % rows.groups == 0 for length in lengths):
            stops = [rows.start + stop for stop in itertools.accumulate(lengths)]
            yield tuple(rows._replace(start=b - n, stop=b) for n, b in zip(lengths, stops))


def _groupings(sizes: Sizes, *lengths: int) -> Iterator[tuple[int, int]]:
    """In how many groups, such as heads, these blocks may be interleaved; each with its cost."""
    yield 1, 0
    for groups, is_named in sizes.groups(*lengths):
        yield groups, 1 if is_named else 1 + UNNAMED


def _joined(blocks: Sequence[Rows], sizes: Sizes, cost: int) -> Iterator[SourceOption]:
    usual, *unusual = itertools.permutations(sorted(blocks, key=_usual_place))
    for groups, grouping_cost in _groupings(sizes, *(rows.length for rows in blocks)):
        option = SourceOption("rows", usual, groups=groups, cost=cost + grouping_cost)
        yield option
        if len(blocks) > MAX_STACKED_ROLES and groups > 1:
            continue  # there are too many orders to try each in every grouping
        reordered = option.dearer(1 if groups == 1 else 2)
        for order in unusual:
            yield replace(reordered, rows=order)


def _joined_in_pieces(first: Rows, second: Rows, sizes: Sizes) -> Iterator[SourceOption]:
    """Head by head, where the first is itself fused end to end."""
    if first.length <= second.length or first.groups > 1:
        return
    for pieces in _subdivided(first, sizes):
        blocks = (*pieces, second)
        for groups, is_named in sizes.groups(*(rows.length for rows in blocks)):
            if is_named:
                yield SourceOption("rows", blocks, groups=groups, cost=3)


def _usual_place(rows: Rows) -> int:
    name = words(rows.part.name.rpartition(".")[2])
    return next((place for place, word in enumerate(_USUAL_ORDER) if affinity([word], name)), 0)


def _fused_otherwise(rows: Rows, sizes: Sizes) -> Iterator[SourceOption]:
    """Fused on both sides, in another order or grouping."""
    columns = rows.part.matrices[rows.view].shape[1]
    if rows.start or rows.length <= columns:
        return
    for lengths in _fused_lengths(rows.length, sizes):
        for groups, cost in _groupings(sizes, *lengths):
            if cost > UNNAMED and len(set(lengths)) > 1:
                continue  # unequal blocks come from the settings, which then name the heads too
            yield from _regrouped(rows, lengths, groups, cost)


def _regrouped(rows: Rows, lengths: list[int], groups: int, cost: int) -> Iterator[SourceOption]:
    """In every order, and grouped on either side or on both. Two sides do not group in two ways."""
    for source_groups, target_groups in dict.fromkeys([(1, groups), (groups, 1), (groups, groups)]):
        blocks = tuple(
            rows._replace(start=stop - length, stop=stop, groups=source_groups)
            for length, stop in zip(lengths, itertools.accumulate(lengths))
        )
        plain = SourceOption("rows", blocks, groups=target_groups)
        plain = plain.dearer(cost * (2 if source_groups == target_groups else 1))
        if source_groups != target_groups:
            yield plain
        for order in itertools.islice(itertools.permutations(blocks), 1, None):
            yield replace(plain, rows=order).dearer(1 if target_groups == 1 else 2)


def _fused_lengths(length: int, sizes: Sizes) -> Iterator[list[int]]:
    """Three or two equal blocks, or Q, K and V where Q or V has other heads than the rest."""
    for count in (3, 2):
        if length % count == 0:
            yield [length // count] * count
    for queries, keys in itertools.permutations((1, *sizes.heads), 2):
        head, rest = divmod(length, queries + 2 * keys)
        if queries > keys and not rest:
            yield [head * queries, head * keys, head * keys]
    for width in sizes.widths:
        values = length - 2 * width
        if values != width and values in sizes.widths:
            yield [width, width, values]


def slot_options(
    target: LayerPart, role: str, pool: Pool, same_input: SameInput
) -> list[SourceOption]:
    """For one weight alone: any of the source's with as many values, a constant, or its own."""
    return [*_single_weights(target, role, pool, same_input), *sourceless_options(target, role)]


def _single_weights(
    target: LayerPart, role: str, pool: Pool, same_input: SameInput
) -> Iterator[SourceOption]:
    wanted = target.roles[role]
    is_learnt = not target.unit.slots[role].weight.buffer

    def is_whole_layer(part: LayerPart) -> bool:
        """What belongs to a layer that is still free is likely to be taken with it."""
        return pool.is_free(part) and part.kind != "other"

    def lateness(slot: tuple[LayerPart, str]) -> tuple[bool, bool, bool]:
        part = slot[0]
        return not same_input(part), is_whole_layer(part), part.has_ended_by(pool.now)

    free = sorted(_of_size(wanted.size, target, pool), key=lateness)
    for part, source_role in free[:NEAREST]:
        cost = 2 if is_whole_layer(part) and target.kind != "other" else 0
        if part.has_ended_by(pool.now) and not same_input(part):
            cost += 1
        if is_learnt and not part.unit.slots[source_role].weight.persistent:
            cost += 1  # a table that the source computes, such as the frequencies of RoPE
        for order, order_cost in _orders(part.roles[source_role].shape, wanted.shape):
            yield SourceOption(
                "slot", (Rows(part),), role=source_role, order=order, cost=cost + order_cost
            )


def _of_size(size: int, target: LayerPart, pool: Pool) -> Iterator[tuple[LayerPart, str]]:
    for part in pool.on_offer():
        for role, term in part.roles.items():
            is_free = term.size == size and role != "count" and pool.has(part, role)
            if is_free and _is_its_member(part, target):
                yield part, role


def _orders(
    shape: tuple[int, ...], wanted: tuple[int, ...]
) -> Iterator[tuple[tuple[int, ...], int]]:
    """The orders of a weight's long axes that give the wanted ones, each with its cost."""
    shape, wanted = _long_axes(shape), _long_axes(wanted)
    plain = tuple(range(len(shape)))
    orders = itertools.permutations(plain) if len(shape) <= 4 else [plain]
    fitting = [order for order in orders if tuple(shape[axis] for axis in order) == wanted]
    for order in fitting:
        yield order, 0 if order == plain else 1
    if not fitting:  # so it is reshaped too
        yield plain, 1
        if len(shape) == 2:
            yield (1, 0), 2


def _long_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(length for length in shape if length != 1)


def sourceless_options(target: LayerPart, role: str) -> list[SourceOption]:
    """A constant, or the values that the weight has."""
    is_computed = role == target.main_role and not target.unit.slots[role].weight.trainable
    if is_computed and target.kind == "other":  # a table that the model computes for itself
        return [SourceOption("keep")]
    shape = _long_axes(target.roles[role].shape)
    if target.kind == "embedding":
        # A table with no source is likely sines if it is long, and segments if it is short.
        is_computed |= math.prod(shape[:-1]) > MAX_SEGMENTS
        constant_cost, keep_cost = 1, 1
    elif len(shape) < 2:
        constant_cost, keep_cost = 1, 2
    else:
        constant_cost, keep_cost = 4, 5
    neutral = 1.0 if role in ("scale", "variance") else 0.0
    return [
        SourceOption("constant", value=neutral, cost=constant_cost),
        SourceOption("constant", value=1 - neutral, cost=constant_cost + 1),
        SourceOption("keep", cost=0 if is_computed else keep_cost),
    ]


def ranked(
    options: list[SourceOption], target: LayerPart, same_input: SameInput
) -> dict[Hashable, SourceOption]:
    """The likeliest first, each under a label that means the same in the next block."""
    module_times: dict[str, int] = {}
    ranks: dict[LayerPart, int] = {}  # among those of its pattern
    counts: Counter[Hashable] = Counter()
    sources = dict.fromkeys(rows.part for option in options for rows in option.rows)
    for source in sorted(sources, key=lambda source: (not same_input(source), source.time)):
        module_times.setdefault(source.parent, source.time)
        ranks[source] = counts[source.pattern]
        counts[source.pattern] += 1

    def unlikelihood(option: SourceOption) -> tuple[float, ...]:
        if not option.rows:
            return True, option.cost, math.inf
        first, *others = option.sources
        times = [source.time for source in option.sources]
        return (
            not all(map(same_input, option.sources)),
            option.cost,
            module_times[first.parent],
            0 if others else -affinity(first.words, target.words),
            max(times) - min(times),
            first.time,
        )

    def label(option: SourceOption) -> Hashable:
        rows = tuple((r.part.pattern, ranks[r.part], *r[1:]) for r in option.rows)
        details = option.offset, option.role, option.order, option.value
        return option.form, rows, option.view, option.groups, details, option.stacked

    return {label(option): option for option in sorted(options, key=unlikelihood)}
