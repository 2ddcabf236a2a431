"""Names the module to blame for each faulty match, and groups the calls of a loop."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from ..core.matches import Match
from ..core.modules import ancestors
from .comparison import Comparison, Verdict

# One layer out of turn is one wrong weight. This many of a block, all alike, are the block.
MIN_LAYERS = 2


@dataclass(frozen=True)
class Blame:
    verdict: Verdict  # on its first bad call
    bad_calls: int = 1

    @property
    def match(self) -> Match:
        return self.verdict.match

    @property
    def shown_at(self) -> Match:
        """Where the error shows: later than `match` if that only reorders channels."""
        return self.verdict.shown_at or self.match


def blame(found: Comparison) -> list[Blame]:
    first: dict[str, Verdict] = {}
    calls: dict[str, set[int]] = defaultdict(set)
    for match in found.errors:
        verdict = found.verdicts.get(match)
        if verdict and (verdict.kind == "fault" or verdict.epsilons):
            first.setdefault(match.cand_place, verdict)
            calls[match.cand_place].add(match.origin.tap.call)
    return [Blame(verdict, len(calls[place])) for place, verdict in first.items()]


@dataclass(frozen=True)
class Misplaced:
    """A block of a stack that runs in another turn than the reference's."""

    block: str  # the candidate's
    holds: str  # the reference's block whose weights it has
    due: str  # the reference's block in whose turn it runs


class Reordering(NamedTuple):
    first: Blame
    moved: list[Misplaced]


def out_of_order(found: Comparison) -> list[Misplaced]:
    """In the order in which the candidate runs them."""
    calls = found.trace.calls
    stacks: dict[str, dict[str, str]] = defaultdict(dict)  # like layers, each with its counterpart
    for layer in found.calls:
        if (module := found.modules.holder(layer)) is not None:
            stacks[re.sub(r"\d+", "", layer, count=1)][layer] = module
    votes: Counter[Misplaced] = Counter()
    for stack in stacks.values():
        due = sorted(stack.values(), key=lambda module: calls[module][0].time)
        for (layer, module), turn in zip(stack.items(), due):
            votes[Misplaced(*map(_block_of, (layer, module, turn)))] += 1
    sound = {each.block for each in votes if each.holds == each.due}
    moved = (each for each, n in votes.items() if n >= MIN_LAYERS and each.block not in sound)
    return [each for each in moved if each.block in found.modules.cand.by_path]


def _block_of(path: str) -> str:
    """As far as the first part that holds a number."""
    start = re.match(r".*?\d[^.]*", path)
    return start[0] if start else path


def blame_up_to_a_reordering(
    found: Comparison, agree: bool, quantised: bool
) -> tuple[list[Blame], Reordering | None]:
    """The faults before blocks that are out of order, and one account of all that follows."""
    blamed = [] if quantised else blame(found)  # it differs everywhere
    moved = out_of_order(found) if blamed and not agree else []
    for index, each in enumerate(blamed if moved else ()):
        if moved[0].block in ancestors(each.match.cand_place):
            return blamed[:index], Reordering(each, moved)
    return blamed, None
