"""What `parity check` has found out about a pair so far. Each of its steps gives the next."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from ...core.settings import Length
from ...inputs.fields import IDS, Given
from ...results import Check, Coverage
from ...sides.recordings.archive import Archive
from ...sides.recordings.scopes import Unavailable
from ...verdict.gaps import Gap
from ..bisect import bisect
from ..compare import Criteria
from .pair import Pair


@dataclass(frozen=True)
class Request:
    """What the user asked for."""

    criteria: Criteria
    budget: int  # of runs, for other inputs
    padding_side: str | None = None


@dataclass(frozen=True)
class Examination:
    pair: Pair
    request: Request
    search: Check  # on the first input. The gaps and notes of the whole pair are told under it
    later: tuple[Check, ...] = ()  # those that the steps have added
    also_made: tuple[str, ...] = ()  # optional inputs, for which there is a run or a gap already
    unrecorded: tuple[str, ...] = ()  # in words, what a recording could not give
    # The named lengths that the step for long inputs left, each with why. None if it did not run.
    unjudged_lengths: dict[Length, str] | None = None
    # The pair on each further input that reaches other layers, and that agreed, by its name.
    further: tuple[tuple[str, Pair], ...] = ()

    def after(self, step: Callable[[Examination], Examination], name: str) -> Examination:
        """`name` says what a recording lacks, if it cannot serve the step."""
        if self.differs:  # one difference is enough, but the port may yet be mended
            self.archive.rehearse(lambda: step(self))
            return self
        try:
            return step(self)
        except Unavailable:
            return self.lacking(name)

    def with_further_input(self, name: str, pair: Pair, check: Check) -> Examination:
        """One that reaches layers which the first does not, as a picture reaches a tower."""
        self.archive.rehearse(lambda: pair.weights_read(0, ("weights read", name)))
        if check.differs:
            return self.with_check(check)
        coverage = joined(self.search.coverage, check.coverage)
        return replace(
            self,
            search=replace(self.search, coverage=coverage),
            later=(*self.later, replace(check, coverage=None)),
            further=(*self.further, (name, pair)),
        )

    def weights_read(self, index: int) -> set[str]:
        """Those that one side computes with on any input that agreed, if its backend can tell."""
        read = self.pair.weights_read(index)
        for name, pair in self.further:
            read |= pair.weights_read(index, ("weights read", name))
        return read

    @property
    def pairs(self) -> list[Pair]:
        return [self.pair, *(pair for _, pair in self.further)]

    @property
    def inputs_given(self) -> set[str]:
        """By the reference's names."""
        given = (name for pair in self.pairs for name in pair.first.routes[0])
        return {*self.also_made, *given}

    def with_check(self, check: Check) -> Examination:
        return replace(self, later=(*self.later, check))

    def with_gaps(self, *gaps: Gap) -> Examination:
        unjudged = *self.search._unjudged, *gaps
        return replace(self, search=replace(self.search, _unjudged=unjudged))

    def with_note(self, note: str) -> Examination:
        return replace(self, search=replace(self.search, notes=(*self.search.notes, note)))

    def lacking(self, what: str) -> Examination:
        return replace(self, unrecorded=(*self.unrecorded, what))

    @property
    def archive(self) -> Archive:
        """The reference's."""
        return self.pair.models[0].archive

    @property
    def was_probed(self) -> bool:
        return any(check.tried for check in self.later)

    @property
    def differs(self) -> bool:
        """The runs then ended early, so what they did not reach is beside the point."""
        return any(check.differs for check in (self.search, *self.later))

    @cached_property
    def longest(self) -> int:
        """Of the inputs that agreed, in tokens. It is 0 for models that take none."""
        axes = Given.of(self.pair.sides[0].inputs).axes
        given = [axis.size for axis in axes if axis.main.role in IDS]
        return max([0, *given, *(check._longest for check in self.later)])

    @cached_property
    def same_code(self) -> bool:
        reference, candidate = self.pair.models
        try:
            return self.pair.has_one_program and reference.code.is_same(candidate.code)
        except Unavailable:
            return False


def begin(pair: Pair, request: Request) -> Examination:
    """With the search on the first input."""
    criteria = replace(request.criteria, mask=pair.mask)
    search = bisect(*pair.sides, criteria, None)
    if any(row.cause == "sampling" for row in search.rows):
        pair = pair.seeded(0)
        search = bisect(*pair.sides, criteria, None)
    notes = [*pair.notes, *search.notes]
    if pair.sides[0].seed is not None:
        notes.append("both sides sample from one seed")
    gaps = *pair.gaps, *search._unjudged
    search = replace(search, inputs=pair.first.inputs, notes=tuple(notes), _unjudged=gaps)
    return Examination(pair, replace(request, criteria=criteria), search)


def joined(first: Coverage | None, second: Coverage | None) -> Coverage | None:
    """Of two searches. The counts are those of the one that judged more."""
    if first is None or second is None:
        return first
    heard = (first._called[1] - first._muted) | (second._called[1] - second._muted)
    return replace(
        max(first, second, key=lambda coverage: coverage.parameters),
        _never_ran=first._never_ran & second._never_ran,
        _muted=(first._muted | second._muted) - heard,
        _called=tuple(a | b for a, b in zip(first._called, second._called)),
    )
