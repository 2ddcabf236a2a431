"""What is stated rather than measured: a norm's epsilon, and the user's tolerance."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ...core.matches import Match, largest
from ...core.modules import epsilon_of
from ...core.tolerances import is_same_in_float16
from ..comparison import Comparison, Ruling, Verdict
from ..trials import Trials


def other_epsilon(found: Comparison, trials: Trials) -> Iterator[Ruling]:
    """Norms that agree here only because the variance dwarfs both epsilons."""
    blamed = {match.tap.module for match in found.faults if match.tap.edge == "out"}
    for match, errors in found.errors.items():
        own, tap = match.first_seen, match.activation.tap
        if (
            not own.edge == tap.edge == "out"
            or own.module in blamed
            or largest(errors) > trials.close
        ):
            continue
        ref = epsilon_of(found.modules.ref.by_path[tap.module])
        cand = epsilon_of(found.modules.cand.by_path[own.module])
        if ref and cand and trials.regime.dtype == "float16" and is_same_in_float16(ref, cand):
            continue  # a graph stores its epsilons as it does its weights
        if ref and cand and abs(ref / cand - 1) > 1e-3 and match.ref_module == tap.module:
            verdict = found.verdicts.get(match, Verdict(match, "ok", ""))
            yield replace(verdict, why="the two norms state other epsilons", epsilons=(ref, cand))


def given_tolerance(found: Comparison, trials: Trials) -> Iterator[Ruling]:
    """If the outputs are within the user's tolerance, a place is a fault only if it is not."""
    given = trials.outputs.given
    if given is None or not trials.outputs.agree:
        return

    def exceeds(match: Match) -> bool:
        for link in match.links if match in found.actual else ():
            cand, mask = link.alignment.of_cand(found.actual[match].get()), link.mask(found.masks)
            within = np.isclose(cand, link.ref(), given.rtol, given.atol)
            if not (within if mask is None else within | ~mask).all():
                return True
        return False

    why = "it is within the given tolerance"
    for match, verdict in found.verdicts.items():
        if verdict.kind == "fault" and exceeds(verdict.shown_at or match):
            yield replace(verdict, why="it is over the given tolerance", epsilons=None)
        elif verdict.kind == "fault" or verdict.epsilons:
            yield Verdict(match, "tolerated", why)
        elif verdict.kind == "half-precision":
            yield Verdict(match, "ok", why)
