"""The search for faulty places. docs/architecture.md walks through it."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from ..backends.protocol import Capability
from ..core.store import Store
from ..core.tensors import coarsest
from ..diagnose.engine import Diagnosis
from ..limits.precision import Digits, plan_regime, take_inventory
from ..phrases import count
from ..sides.side import Side
from ..weights.module_map import ModuleMap
from ..weights.rules import Rules
from .blame import Blame, Reordering, blame_up_to_a_reordering
from .comparison import ComparedOutputs, Comparison, Rematch, Ruling, Verdict
from .faults import diagnose_each
from .recorded import open_reference
from .reference import Gaps
from .rules import RULES
from .trials import Trials
from .unpatched import UnpatchedTrials

logger = logging.getLogger(__name__)

MAX_ROUNDS = 10


@dataclass(frozen=True)
class Result:
    found: Comparison
    faults: list[tuple[Blame, Diagnosis]]
    reordering: Reordering | None
    digits: Digits
    patched: bool  # so each place was judged on the reference's own inputs
    thinned: tuple[str, Gaps] | None  # of a recording that lost places: a note, and where


def search(trials: Trials) -> Result:
    with trials.on_equal_weights():
        found = settle(trials)
        blamed, reordering = blame_up_to_a_reordering(
            found, trials.outputs.agree, trials.candidate.quantised
        )
        faults = list(zip(blamed, diagnose_each(blamed, found, trials)))
    thinned = trials.reference.finish(found, trials.patched)
    return Result(found, faults, reordering, trials.digits, trials.patched, thinned)


def settle(trials: Trials) -> Comparison:
    """Match the tensors and ask each rule in turn, starting over when one changes the matching."""
    hints = trials.first_hints()
    for rounds_left in reversed(range(MAX_ROUNDS)):
        found = trials.match(hints)
        for rule in (rule for rule in RULES if rule.applies(trials)):
            rulings = list(rule.judge(found, trials))
            _log(rule.judge.__name__, rulings)
            rematch = next((each for each in rulings if isinstance(each, Rematch)), None)
            if rematch and rounds_left:
                hints = found.hints_after(rematch)
                break
            found = found.after(rulings)
        else:
            break
    return found


def prepare(
    ref: Side, cand: Side, outputs: ComparedOutputs, rules: Rules | None, store: Store
) -> Trials:
    """Trace the reference and map the modules. Raises `RunError` if the reference does."""
    known = ref.precision or cand.precision
    precision = coarsest(ref.precision, cand.precision) if known else "float32"
    reference = open_reference(ref, outputs)
    weights = reference.inventory(precision), take_inventory(cand.models[0], precision)
    regime = plan_regime(*weights, precision, (ref, cand))
    trace = reference.capture(regime, store)
    kind = Trials if Capability.PATCH in ref.can & cand.can else UnpatchedTrials
    return kind(reference, cand, trace, ModuleMap(*weights, trace, rules), regime, outputs, store)


def _log(rule: str, rulings: Sequence[Ruling]) -> None:
    for each in rulings:
        if isinstance(each, Verdict):
            logger.debug("%s: %s is judged %r: %s", rule, each.match.tap, each.kind, each.why)
        elif isinstance(each, Rematch):
            taps = "".join(f" ({match.tap})" for match in (*each.distinct, *each.straight))
            logger.debug("%s: %s%s; match again", rule, each.why, taps)
        else:
            logger.debug(
                "%s: the noise is measured at %s", rule, count(len(each.measured), "place")
            )
