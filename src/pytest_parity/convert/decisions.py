"""Decides where each part of the target gets its weights from, as one run reaches it."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import NamedTuple

from ..core.terms import Term
from ..weights.formulas.assembly import assembled
from .arrivals import Arrival, has_same_input, likeness_of
from .columns import column_options
from .likeness import Likeness
from .options import (
    UNNAMED,
    Pool,
    SameInput,
    SourceOption,
    ranked,
    slot_options,
    sourceless_options,
    whole_options,
)
from .parts import LayerPart, member_of
from .plan import Plan
from .recipes import Change, Made, follower, made_by
from .shared_rows import Order
from .stacks import family, for_all_members

Key = tuple[str, str | None]  # a part's name, and its role if that is decided alone

# Added to the cost of leaving a table with no source, if that table is trainable.
TRAINABLE_PENALTY = 2
# So many of the source's layers are asked whether they were given an input.
LOOK_AHEAD = 100


class Pick(NamedTuple):
    """An option, by its label, and what is done to its weights."""

    label: Hashable
    changes: tuple[Change, ...] = ()


@dataclass
class Decision:
    part: LayerPart
    role: str | None  # if that is decided alone
    pick: Pick
    options: dict[Hashable, SourceOption]
    has_rivals: bool  # another layer of the source, or other rows of it, read the same input
    at: int  # how many waypoints came before it
    until: int | None = None  # and before its module ended
    weights: list[str] = field(default_factory=list)  # those that it wrote

    @property
    def key(self) -> Key:
        return self.part.name, self.role

    @property
    def option(self) -> SourceOption:
        return self.options[self.pick.label]


class InputEvidence(NamedTuple):
    """How like its source's input a part's own is."""

    likeness: Likeness | None
    sure: bool = True  # it must match, as the input of a layer that is hidden in another need not


class _Question(NamedTuple):
    """The part that is being decided."""

    part: LayerPart
    member: LayerPart | None  # one of its members, if it is a stack of experts
    arrival: Arrival
    same_input: SameInput


class Decider:
    """Picks a source for each part: the `forced` one, its sibling's, or else the likeliest.

    A part's sibling is the same layer in the block before.
    """

    def __init__(self, plan: Plan, forced: Mapping[Key, Pick]) -> None:
        self._plan, self._forced = plan, forced
        self.decisions: list[Decision] = []
        self.terms: dict[str, Term | None] = {}  # None for a weight that keeps its values
        self.must_start_again = False
        self._guesses: dict[LayerPart, LayerPart] = {}  # by a source, who took it with no evidence
        self._pool = Pool(plan.sources)
        for part in plan.reserved:
            self._pool.remove(part)
        self._last_picks: dict[Hashable, Pick] = {}  # by the part's pattern and the role
        self._last_offsets: dict[Hashable, tuple[Change, ...]] = {}  # by the layers' classes
        self._views: dict[str, dict[Term, Term]] = defaultdict(dict)  # what each weight has so far
        self._later_sources: dict[LayerPart, list[LayerPart]] = {}  # for a layer's next calls

    def first_call(self, part: LayerPart, arrival: Arrival) -> InputEvidence | None:
        """Writes the part's weights. Returns what its input says, if that says anything."""
        is_stack_of_experts = part.count > 0 and not part.scanned
        member = member_of(part, None) if is_stack_of_experts else None
        same_input = cache(partial(has_same_input, part, arrival))
        question = _Question(part, member, arrival, same_input)
        self._pool.avoided = self._plan.refuted[part.pattern]
        self._find_the_time(question)
        self._merge_calls(question)
        options = self._whole_options(question)
        if part in self._plan.unused:  # nothing would show a wrong choice, so it must be plain
            options = [option for option in options if _is_beyond_doubt(option, arrival)]
            if not options:
                return None
        if options and part.kind != "other":
            evidence = self._decide_whole(question, options)
            self._decide_open_roles(question, [])
            return evidence
        decided = len(self.decisions)
        self._decide_open_roles(question, options)
        return _evidence_of_a_bare_weight(self.decisions[decided:], question)

    def later_call(self, part: LayerPart, arrival: Arrival) -> InputEvidence | None:
        """A further call, of a layer that is shared or scanned."""
        if not self._later_sources.get(part):
            return None
        sources = self._later_sources[part]
        source = sources.pop(0)
        self._pool.remove(source)
        if arrival.floats is None or source.hidden or part.hidden:
            return None
        # The sides may cut a text into other pieces, and then their calls are not in step.
        in_turn = [source, *sources[:LOOK_AHEAD]]
        witness = next((s for s in in_turn if has_same_input(part, arrival, s)), source)
        return InputEvidence(likeness_of(witness, arrival.floats))

    # The options.

    def _find_the_time(self, question: _Question) -> None:
        """Where in the source's run this is. Two towers may run in either order."""
        part = question.part
        if part.hidden or not question.arrival.on_track:
            return
        free = filter(self._pool.is_free, self._plan.sources)
        alike = (s for s in free if not s.hidden and s.kind == part.kind and s.width == part.width)
        source = next(filter(question.same_input, itertools.islice(alike, LOOK_AHEAD)), None)
        if source:
            self._pool.now = source.time

    def _merge_calls(self, question: _Question) -> None:
        """Where the source takes a batch item by item, one of its calls stands for all."""
        for calls in self._plan.repeated:
            free = [source for source in calls if self._pool.is_free(source)]
            if len(free) > 1 and question.same_input(free[0]):
                for source in filter(question.same_input, free[1:]):
                    self._pool.remove(source)

    def _is_open(self, part: LayerPart, role: str) -> bool:
        """Whether the weight in this role is to be converted, and has no source yet."""
        weight = self._plan.writer.target.weights[part.unit.slots[role].weight.name]
        if role == "count" or "float" not in weight.dtype or not weight.persistent:
            return False
        if weight.first_name in self.terms or weight.name in self._plan.fixed:
            return False
        return part.roles[role] not in self._views[weight.name]

    def _whole_options(self, question: _Question) -> list[SourceOption]:
        part, member, arrival, same_input = question
        options = []
        if any(self._is_open(part, role) for role in part.roles):
            options = whole_options(part, self._pool, self._plan.sizes, same_input)
            has_a_counterpart = any(all(map(same_input, o.sources)) for o in options)
            if arrival.floats and arrival.on_track and not has_a_counterpart:
                options += column_options(part, arrival.floats, self._pool)
        if part.scanned:
            return self._for_a_stack(options, part)
        if member:
            of_a_member = whole_options(member, self._pool, self._plan.sizes, same_input)
            options += self._for_a_stack(of_a_member, part)
        return options

    def _slot_options(self, question: _Question, role: str) -> list[SourceOption]:
        part, member, _, same_input = question
        options = slot_options(part, role, self._pool, same_input)
        if part.scanned:
            return self._for_a_stack(options, part)
        if member:
            of_a_member = slot_options(member, role, self._pool, same_input)
            return self._for_a_stack(of_a_member, part) + options
        return options

    def _for_a_stack(self, options: list[SourceOption], stack: LayerPart) -> list[SourceOption]:
        """Those options for a first member whose sources have siblings for the other members."""
        sources = {rows.part for option in options for rows in option.rows}
        usable = {source for source in sources if family(source, self._plan.sources, stack)}
        stackable = [option for option in options if usable.issuperset(option.sources)]
        return [replace(option, stacked=True) for option in stackable]

    # Picking one.

    def _decide_whole(
        self, question: _Question, options: list[SourceOption]
    ) -> InputEvidence | None:
        part = question.part
        options = options + _sourceless_tables(part, options)
        picked = self._decide(question, None, options).option
        chosen, floats = picked.sources, question.arrival.floats
        if floats is None or part.hidden or picked.form == "columns":
            return None
        # If any source read this input, all before was right, whichever source was picked.
        offered = (source for option in options for source in option.sources)
        witness = next(filter(question.same_input, offered), None)
        if witness is None and chosen:
            witness = chosen[0]
        likeness = likeness_of(witness, floats) if witness else None
        return InputEvidence(likeness, sure=not any(source.hidden for source in chosen))

    def _decide_open_roles(self, question: _Question, of_the_whole: list[SourceOption]) -> None:
        """Each alone. The options `of_the_whole` part compete with those for one weight."""
        for role in question.part.roles:
            if self._is_open(question.part, role):
                self._decide(question, role, of_the_whole + self._slot_options(question, role))

    def _decide(
        self, question: _Question, role: str | None, options: list[SourceOption]
    ) -> Decision:
        part, member, arrival, same_input = question
        options = [self._dearer_if_spoken_for(option, question) for option in options]
        by_label = ranked(options, part, same_input)
        pick = self._pick(question, role, by_label)
        readers = {rows for option in options for rows in option.rows if same_input(rows.part)}
        has_rivals = len(readers) > 1
        decision = Decision(part, role, pick, by_label, has_rivals, at=arrival.waypoints)
        self.decisions.append(decision)
        self._note_a_guess(decision.option, question)
        made_for = member if member and decision.option.stacked else part
        self._carry_out(decision, made_for, _other_channels(decision.option, question))
        return decision

    def _dearer_if_spoken_for(self, option: SourceOption, question: _Question) -> SourceOption:
        for source in option.sources:
            is_refuted = source.pattern in self._pool.avoided
            # A further call of a layer that has its place is more often a step than a shared layer.
            is_taken = self._pool.is_a_further_call(source)
            if (is_refuted or is_taken) and not question.same_input(source):
                return option.dearer(UNNAMED)
        return option

    def _note_a_guess(self, option: SourceOption, question: _Question) -> None:
        """A bare weight is decided early, and may take the source of a layer that is yet to come.

        That layer then finds none that read its input, and the run starts again without the guess.
        """
        part, _, arrival, same_input = question
        if any(map(same_input, option.sources)):
            return
        for source, guesser in self._guesses.items():
            refuted = self._plan.refuted[guesser.pattern]
            may_be_its_own = arrival.on_track and source.main.size == part.main.size
            if may_be_its_own and source.pattern not in refuted and same_input(source):
                refuted.add(source.pattern)
                self.must_start_again = True
        if part.hidden:
            self._guesses.update(dict.fromkeys(option.sources, part))

    def _pick(
        self, question: _Question, role: str | None, options: dict[Hashable, SourceOption]
    ) -> Pick:
        part = question.part
        likeliest_label, likeliest = next(iter(options.items()))
        source_classes = [source.unit.layer.type for source in likeliest.sources]
        classes = part.unit.layer.type, role, *source_classes
        forced = self._forced.get((part.name, role))
        sibling = self._last_picks.get((part.pattern, role))
        if forced and forced.label in options:
            pick = forced
        elif sibling and _may_follow(options.get(sibling.label), likeliest, question.same_input):
            pick = sibling
        else:  # what was added to one norm's gain is likely added to all of its class
            pick = Pick(likeliest_label, self._last_offsets.get(classes, ()))
        self._last_picks[part.pattern, role] = pick
        self._last_offsets[classes] = tuple(c for c in pick.changes if c.kind == "offset")
        return pick

    # Carrying it out.

    def _carry_out(self, decision: Decision, part: LayerPart, channels: tuple[Order, ...]) -> None:
        """`part` is the decision's, or its first member."""
        option, role = decision.option, decision.role or part.main_role
        made = made_by(option, decision.pick.changes, part, role, self._pool, channels)
        families = []
        if option.stacked:
            families = [family(source, self._plan.sources, part) for source in option.sources]
        self._take_sources(decision, made, families)
        if option.is_of_a_whole_part and option.form != "columns":
            self._later_sources[decision.part] = self._sources_of_later_calls(decision, families)
        if option.form == "keep":
            self._write(decision, part.unit.slots[role].weight.name, term=None)
        for made_role, term in made.items():
            whole = self._add_view(part, made_role, option, term)
            if whole is None:
                continue
            if option.stacked:
                whole = for_all_members(whole, families, part.count)
            self._write(decision, part.unit.slots[made_role].weight.name, whole)

    def _take_sources(
        self, decision: Decision, made: Made, families: list[list[LayerPart]]
    ) -> None:
        """Takes what the decision uses out of the pool, so that no later part is offered it."""
        option, pool = decision.option, self._pool
        also_taken = self._folded_in(decision)
        for members in families:
            also_taken += members[1:]
        if option.form == "slot":
            pool.take(option, [option.role])
        else:
            pool.take(option, [*made, *(source.main_role for source in option.sources)])
        for source in also_taken:
            pool.remove(source)

    def _sources_of_later_calls(
        self, decision: Decision, families: list[list[LayerPart]]
    ) -> list[LayerPart]:
        """For a scanned layer, the other members. For a shared one, its source's later calls."""
        if families and decision.part.scanned:
            return families[0][1:]
        first = decision.option.sources[0]
        calls = (source for source in self._pool.parts if source.unit is first.unit)
        return [source for source in calls if source.time > first.time]

    def _folded_in(self, decision: Decision) -> list[LayerPart]:
        sources = decision.option.sources
        followers = (
            follower(sources[change.block], change.how, self._pool)
            for change in decision.pick.changes
            if change.kind in ("fold", "weight-norm") and change.block < len(sources)
        )
        return list(filter(None, followers))

    def _add_view(
        self, part: LayerPart, role: str, option: SourceOption, term: Term
    ) -> Term | None:
        """Gives the whole weight once its last block is known, as after Q, K and V."""
        if not self._is_open(part, role):
            return None
        is_the_matrix = option.is_of_a_matrix and role == part.main_role
        view = part.matrices[option.view] if is_the_matrix else part.roles[role]
        views = self._views[part.unit.slots[role].weight.name]
        views[view] = term
        return assembled(views)

    def _write(self, decision: Decision, name: str, term: Term | None) -> None:
        name = self._plan.writer.target.weights[name].first_name
        self.terms[name] = term
        decision.weights.append(name)
        changed = self._plan.writer.put(name, term)
        if changed and decision.part.in_a_scan:  # which has read its weights before its first step
            self.must_start_again = True


def _sourceless_tables(part: LayerPart, options: list[SourceOption]) -> list[SourceOption]:
    """A table may have no source: it may be one of sines, or one that must be zero."""
    is_a_table = part.kind == "embedding" or all(option.form == "table" for option in options)
    if not is_a_table:
        return []
    penalty = TRAINABLE_PENALTY if part.unit.main.weight.trainable else 0
    return [option.dearer(penalty) for option in sourceless_options(part, part.main_role)]


def _other_channels(option: SourceOption, question: _Question) -> tuple[Order, ...]:
    """The order in which the part is given the channels that its source was given, if another."""
    floats = question.arrival.floats
    if floats is None or not option.sources or not question.same_input(option.sources[0]):
        return ()
    if not (question.part.alone and option.sources[0].alone):
        return ()
    return likeness_of(option.sources[0], floats).channels


def _evidence_of_a_bare_weight(
    decisions: list[Decision], question: _Question
) -> InputEvidence | None:
    """Its layer may do a part of what the source's does, so only a match counts."""
    part, floats = question.part, question.arrival.floats
    if floats is None or part.kind != "other" or not part.alone:
        return None
    chosen = (source for decision in decisions for source in decision.option.sources)
    witness = next(filter(question.same_input, chosen), None)
    return InputEvidence(likeness_of(witness, floats), sure=False) if witness else None


def _is_beyond_doubt(option: SourceOption, arrival: Arrival) -> bool:
    """Whether it plainly copies a layer that was given the very same input."""
    source = option.sources[0]
    if option.cost or arrival.floats is None or source.hidden:
        return False
    likeness = likeness_of(source, arrival.floats)
    return likeness.error <= arrival.floats.limit and likeness.layout is not None


def _may_follow(
    siblings_option: SourceOption | None, likeliest: SourceOption, same_input: SameInput
) -> bool:
    """Whether a part may take its sibling's option, though another is the likeliest.

    Layers of one pattern may take turns at jobs. So it may not if the likeliest has a source that
    read this input, and the sibling's has one that did not.
    """
    if siblings_option is None:
        return False
    if all(map(same_input, siblings_option.sources)):
        return True
    return not any(map(same_input, likeliest.sources))
