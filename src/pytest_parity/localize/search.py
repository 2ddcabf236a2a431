"""The search for faulty places. docs/architecture.md walks through it."""

from __future__ import annotations

import logging
from dataclasses import dataclass

from ..backends.protocol import Capability
from ..core.store import Store
from ..core.tensors import coarsest
from ..diagnose.engine import Diagnosis
from ..limits.precision import Digits, plan_regime, take_inventory
from ..phrases import count
from ..sides.side import Side
from ..weights.layers.module_map import ModuleMap
from ..weights.rules import Rules
from .blame import Blame, Reordering, blame_up_to_a_reordering
from .by_value import ByValue
from .comparison import ComparedOutputs, Comparison, Hints, MatchVerdict, Rematch, Ruling
from .diagnosing import diagnose_each
from .recorded import open_reference
from .reference import LostPlaces
from .rules import RULES, Rule
from .trials import Trials
from .unpatched import UnpatchedTrials
from .vetting import Vetting

logger = logging.getLogger(__name__)

MAX_ROUNDS = 10


@dataclass(frozen=True)
class SearchResult:
    comparison: Comparison
    faults: list[tuple[Blame, Diagnosis]]
    reordering: Reordering | None
    digits: Digits
    patched: bool  # so each place was judged on the reference's own inputs
    thinned: tuple[str, LostPlaces] | None  # of a recording that lost places: a note, and where
    by_value: ByValue
    doubted: int  # the later places that were left out, and may yet be faults of their own


def search(trials: Trials) -> SearchResult:
    with trials.on_equal_weights():
        comparison = settle(trials, trials.first_hints())
        by_value = ByValue(trials, comparison)
        if rematch := Vetting(by_value, trials).refutation():
            comparison = settle(trials, comparison.hints_after(rematch))
            by_value = by_value.after(comparison)
        blamed, reordering = blame_up_to_a_reordering(comparison, trials)
        vetting = Vetting(by_value, trials)
        blamed = vetting.supported(blamed)
        faults = vetting.credible(list(zip(blamed, diagnose_each(blamed, comparison, trials))))
    thinned = trials.reference.finish(comparison, trials.patched)
    doubted = len(blamed) - len(faults)
    return SearchResult(
        comparison, faults, reordering, trials.digits, trials.patched, thinned, by_value, doubted
    )


def settle(trials: Trials, hints: Hints) -> Comparison:
    """Match the tensors and ask each rule in turn, starting over when one changes the matching."""
    rules = [rule for rule in RULES if rule.applies(trials)]
    for rounds_left in reversed(range(MAX_ROUNDS)):
        comparison = trials.match(hints)
        for rule in rules:
            rulings = _ask(rule, comparison, trials)
            rematches = [ruling for ruling in rulings if isinstance(ruling, Rematch)]
            if rematches and rounds_left:
                hints = comparison.hints_after(rematches[0])
                break
            comparison = comparison.after(rulings)
        else:
            break  # every rule was asked, and none changed the matching
    return comparison


def prepare(
    ref: Side, cand: Side, outputs: ComparedOutputs, rules: Rules | None, store: Store
) -> Trials:
    """Trace the reference and map the modules. Raises `RunError` if the reference does."""
    precision = "float32"
    if ref.precision or cand.precision:
        precision = coarsest(ref.precision, cand.precision)
    reference = open_reference(ref, outputs)
    ref_weights = reference.inventory(precision)
    cand_weights = take_inventory(cand.models[0], precision)
    regime = plan_regime(ref_weights, cand_weights, precision, (ref, cand))
    trace = reference.capture(regime, store)
    modules = ModuleMap(ref_weights, cand_weights, trace, rules)
    kind = Trials if Capability.PATCH in ref.can & cand.can else UnpatchedTrials
    return kind(reference, cand, trace, modules, regime, outputs, store)


def _ask(rule: Rule, comparison: Comparison, trials: Trials) -> list[Ruling]:
    rulings = list(rule.judge(comparison, trials))
    for ruling in rulings:
        _log(rule.judge.__name__, ruling)
    return rulings


def _log(rule: str, ruling: Ruling) -> None:
    if isinstance(ruling, MatchVerdict):
        logger.debug("%s: %s is judged %r: %s", rule, ruling.match.tap, ruling.kind, ruling.why)
    elif isinstance(ruling, Rematch):
        taps = "".join(f" ({match.tap})" for match in (*ruling.distinct, *ruling.straight))
        logger.debug("%s: %s%s; match again", rule, ruling.why, taps)
    else:
        logger.debug("%s: the noise is measured at %s", rule, count(len(ruling.measured), "place"))
