"""Whole blocks of a stack that run in another order than the reference's."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from dataclasses import dataclass

from .search import Outcome, Search

# One layer out of turn is one wrong weight. This many of a block, all alike, are the block.
MIN_LAYERS = 2


@dataclass(frozen=True)
class Misplaced:
    block: str  # the candidate's
    holds: str  # the reference's block whose weights it has
    due: str  # the reference's block in whose turn it runs


def out_of_order(search: Search, outcome: Outcome) -> list[Misplaced]:
    """In the order in which the candidate runs them."""
    calls = search.setting.trace.calls
    stacks: dict[str, dict[str, str]] = defaultdict(dict)  # like layers, each with its partner
    for layer in outcome.survey.calls.counts:
        partners = search.setting.partnering.by_layer.get(layer)
        if partners and partners.twinned and len(partners.options) == 1:
            stacks[re.sub(r"\d+", "", layer, count=1)][layer] = partners.options[0].hosts[0]
    votes: Counter[Misplaced] = Counter()
    for stack in stacks.values():
        due = sorted(stack.values(), key=lambda host: calls[host][0].time)
        for (layer, host), turn in zip(stack.items(), due):
            votes[Misplaced(*map(_block_of, (layer, host, turn)))] += 1
    sound = {each.block for each in votes if each.holds == each.due}
    moved = (each for each, n in votes.items() if n >= MIN_LAYERS and each.block not in sound)
    return [each for each in moved if each.block in search.setting.cand_layers]


def _block_of(path: str) -> str:
    """As far as the first part that holds a number."""
    found = re.match(r".*?\d[^.]*", path)
    return found[0] if found else path
