"""`transfer` with inputs: the weights are settled by running, and the result is checked."""

from __future__ import annotations

from collections import Counter, defaultdict
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from .. import backends
from ..backends.protocol import Capability
from ..checks.batches import paddings
from ..checks.bisect import bisect
from ..checks.compare import Criteria, tensors_of
from ..checks.end_to_end import end_to_end
from ..core.masks import Masks, select
from ..core.settings import differences
from ..core.store import Store
from ..core.taps import Event
from ..core.tensors import HALF, coarsest, is_inexact, roundoff
from ..core.trace import Capture
from ..errors import UsageError
from ..inputs.clues import config_of
from ..phrases import listed
from ..report.terminal import describe
from ..results import Check
from ..sides.runs import RunError, RunSpec
from ..sides.side import Side, leaving_no_trace, parameters
from ..verdict.causes import OF_WEIGHTS
from ..weights.links import Link, built, links_of, pieces_of
from ..weights.live import Live
from ..weights.mapping import WeightMap
from ..weights.outlines import mismatch, untying
from ..weights.rules import Rules, apply_rules
from ..weights.terms import Term
from .attempt import Attempt, Plan
from .leftovers import SIBLINGS, leftovers
from .likeness import UNLIKE, distance
from .parts import Part, source_parts, target_parts
from .search import search
from .sizes import Sizes
from .writer import Writer

RUNNING = "running"
# Two tensors match within so many roundings. A wrong choice is off by far more.
MATCHED_SINGLE, MATCHED_HALF = 400, 8
# A head that the outputs do not use runs among the last few layers.
LAST_TESTED = 3
UNCHANGED = "so the target is as it was"


def by_running(sides: tuple[Side, Side], rules: Rules | None, mask: Any) -> WeightMap:
    if Capability.OBSERVE not in sides[0].can & sides[1].can:
        raise UsageError("a side does not show its layers as it runs; leave out inputs=")
    for side, label in zip(sides, ("source", "target")):
        try:  # some frameworks show their layers only once they have run
            with leaving_no_trace(side):
                side.run(RunSpec("to see its layers"))
        except RunError as error:
            raise UsageError(
                f"the {label} raised on these inputs; check them and the call:\n{error}"
            ) from None
    source, target = Live(sides[0].models[0], "source"), Live(sides[1].models[0], "target")
    ruling = apply_rules(rules, source, target)
    pinned = (
        (piece, "rule") for g in ruling.pinned for piece in pieces_of(g.sources[0], g.targets[0])
    )
    links = {n: link for n, link in links_of(pinned).items() if n not in ruling.kept} | ruling.links
    found = WeightMap(source, target, links, [], ruling)

    def has_a_wrong_setting() -> bool:
        if mismatch(source, target):
            return True
        first = bisect(sides[0], sides[1].refreshed(), Criteria(mask=mask), None).findings[:1]
        return any(each.confirmed and each.setting for each in first)

    with Writer(source, target) as writer, closing(Store()) as store, backends.keeping_rng():
        for name, link in links.items():
            writer.write(name, built(link, source.values))
        attempt = search(_plan(found, sides, writer, store, mask), has_a_wrong_setting)
        _settle(found, attempt, writer)
        _require_agreement(found, (sides[0], sides[1].refreshed()), attempt, Criteria(mask=mask))
        _require_every_weight(found)
    return found


def _plan(
    found: WeightMap, sides: tuple[Side, Side], writer: Writer, store: Store, mask: Any
) -> Plan:
    specs, digits = _specs(*sides)
    capture = Capture(store, narrow=specs[0].upcast_from is not None)
    calls: Counter[str] = Counter()

    def count_calls(event: Event) -> None:
        calls[event.layer] += event.edge == "in"

    expected = sides[0].watch(specs[0], capture).output
    untouched = sides[1].watch(specs[1], count_calls, reading=set()).output
    trace = capture.finish({})
    masks = Masks(mask, expected, [], backends.export)

    def error_of(output: Any) -> float:
        pairs = tensors_of(expected, output).items()
        kept = (
            [select(t, masks.over(p, b[0].shape)).values() for t in b]
            for p, b in pairs
            if is_inexact(b[0].dtype) and b[0].shape == b[1].shape
        )
        return max((distance(ref, own, padded) for ref, own in kept), default=UNLIKE)

    padded = mask is not None or any(True for _ in paddings(sides[0].inputs))
    ruled = {w.name for link in found.links.values() for w in link.sources} | found.ruling.dropped
    sources = source_parts(found.source, trace)
    at_entry, idle = _reached(
        target_parts(found.target, calls), calls, sides[1], specs[1], writer, untouched
    )
    return Plan(
        sides[1],
        specs[1],
        writer,
        sources,
        frozenset(part for part in sources if part.unit.main.weight.name in ruled),
        at_entry,
        idle,
        frozenset(found.links.keys() | found.ruling.kept),
        Sizes.of(found.source, found.target),
        roundoff(digits) * (MATCHED_HALF if digits in HALF else MATCHED_SINGLE),
        padded,
        error_of,
    )


def _specs(source: Side, target: Side) -> tuple[list[RunSpec], str]:
    """In 16 bits a wrong choice may be lost in the noise, so such a side runs in float64."""
    specs, digits = [], "float32"
    for side in (source, target):
        upcast = side.digits in HALF and Capability.FLOAT64 in side.can
        specs.append(
            RunSpec("to convert its weights", upcast_from=side.precision if upcast else None)
        )
        digits = coarsest(digits, None if upcast else side.digits)
    if target.precision in HALF and source.precision != target.precision:
        weights = tuple(parameters(source.models[0])), target.precision
        specs[0] = replace(specs[0], round_weights=weights, round_inputs=target.precision)
    return specs, digits


def _reached(
    parts: list[Part],
    calls: Counter[str],
    target: Side,
    spec: RunSpec,
    writer: Writer,
    plain: Any,
) -> tuple[dict[str, list[Part]], frozenset[Part]]:
    """The parts to decide as each module is entered, and those of them that reach no output."""
    kin: dict[Any, list[Part]] = defaultdict(list)
    for part in parts:
        kin[part.pattern].append(part)
    order = {path: n for n, path in enumerate(calls)}
    called = sorted((p for p in parts if not p.hidden), key=lambda part: order[part.module])
    at_entry: dict[str, list[Part]] = defaultdict(list)
    idle = set()
    for family in kin.values():
        visible = [part for part in family if not part.hidden]
        tested = not visible or (len(family) == 1 and family[0] in called[-LAST_TESTED:])
        felt = not tested or _is_felt(family[0], target, spec, writer, plain)
        idle.update(family * (not felt))
        for part in family:
            if visible:  # an expert that random weights did not choose may be chosen yet
                at_entry[part.unit.layer.path].append(
                    replace(part, module=part.unit.layer.path) if part.hidden else part
                )
            elif felt:
                at_entry[part.module].append(part)
    position = {part.name: n for n, part in enumerate(parts)}
    return {k: sorted(v, key=lambda p: position[p.name]) for k, v in at_entry.items()}, frozenset(
        idle
    )


def _is_felt(part: Part, target: Side, spec: RunSpec, writer: Writer, plain: Any) -> bool:
    """Whether the outputs change when its weight is NaN."""
    weight = writer.target.weights[part.unit.main.weight.name]
    if not is_inexact(weight.dtype) or not weight.persistent:
        return False
    if weight.tied_to or weight.name in writer.written:
        return True
    writer.put(weight.name, Term.full(weight.shape, np.nan))
    try:
        pairs = tensors_of(plain, target.watch(spec, lambda event: None, reading=set()).output)
        return not all(np.array_equal(a.data, b.data) for a, b in pairs.values())
    except RunError:
        return True
    finally:
        writer.restore(weight.name)


def _settle(found: WeightMap, attempt: Attempt, writer: Writer) -> None:
    source, target = found.source, found.target
    skipped = {*found.links, *found.ruling.kept, *found.ruling.dropped}
    unchecked = {n for d in attempt.decisions if d.part in attempt.plan.idle for n in d.weights}
    terms = {
        n: (t, "its input" if n in unchecked else RUNNING)
        for n, t in attempt.terms.items()
        if t is not None
    }
    terms |= leftovers(source, target, attempt.terms, skipped)
    for name in [*writer.written]:
        if name not in terms and name not in found.links:
            writer.restore(name)
    for name, (term, evidence) in terms.items():
        writer.put(name, term)
        sources = tuple(source.weights[each] for each in term.sources)
        found.links[name] = Link(target.weights[name], sources, evidence, term=term)
    for weight in target.weights.values():
        if weight.tied_to in found.links and weight.name not in found.links:
            found.links[weight.name] = replace(found.links[weight.first_name], target=weight)
    found.made_by_the_model = {name for name, term in attempt.terms.items() if term is None}
    for evidence, how in (
        (SIBLINGS, "follow their siblings"),
        ("name", "go by name"),
        ("its input", "go by their inputs"),
    ):
        if names := [name for name, (_, why) in terms.items() if why == evidence]:
            found.notes.append(f"{len(names)} that no output showed {how}: {listed(names)}")


def _require_agreement(
    found: WeightMap, sides: tuple[Side, Side], attempt: Attempt, criteria: Criteria
) -> None:
    with leaving_no_trace(*sides):
        check = end_to_end("transfer", "bisect", *sides, criteria)
    if not check.ok and (why := mismatch(found.source, found.target)):
        raise UsageError(
            f"the two are not one architecture, {UNCHANGED}: {why}; build the target to match"
        )
    if not check.ok:
        check = bisect(*sides, criteria, None)
    configs = (config_of(side.model) for side in (found.source, found.target))
    differing = list(map(str, differences(*configs)))
    settings = [f"the configs differ in {listed(differing, 3)}"] if differing else []
    if not check.ok:
        raise UsageError(_failure(found, check, settings))
    found.notes += [f"{each}, which other inputs may show; run parity check" for each in settings]
    worst = max(check.rows, key=lambda row: row.max or 0)
    found.checked = f"the outputs agree on the given inputs, to {worst.max or 0:.1e}"
    found.notes += [gap.message for gap in check._unjudged]


def _failure(found: WeightMap, check: Check, settings: list[str]) -> str:
    if why := untying(found):
        return f"no conversion makes the outputs agree, {UNCHANGED}{why}"
    # The target's weights are the search's own guesses, and no mistake of the user's.
    shown = [
        replace(f, cause="unknown", confirmed=False, message="") if f.cause in OF_WEIGHTS else f
        for f in check.findings
    ]
    first = replace(check, findings=tuple(shown[:1]))
    lines = [f"no conversion makes the outputs agree, {UNCHANGED}. The nearest one differs here:"]
    unused = [weight.name for weight in found.unpaired_sources if not weight.buffer]
    lost = [f"It found no place for the source's {listed(unused)}."] * bool(unused)
    lost += [f"Note that {each}." for each in settings]
    remedy = "If that is a setting, change it in the target. If it is a weight, give it a rule."
    return "\n".join([*lines, *describe(first, brief=False), *lost, remedy])


def _require_every_weight(found: WeightMap) -> None:
    """What the outputs do not depend on may stay as it is, unless the source may well hold it."""
    left = [w for w in found.unpaired_targets if w.trainable and not w.buffer]
    left = [weight for weight in left if weight.first_name not in found.made_by_the_model]
    spare = {weight.size: weight.name for weight in found.unpaired_sources if not weight.buffer}
    if doubtful := [weight for weight in left if weight.size in spare]:
        name, other = doubtful[0].name, spare[doubtful[0].size]
        raise UsageError(
            f"the outputs agree, but they do not depend on {listed([w.name for w in doubtful])}, "
            f"so nothing shows whether the source's {other} belongs there, and the target is as it "
            f"was. Give inputs and calls that reach {name}, or a rule for it"
        )
    if left:
        found.notes.append(
            f"UNTRAINED: the source has nothing for {listed([weight.name for weight in left])}; "
            "these outputs do not depend on them, and any that do are random"
        )
