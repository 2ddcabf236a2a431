"""One run of the target, in which each layer is given its weights just as the run reaches it.

A layer's input shows which of the source's layers it may be, and whether all before it was right.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ..core.taps import Event, Finished
from ..core.tensors import Array, Tensor
from ..core.trace import Activation, floats_of
from ..sides.runs import RunError, RunSpec
from ..sides.side import Side
from ..weights.terms import Term, assembled
from .likeness import UNLIKE, Likeness, Seen
from .options import Fit, Option, Pool, ranked, slot_options, whole_options
from .parts import Part, member_of
from .recipes import Change, follower, made_by
from .sizes import Sizes
from .stacks import family, for_all_members
from .writer import Writer

Key = tuple[str, str | None]  # a part's name, and its role if that is decided alone
OUTPUTS = "the outputs"
# A run goes on past so many inputs that match nothing, since a later one may match again.
PATIENCE = 4
# Rounding builds up, so the limit follows the errors that were accepted, this far and no further.
DRIFT, MAX_DRIFT = 6, 50
# An input that is further from the source's than this is not the same quantity.
PATCHED_WITHIN = 0.8


class Choice(NamedTuple):
    label: Hashable
    changes: tuple[Change, ...] = ()


@dataclass
class Decision:
    key: Key
    part: Part
    choice: Choice
    options: dict[Hashable, Option]
    at: int  # how many checkpoints came before it
    rivals: bool  # another layer of the source, or other rows of it, read the same input
    until: int | None = None  # and before its module ended
    weights: list[str] = field(default_factory=list)

    @property
    def option(self) -> Option:
        return self.options[self.choice.label]


class Checkpoint(NamedTuple):
    name: str
    kin: Hashable  # equal for the same place in every block
    likeness: Likeness
    matched: bool
    decided: int  # so many decisions came before it
    sure: bool = True  # it must match, as the input of a layer that is hidden in another need not


@dataclass(frozen=True)
class Plan:
    """All that every attempt shares."""

    runner: Side
    spec: RunSpec
    writer: Writer
    sources: list[Part]
    reserved: frozenset[Part]  # by the user's rules
    at_entry: Mapping[str, list[Part]]  # the target's parts, by the module that brings them
    idle: frozenset[Part]  # they run, but no output depends on them
    fixed: frozenset[str]  # the target's weights that rules have settled
    sizes: Sizes
    limit: float
    padded: bool
    error_of: Callable[[Any], float]  # of the target's output


class Attempt:
    """`forced` choices stand. Others follow their siblings in the block before, or are likeliest.

    At a checkpoint whose kin is `excused`, the source's tensor is patched in if the value is True.
    """

    def __init__(
        self,
        plan: Plan,
        forced: Mapping[Key, Choice],
        excused: Mapping[Hashable, bool],
        patience: float = PATIENCE,
    ) -> None:
        self.plan, self.forced, self._excused, self._patience = plan, forced, excused, patience
        self._late = True
        while self._late:
            self._run()

    def _run(self) -> None:
        self.decisions: list[Decision] = []
        self.checkpoints: list[Checkpoint] = []
        self.terms: dict[str, Term | None] = {}  # None for a weight that keeps its values
        self.raised: RunError | None = None
        self.pool = Pool(self.plan.sources)
        for part in self.plan.reserved:
            self.pool.remove(part)
        self._late, self._missed, self._limit = False, 0, self.plan.limit
        self._calls: Counter[str] = Counter()
        self._siblings: dict[Hashable, Choice] = {}
        self._views: dict[str, dict[Term, Term]] = defaultdict(dict)
        self._later: dict[Part, list[Part]] = {}  # the source's parts for a layer's next calls
        try:
            run = self.plan.runner.watch(self.plan.spec, self._see, keep=self.plan.error_of)
            if (error := run.output) is not None:
                matched = error <= self._limit
                at = len(self.decisions)
                self.checkpoints.append(Checkpoint(OUTPUTS, OUTPUTS, Likeness(error), matched, at))
        except RunError as error:
            self.raised = error
        finally:
            self.plan.writer.refresh()

    @property
    def agrees(self) -> bool:
        return any(each.name == OUTPUTS and each.matched for each in self.checkpoints[-1:])

    @property
    def progress(self) -> float:
        """A block that does nothing hands on a tensor that matched before, which is no progress."""
        matched = {each.likeness.activation for each in self.checkpoints if each.matched}
        return np.inf if self.agrees else len(matched)

    def _see(self, event: Event) -> dict[str, Tensor] | None:
        if event.edge == "out":
            for decision in self.decisions:
                if decision.until is None and decision.part.module == event.layer:
                    decision.until = len(self.checkpoints)
            return None
        self._calls[event.layer] += 1
        parts = self.plan.at_entry.get(event.layer)
        if not parts:
            return None
        floats = ((slot, floats_of(tensor)) for slot, tensor in event.tensors.items())
        slot, values = next((each for each in floats if each[1] is not None), ("", None))
        seen = None if values is None else Seen(values, self._limit, self.plan.padded)
        ids = [t.data for t in event.tensors.values() if "int" in t.dtype]
        first, self._decided, self._sure = self._calls[event.layer] == 1, len(self.decisions), True
        found = [self._decide(p, seen, ids) if first else self._again(p, seen) for p in parts]
        if self._late:
            raise Finished
        evidence = [(likeness, part) for likeness, part in zip(found, parts) if likeness]
        if seen is None or not evidence:
            return None
        likeness, part = min(evidence, key=lambda each: each[0].error)
        patch = self._note(f"{part.name}#{self._calls[event.layer]}", part, likeness, seen.values)
        return None if patch is None else {slot: Tensor.of(patch)}

    def _note(self, name: str, part: Part, likeness: Likeness, values: Array) -> Array | None:
        matched = likeness.error <= self._limit
        self.checkpoints.append(
            Checkpoint(name, part.pattern, likeness, matched, self._decided, self._sure)
        )
        if matched:
            self._limit = min(max(self._limit, DRIFT * likeness.error), MAX_DRIFT * self.plan.limit)
        self._missed = 0 if matched or part.pattern in self._excused else self._missed + self._sure
        if self._missed >= self._patience:
            raise Finished
        error, activation, layout = likeness
        wanted = not matched and self._excused.get(part.pattern) and error < PATCHED_WITHIN
        return (
            layout.whole(activation.kept.get(), values.shape)
            if wanted and layout and activation
            else None
        )

    def _again(self, part: Part, seen: Seen | None) -> Likeness | None:
        """A further call, of a layer that is shared or scanned."""
        if not self._later.get(part):
            return None
        source = self._later[part].pop(0)
        self.pool.remove(source)
        return None if seen is None or source.hidden or part.hidden else _likeness(source, seen)

    def _decide(self, part: Part, seen: Seen | None, ids: list[Array]) -> Likeness | None:
        """How like its source's input the part's own is, where that says anything."""
        plan = self.plan

        @cache
        def fit(source: Part) -> int:
            if part.kind == "embedding" and source.call:
                theirs = source.call.integers.values()
                return 1 - any(set(a.flat) == set(b.flat) for a in ids for b in theirs)
            if seen is None or part.kind == "other":
                return 1
            return int(not any(map(seen.is_like, _inputs(source))))

        open_roles = [role for role in part.roles if self._is_open(part, role)]
        member = member_of(part, None) if part.count and not part.scanned else None
        options = whole_options(part, self.pool, plan.sizes, fit) if open_roles else []
        options = self._stackable(options, part) if part.scanned else options
        if member:
            options += self._stackable(whole_options(member, self.pool, plan.sizes, fit), part)
        if part in plan.idle:  # nothing would show a wrong choice, so it must be a plain one
            options = [
                o
                for o in options
                if not o.cost and seen and _is_same(o.rows[0].part, seen, self._limit)
            ]
            if not options:
                return None
        likeness = None
        if part.kind != "other" and (options := [o for o in options if o.rows]):
            unusual = part.kind == "embedding" or all(o.form == "table" for o in options)
            others = slot_options(part, next(iter(part.roles)), self.pool, plan.sizes)
            options += [
                replace(o, cost=o.cost + 2 * bool(part.unit.main.weight.trainable))
                for o in others
                if unusual and not o.rows
            ]
            decision = self._choose(part, None, options, fit, member)
            sources = [rows.part for option in options for rows in option.rows]
            chosen = [rows.part for rows in decision.option.rows]
            if seen and not part.hidden:
                matching = (_likeness(source, seen) for source in sources if not fit(source))
                likeness = next(matching, None) or next((_likeness(s, seen) for s in chosen), None)
                self._sure = not any(source.hidden for source in chosen)
            options = []
        for role in (role for role in part.roles if self._is_open(part, role)):
            own = slot_options(part, role, self.pool, plan.sizes)
            if part.count:
                alone = slot_options(member, role, self.pool, plan.sizes) if member else own
                own = self._stackable(alone, part) + (own if member else [])
            self._choose(part, role, options + own, fit, member)
        return likeness

    def _is_open(self, part: Part, role: str) -> bool:
        weight = self.plan.writer.target.weights[part.unit.slots[role].weight.name]
        done = weight.first_name in self.terms or weight.name in self.plan.fixed
        made = part.roles[role] in self._views[weight.name]
        return (
            not (done or made or role == "count") and "float" in weight.dtype and weight.persistent
        )

    def _stackable(self, options: list[Option], part: Part) -> list[Option]:
        usable = {rows.part for option in options for rows in option.rows}
        usable = {each for each in usable if self._family(each, part)}
        kept = (each for each in options if usable.issuperset(rows.part for rows in each.rows))
        return [replace(option, stacked=True) for option in kept]

    def _family(self, first: Part, part: Part) -> list[Part] | None:
        return family(first, self.plan.sources, part.count, blocks=part.scanned)

    def _choose(
        self, part: Part, role: str | None, every: list[Option], fit: Fit, member: Part | None
    ) -> Decision:
        options = ranked(every, part, fit)
        key, kin = (part.name, role), (part.pattern, role)
        likeliest = next(iter(options))
        # What was done to one norm is likely done to all of its class.
        alike = (
            part.unit.layer.type,
            role,
            *(r.part.unit.layer.type for r in options[likeliest].rows),
        )
        default = Choice(likeliest, self._siblings.get(alike, Choice(None)).changes)
        sibling = self._siblings.get(kin)
        theirs = options[sibling.label].rows if sibling and sibling.label in options else ()
        if any(
            fit(rows.part) > fit(best.part) for rows in theirs for best in options[likeliest].rows
        ):
            sibling = None  # layers of one pattern may take turns at two jobs
        choice = next(
            c for c in (self.forced.get(key), sibling, default) if c and c.label in options
        )
        alive = {rows for each in every for rows in each.rows if not fit(rows.part)}
        self._siblings[kin] = choice
        self._siblings[alike] = Choice(None, tuple(c for c in choice.changes if c.kind == "offset"))
        self.decisions.append(
            decision := Decision(key, part, choice, options, len(self.checkpoints), len(alive) > 1)
        )
        self._apply(decision, member if member and decision.option.stacked else part)
        return decision

    def _apply(self, decision: Decision, part: Part) -> None:
        option, role, pool = decision.option, decision.key[1], self.pool
        main, changes = next(iter(part.roles)), decision.choice.changes
        whole = option.form in ("rows", "table", "roles")
        made = made_by(option, changes, part, None if whole else role or main, pool)
        sources = [rows.part for rows in option.rows]
        folds = (
            follower(sources[c.block], c.how, pool)
            for c in changes
            if c.kind == "fold" and c.block < len(sources)
        )
        folded = [each for each in folds if each]
        families = [self._family(each, part) or [] for each in sources] if option.stacked else []
        detail: Any = option.detail
        used = (
            [detail[0]]
            if option.form == "slot"
            else [*made, *(next(iter(s.roles)) for s in sources)]
        )
        pool.take(option, used)
        for each in (*folded, *(other for members in families for other in members[1:])):
            pool.remove(each)
        if sources and whole:
            again = [
                p for p in pool.parts if p.unit is sources[0].unit and p.time > sources[0].time
            ]
            self._later[decision.part] = families[0][1:] if families and part.scanned else again
        if option.form == "keep":
            self._write(decision, part.unit.slots[role or main].weight.name, None)
        for name, term in made.items():
            if not self._is_open(part, name):
                continue
            weight = part.unit.slots[name].weight.name
            matrix = name == main and option.form in ("rows", "table")
            view = part.matrices[option.view] if matrix else part.roles[name]
            self._views[weight][view] = term
            if (built := assembled(self._views[weight])) is not None:
                built = for_all_members(built, families, part.count) if option.stacked else built
                self._write(decision, weight, built)

    def _write(self, decision: Decision, name: str, term: Term | None) -> None:
        name = self.plan.writer.target.weights[name].first_name
        self.terms[name] = term
        decision.weights.append(name)
        # A scan has read its weights before its first step, so the run must start again.
        self._late |= self.plan.writer.put(name, term) and decision.part.scanned


def _inputs(source: Part) -> list[Activation]:
    """A layer that is hidden in a fused module may read any of that module's arguments."""
    entries = [*source.call.entries.values()] if source.call else []
    return entries[: 3 if source.hidden and source.module else 1 - source.hidden]


def _likeness(source: Part, seen: Seen) -> Likeness:
    return min(map(seen, _inputs(source)), key=lambda each: each.error, default=Likeness(UNLIKE))


def _is_same(source: Part, seen: Seen, limit: float) -> bool:
    error, _, layout = _likeness(source, seen)
    return error <= limit and layout is not None and not source.hidden
