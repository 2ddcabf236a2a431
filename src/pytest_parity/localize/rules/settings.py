"""What is stated rather than measured: a norm's epsilon, and the user's tolerance."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ...core.matches import Match, largest
from ...core.modules import epsilon_of
from ...core.thresholds import OTHER_EPSILON
from ...core.tolerances import is_same_in_float16
from ...results import Allowed
from ..comparison import Comparison, MatchVerdict, Ruling
from ..trials import Trials


def other_epsilon(comparison: Comparison, trials: Trials) -> Iterator[Ruling]:
    """Norms that agree here only because the variance dwarfs both epsilons."""
    blamed = {match.tap.module for match in comparison.faults if match.tap.edge == "out"}
    for match, errors in comparison.errors.items():
        if match.first_seen.module in blamed or largest(errors) > trials.close:
            continue
        epsilons = _unequal_epsilons(match, comparison)
        if epsilons is None:
            continue
        # A graph stores its epsilons as it does its weights.
        is_converted = trials.regime.dtype == "float16" and is_same_in_float16(*epsilons)
        if not is_converted:
            verdict = comparison.verdicts.get(match, MatchVerdict(match, "ok", ""))
            yield replace(verdict, why="the two norms state other epsilons", epsilons=epsilons)


def _unequal_epsilons(match: Match, comparison: Comparison) -> tuple[float, float] | None:
    """The reference's and the candidate's, if the match is between the results of two norms."""
    ref_tap, cand_tap = match.activation.tap, match.first_seen
    if ref_tap.edge != "out" or cand_tap.edge != "out" or match.ref_module != ref_tap.module:
        return None
    ref = epsilon_of(comparison.modules.ref.by_path[ref_tap.module])
    cand = epsilon_of(comparison.modules.cand.by_path[cand_tap.module])
    if not ref or not cand:
        return None
    return (ref, cand) if abs(ref / cand - 1) > OTHER_EPSILON else None


def given_tolerance(comparison: Comparison, trials: Trials) -> Iterator[Ruling]:
    """If the outputs are within the user's tolerance, a place is a fault only if it is not."""
    given = trials.outputs.given
    if given is None or not trials.outputs.agree:
        return
    within = "it is within the given tolerance"
    for match, verdict in comparison.verdicts.items():
        if verdict.kind == "fault" and _exceeds(verdict.shown_at or match, given, comparison):
            yield replace(verdict, why="it is over the given tolerance", epsilons=None)
        elif verdict.kind == "fault" or verdict.epsilons:
            yield MatchVerdict(match, "tolerated", within)
        elif verdict.kind == "half-precision":
            yield MatchVerdict(match, "ok", within)


def _exceeds(match: Match, given: Allowed, comparison: Comparison) -> bool:
    if match not in comparison.actual:
        return False  # its error was too small for the tensor to be kept
    for link in match.links:
        cand = link.alignment.of_cand(comparison.actual[match].get())
        over = ~np.isclose(cand, link.ref(), given.rtol, given.atol)
        mask = link.mask(comparison.masks)
        if mask is not None:
            over = over & mask
        if over.any():
            return True
    return False
