"""Names the module to blame for each faulty match, and groups the calls of a loop."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from ..core.matches import Match
from ..core.modules import ancestors
from .comparison import Comparison, MatchVerdict
from .trials import Trials

# One layer out of turn is one wrong weight. This many of a block, all alike, are the block.
MIN_LAYERS = 2


@dataclass(frozen=True)
class Blame:
    verdict: MatchVerdict  # on its first bad call
    bad_calls: int = 1

    @property
    def match(self) -> Match:
        return self.verdict.match

    @property
    def shown_at(self) -> Match:
        """Where the error shows: later than `match` if that only reorders channels."""
        return self.verdict.shown_at or self.match

    @property
    def only_reorders(self) -> bool:
        """Its values are right, and a later place showed that their order is wrong."""
        return self.shown_at is not self.match and bool(self.match.plain)


@dataclass(frozen=True)
class Misplaced:
    """A block of a stack that runs in another turn than the reference's."""

    block: str  # the candidate's
    holds: str  # the reference's block whose weights it has
    due: str  # the reference's block in whose turn it runs


class Reordering(NamedTuple):
    first: Blame
    moved: list[Misplaced]


def blame(comparison: Comparison) -> list[Blame]:
    """One for each faulty place, in the order of execution."""
    first_verdicts: dict[str, MatchVerdict] = {}
    bad_calls: dict[str, set[int]] = defaultdict(set)
    for match in comparison.errors:
        verdict = comparison.verdicts.get(match)
        if verdict and (verdict.kind == "fault" or verdict.epsilons):
            first_verdicts.setdefault(match.cand_place, verdict)
            bad_calls[match.cand_place].add(match.origin.tap.call)
    return [Blame(verdict, len(bad_calls[place])) for place, verdict in first_verdicts.items()]


def blame_up_to_a_reordering(
    comparison: Comparison, trials: Trials
) -> tuple[list[Blame], Reordering | None]:
    """The faults before blocks that are out of order, and one account of all that follows."""
    if trials.candidate.quantised:
        return [], None  # it differs everywhere
    blamed = blame(comparison)
    if not blamed or trials.outputs.agree:
        return blamed, None
    moved = _out_of_order(comparison)
    if not moved:
        return blamed, None
    for index, fault in enumerate(blamed):
        # Parallel blocks may run in any order, so a moved block counts only if it shows a fault.
        if moved[0].block in ancestors(fault.match.cand_place):
            return blamed[:index], Reordering(fault, moved)
    return blamed, None


def _out_of_order(comparison: Comparison) -> list[Misplaced]:
    """In the order in which the candidate runs them. Each layer votes for its block's place."""
    ref_calls = comparison.trace.calls
    votes: Counter[Misplaced] = Counter()
    for holders in _series_of_layers(comparison):
        turns = sorted(holders.values(), key=lambda module: ref_calls[module][0].time)
        for (layer, holder), due in zip(holders.items(), turns):
            votes[Misplaced(_block_of(layer), _block_of(holder), _block_of(due))] += 1
    in_turn = {vote.block for vote in votes if vote.holds == vote.due}
    cand_layers = comparison.modules.cand.by_path
    return [
        vote
        for vote, layers in votes.items()
        if layers >= MIN_LAYERS and vote.block not in in_turn and vote.block in cand_layers
    ]


def _series_of_layers(comparison: Comparison) -> list[dict[str, str]]:
    """Layers named alike but for their block's number, each with the holder of its weights."""
    series: dict[str, dict[str, str]] = defaultdict(dict)
    for layer in comparison.calls:
        holder = comparison.modules.holder(layer)
        if holder is not None:
            unnumbered = re.sub(r"\d+", "", layer, count=1)
            series[unnumbered][layer] = holder
    return list(series.values())


def _block_of(path: str) -> str:
    """As far as the first part that holds a number: `layers.3` of `layers.3.mlp.0`."""
    start = re.match(r".*?\d[^.]*", path)
    return start[0] if start else path
