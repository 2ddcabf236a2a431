"""Hands each faulty place to `diagnose` as plain data."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import pairwise

import numpy as np

from ..backends.programs import Listing, Program
from ..core.matches import Match, wholly_patched
from ..core.taps import END, Tap
from ..core.tensors import Array, roundoff
from ..core.thresholds import FACTOR
from ..diagnose.engine import Diagnosis, Diagnostician, failure, holds_again
from ..diagnose.fault import Fault
from ..diagnose.site import Site
from .blame import Blame
from .comparison import Comparison
from .second_input import on_other_inputs
from .segments import Segment, segments
from .trials import Trials

logger = logging.getLogger(__name__)

NOT_DOWNSTREAM = "the next place is wrong as well, so the repair was not shown to hold there"
NOT_AGAIN = "the same repair did not hold on a second input"


def diagnose_each(blamed: list[Blame], found: Comparison, trials: Trials) -> list[Diagnosis]:
    """A repair stays confirmed only if it holds at the next place, and on a second input."""
    diagnoses = dict(zip((each.match for each in blamed), _diagnoses(blamed, found, trials)))
    for match, following in pairwise(found.errors):
        unexplained = following in diagnoses and not diagnoses[following].confirmed
        if match in diagnoses and unexplained and found.kind(following) == "fault":
            diagnoses[match] = diagnoses[match].doubted(NOT_DOWNSTREAM)
    # A weight that is copied from the reference owes nothing to the input.
    kinds = {
        m: (d.by, m.tap.edge) for m, d in diagnoses.items() if d.confirmed and d.rests_on_values
    }
    first = {kinds[each.match]: each for each in blamed[::-1] if each.match in kinds}
    for blame in _not_again([*first.values()], diagnoses, found, trials):
        alike = (match for match in kinds if kinds[match] == kinds[blame.match])
        diagnoses |= {match: diagnoses[match].doubted(NOT_AGAIN) for match in alike}
    return [*diagnoses.values()]


def _not_again(
    blamed: list[Blame], diagnoses: dict[Match, Diagnosis], found: Comparison, trials: Trials
) -> Iterator[Blame]:
    """Those whose fault shows on a second input too, and needs another repair there."""
    second = on_other_inputs(found, trials) if blamed else None
    if second is None:
        return
    found, trials, matches = second
    wanted = [matches[each.match] for each in blamed]
    recorded, of_reference = (
        segments(found, trials, wanted),
        _of_the_reference(wanted, found, trials),
    )

    @cache
    def remeasured() -> Comparison:
        """The first input's noise is tried first, as it costs no run. It may be small by luck."""
        indices = {link.activation.index for match in wanted for link in match.links}
        more = trials.reference.noise(indices, set(wholly_patched(found.errors)), found.masks)
        known = found.noise.measured
        larger = {index: each | known.get(index, each) for index, each in more.items()}
        return replace(found, noise=replace(found.noise, measured={**known, **larger}))

    def holds(blame: Blame, match: Match, found: Comparison) -> bool:
        moved = Blame(replace(blame.verdict, match=match))
        fault = _fault(moved, found, trials, recorded[match], partial(of_reference, match))
        return not (fault and fault.program) or holds_again(diagnoses[blame.match], fault)

    for blame, match in zip(blamed, wanted):
        if not (holds(blame, match, found) or holds(blame, match, remeasured())):
            logger.debug("the repair of %s does not hold on a second input", match.tap)
            yield blame


def _diagnoses(blamed: list[Blame], found: Comparison, trials: Trials) -> Iterator[Diagnosis]:
    """A finding is never lost for want of its cause, so an exception here is only noted."""
    matches = [each.match for each in blamed]
    notes: tuple[str, ...] = ()
    try:
        recorded = segments(found, trials, matches) if matches else {}
    except Exception as error:
        recorded, notes = {}, (failure("rerunning the segment", error),)
    of_reference, diagnose = _of_the_reference(matches, found, trials), Diagnostician()
    for each in blamed:
        try:
            segment = recorded.pop(each.match, Segment())
            fault = _fault(each, found, trials, segment, partial(of_reference, each.match))
            # Another epsilon that lies within the noise of these runs could be shown by no trial.
            diagnosis = diagnose(fault, each.verdict.kind == "fault") if fault else Diagnosis()
        except Exception as error:
            diagnosis = Diagnosis(notes=(failure("explaining", error),))
        yield replace(diagnosis, notes=diagnosis.notes + notes)


def _of_the_reference(
    matches: list[Match], found: Comparison, trials: Trials
) -> Callable[[Match], Listing | None]:
    """The reference's operations, from one run that is made when they are first asked for."""

    def tap_of(match: Match) -> Tap:
        worst = max(zip(found.errors[match], match.links), key=lambda each: each[0].whole)[1]
        activation = worst.activation
        if activation.tap.edge == END:  # the model's own result is also seen inside a worker
            results = (each for call in found.trace.calls[""] for each in call.exits.values())
            values = activation.kept.get()
            activation = next(
                (r for r in results if np.array_equal(r.kept.get(), values)), activation
            )
        return activation.tap

    @cache
    def programs() -> dict[Tap, Listing | None]:
        patched = (m for m in found.errors if trials.patched or found.kind(m) == "ok")
        cuts = {link.activation.tap for match in patched for link in match.links}
        return trials.reference.operations(set(map(tap_of, matches)), cuts)

    return lambda match: programs().get(tap_of(match))


def _fault(
    blame: Blame,
    found: Comparison,
    trials: Trials,
    segment: Segment,
    of_reference: Callable[[], Listing | None],
) -> Fault | None:
    model, masks = trials.candidate.models[0], found.masks
    site = Site(
        blame.match,
        blame.shown_at is not blame.match and bool(blame.match.plain),
        found.trace,
        found.modules,
        masks,
        trials.close,
        trials.candidate.inputs.tensors(),
        trials.reference.read,
        lambda weight: model.read(weight.name).values(),
        found.calls,
        {each.tap.module: each.ref_module for each in found.errors if each.tap.edge == "out"},
        segment.operations,
        of_reference,
        roundoff(trials.digits.rough),
    )
    match = replace(site.match, links=site.match.plain) if site.reordered else site.match

    def excess(trial: Array) -> float:
        return found.noise.ratio(match, match.errors(trial, masks)) / FACTOR

    def reproduced(program: Listing | None) -> Array | None:
        """A segment that does not go wrong when run alone can confirm nothing."""
        try:
            result = program.run({}) if isinstance(program, Program) and trials.patched else None
        except Exception:  # such as a call that needs state which has since moved on
            return None
        fits = result is not None and result.shape == match.shape and excess(result) > 1
        return result if fits else None

    program, operations = segment.calls, segment.operations
    actual = reproduced(program)
    if actual is None:
        kept = found.actual.get(site.match)
        actual, program = kept.get() if kept else None, None
    if operations is not program and reproduced(operations) is None:
        operations = None
    if actual is None and (site.reordered or blame.verdict.epsilons):
        actual = site.match.patch(np.zeros(match.shape, np.float32), masks)
    if actual is None:
        return None
    counts = np.zeros(match.shape or 1, bool)
    for link in match.links:
        link.alignment.put(counts, np.array(True), link.counted(actual, masks))
    expected, actual = map(np.ascontiguousarray, (match.patch(actual, masks), actual))
    editable = operations if isinstance(operations, Program) else None
    return Fault(
        expected, actual, None if counts.all() else counts, excess, site, program, editable
    )
