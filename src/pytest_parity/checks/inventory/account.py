"""The whole inventory of a pair whose runs are done."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ...results import Check
from ...verdict.gaps import Gap, GapKind
from .ends import lone_inputs, lone_outputs, untried_inputs
from .files import unread_files
from .preprocessing import preprocessing
from .runs import Runs, unpassed_lengths, untaken_ways
from .settings import acting_differences, setting_gaps, settings_check
from .weights import weights_in_use

# A search says these of its one input. The inventory knows what all the runs have reached.
_OF_ONE_INPUT = (
    GapKind.PARTLY_RUN,
    GapKind.SETTING,
    GapKind.UNREACHED_VALUES,
    GapKind.NO_MASK,
    GapKind.WINDOW,
    GapKind.UNCHOSEN,
)


def of_the_model(runs: Runs) -> tuple[Check | None, list[Gap]]:
    """The check of the weights, and the gaps in the weights, inputs, outputs and settings."""
    weights, gaps = weights_in_use(runs)
    gaps += [*lone_inputs(runs.pair), *lone_outputs(runs.pair), *untaken_ways(runs)]
    folded = weights is not None and bool(weights._unjudged)
    settings = list(setting_gaps(runs, acting_differences(runs.pair.sides), folded))
    gaps += settings
    if not runs.differ:
        gaps += untried_inputs(runs)
        disputed = {gap.subject.rpartition(".")[2] for gap in settings}
        gaps += [gap for gap in unpassed_lengths(runs) if gap.subject not in disputed]
    return weights, gaps


def with_inventory(runs: Runs) -> list[Check]:
    """The search first, with every gap of the pair. Then the other runs, and what lies beside."""
    sides = runs.pair.sides
    weights, gaps = of_the_model(runs)
    prepared = preprocessing(sides)
    gaps += [*prepared.gaps, *unread_files(sides, prepared.compared)]
    beside = [weights, *prepared.checks] if weights is not None else prepared.checks
    if acting := [*acting_differences(sides), *prepared.acting]:
        beside.append(settings_check(acting))
    return [with_gaps(runs, gaps), *(_of_all_inputs(check, runs) for check in runs.later), *beside]


def with_gaps(runs: Runs, gaps: list[Gap]) -> Check:
    """The search, with these in the place of what it says of its one input."""
    return _of_all_inputs(runs.search, runs, gaps)


def _of_all_inputs(check: Check, runs: Runs, more: Sequence[Gap] = ()) -> Check:
    left_out = list(_OF_ONE_INPUT)
    if runs.was_probed and check is runs.search:  # the probe has the last word on these
        left_out += [GapKind.NARROW_INPUT, GapKind.BLANK]
    kept = [gap for gap in check._unjudged if gap.kind not in left_out]
    return replace(check, _unjudged=tuple(runs.vouched([*more, *kept])))
