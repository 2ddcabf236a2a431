"""`transfer` with inputs: the weights are settled by running, and the result is checked."""

from __future__ import annotations

from contextlib import closing
from dataclasses import replace
from typing import Any

from .. import backends
from ..backends.protocol import Capability
from ..checks.bisect import bisect
from ..checks.compare import Criteria
from ..checks.judging.end_to_end import end_to_end
from ..core.modules import Weight
from ..core.settings import differences
from ..core.store import Store
from ..core.terms import Term
from ..errors import UsageError
from ..inputs.clues import config_of
from ..phrases import listed
from ..report.failure import describe
from ..results import Check, Finding
from ..sides.runs import RunError, RunSpec
from ..sides.side import Side, leaving_no_trace
from ..verdict.causes import OF_WEIGHTS
from ..weights.formulas.text import steps_of
from ..weights.live import Live
from ..weights.models.links import WeightLink
from ..weights.models.ruling import apply_rules
from ..weights.models.weight_map import WeightMap
from ..weights.rules import Rules
from .attempt import Attempt
from .leftovers import NAME, PLACE, SIBLINGS, leftovers
from .mismatch import mismatch, untying
from .plan import plan_for
from .search import search
from .writer import Writer

RUNNING, ITS_INPUT = "running", "its input"
# A wrong setting leaves a tensor nearer to the source's than this.
UNRELATED = 0.9
UNCHANGED = "so the target is as it was"
# How a note says that weights were paired by this evidence, which no output has checked.
_UNCHECKED = {
    SIBLINGS: "follow their siblings",
    NAME: "go by name",
    PLACE: "go by their place and shape",
    ITS_INPUT: "go by their inputs",
}


def by_running(sides: tuple[Side, Side], rules: Rules | None, mask: Any) -> WeightMap:
    if Capability.OBSERVE not in sides[0].can & sides[1].can:
        raise UsageError("a side does not show its layers as it runs; leave out inputs=")
    _run_once(sides[0], "source")
    _run_once(sides[1], "target")
    source, target = Live(sides[0].models[0], "source"), Live(sides[1].models[0], "target")
    ruling = apply_rules(rules, source, target)
    weight_map = WeightMap(source, target, ruling.links_with(ruling.pinned), [], ruling)

    def as_written() -> tuple[Side, Side]:
        """The target's earlier runs were on other weights."""
        return sides[0], sides[1].refreshed()

    def has_a_wrong_setting(error: float) -> bool:
        if mismatch(source, target):
            return True
        if error > UNRELATED:  # that is a wrong weight, and `bisect` is slow to explain those
            return False
        first = bisect(*as_written(), Criteria(mask=mask), None).findings[:1]
        return any(finding.confirmed and finding.setting for finding in first)

    with Writer(source, target) as writer, closing(Store()) as store, backends.keeping_rng():
        for name, link in weight_map.links.items():
            writer.put(name, link.term)
        plan = plan_for(weight_map, *sides, writer, store, mask)
        attempt = search(plan, has_a_wrong_setting)
        _adopt(attempt, weight_map, writer)
        _require_agreement(weight_map, as_written(), Criteria(mask=mask))
        _require_every_weight(weight_map, attempt)
    return weight_map


def _run_once(side: Side, label: str) -> None:
    """Some frameworks show their layers only once they have run."""
    try:
        with leaving_no_trace(side):
            side.run(RunSpec("to see its layers"))
    except RunError as error:
        raise UsageError(
            f"the {label} raised on these inputs; check them and the call:\n{error}"
        ) from None


def _adopt(attempt: Attempt, weight_map: WeightMap, writer: Writer) -> None:
    """Puts the attempt's terms, and some for what it did not reach, in the map and the target."""
    links = _links(attempt, weight_map)
    for name in list(writer.written):
        if name not in links and name not in weight_map.links:  # an earlier attempt's
            writer.restore(name)
    for name, link in links.items():
        writer.put(name, link.term)
    weight_map.links.update(links)
    for weight in weight_map.target.weights.values():
        if weight.tied_to in weight_map.links and weight.name not in weight_map.links:
            link = weight_map.links[weight.first_name]
            weight_map.links[weight.name] = replace(link, target=weight)
    for evidence, how in _UNCHECKED.items():
        names = [name for name, link in links.items() if link.evidence == evidence]
        if names:
            weight_map.notes.append(f"{len(names)} that no output showed {how}: {listed(names)}")


def _links(attempt: Attempt, ruled: WeightMap) -> dict[str, WeightLink]:
    def link(name: str, term: Term, evidence: str) -> WeightLink:
        sources = tuple(ruled.source.weights[source] for source in term.sources)
        layout = ", ".join(steps_of(term))
        return WeightLink(ruled.target.weights[name], sources, term, evidence, layout)

    unused = set()
    for decision in attempt.decisions:
        if decision.part in attempt.plan.unused:
            unused.update(decision.weights)
    links = {}
    for name, term in attempt.terms.items():
        if term is not None:
            links[name] = link(name, term, ITS_INPUT if name in unused else RUNNING)
    skipped = {*ruled.links, *ruled.ruling.kept, *ruled.ruling.dropped}
    unreached = leftovers(ruled.source, ruled.target, attempt.terms, skipped)
    for name, (term, evidence) in unreached.items():
        links[name] = link(name, term, evidence)
    return links


def _require_agreement(weight_map: WeightMap, sides: tuple[Side, Side], criteria: Criteria) -> None:
    with leaving_no_trace(*sides):
        check = end_to_end("transfer", "bisect", *sides, criteria)
    if not check.ok:
        why = mismatch(weight_map.source, weight_map.target)
        if why:
            raise UsageError(
                f"the two are not one architecture, {UNCHANGED}: {why}; build the target to match"
            )
        check = bisect(*sides, criteria, None)
    configs = _unlike_configs(weight_map)
    if not check.ok:
        raise UsageError(_failure(weight_map, check, configs))
    if configs:
        weight_map.notes.append(f"{configs}, which other inputs may show; run parity check")
    worst = max(row.max or 0 for row in check.rows)
    weight_map.checked = f"the outputs agree on the given inputs, to {worst:.1e}"
    weight_map.notes += [gap.message for gap in check._unjudged]


def _unlike_configs(weight_map: WeightMap) -> str:
    """A clause, if they differ."""
    differing = differences(config_of(weight_map.source.model), config_of(weight_map.target.model))
    return f"the configs differ in {listed(list(map(str, differing)), 3)}" if differing else ""


def _failure(weight_map: WeightMap, check: Check, configs: str) -> str:
    lead = f"no conversion makes the outputs agree, {UNCHANGED}"
    ties = untying(weight_map)
    if ties:
        return lead + ties
    first = replace(check, findings=tuple(map(_without_blame, check.findings[:1])))
    lines = [f"{lead}. The nearest one differs here:", *describe(first, brief=False)]
    unplaced = [weight.name for weight in weight_map.unpaired_sources if not weight.buffer]
    if unplaced:
        lines.append(f"It found no place for the source's {listed(unplaced)}.")
    if configs:
        lines.append(f"Note that {configs}.")
    lines.append(
        "If that is a setting, change it in the target. If it is a weight, give it a rule."
    )
    return "\n".join(lines)


def _without_blame(finding: Finding) -> Finding:
    """The target's weights are the search's own guesses, and no mistake of the user's."""
    if finding.cause in OF_WEIGHTS:
        return replace(finding, cause="unknown", confirmed=False, message="")
    return finding


def _require_every_weight(weight_map: WeightMap, attempt: Attempt) -> None:
    """What the outputs do not depend on may stay as it is, unless the source may well hold it."""
    # These proved right as they were, as a table of sines does.
    made_by_the_model = {name for name, term in attempt.terms.items() if term is None}
    untrained = [
        weight
        for weight in weight_map.unpaired_targets
        if weight.trainable and not weight.buffer and weight.first_name not in made_by_the_model
    ]
    if untrained:
        _require_no_lookalike(untrained, weight_map)
        names = listed([weight.name for weight in untrained])
        weight_map.notes.append(
            f"UNTRAINED: the source has nothing for {names}; "
            "these outputs do not depend on them, and any that do are random"
        )


def _outlines(model: Live) -> dict[Weight, tuple[int, int]]:
    """Each weight's size, with that of its layer's main one: a bias does not come alone."""
    return {
        weight: (weight.size, unit.main.weight.size)
        for unit in model.units
        for weight in unit.weights
    }


def _require_no_lookalike(untrained: list[Weight], weight_map: WeightMap) -> None:
    of_source, of_target = _outlines(weight_map.source), _outlines(weight_map.target)
    by_outline = {of_source[w]: w.name for w in weight_map.unpaired_sources if not w.buffer}
    doubtful = [weight for weight in untrained if of_target[weight] in by_outline]
    if doubtful:
        first = doubtful[0]
        lookalike = by_outline[of_target[first]]
        raise UsageError(
            f"the outputs agree, but they do not depend on {listed([w.name for w in doubtful])}, "
            f"so nothing shows whether the source's {lookalike} belongs there, and the "
            f"target is as it was. Give inputs and calls that reach {first.name}, or a rule for it"
        )
