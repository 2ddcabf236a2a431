"""Turns a faulty place into the plain data that `diagnose` reads."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from ..backends.programs import Program, ProgramListing
from ..core.matches import Match
from ..core.taps import END, Tap
from ..core.tensors import Array, roundoff
from ..core.thresholds import FACTOR
from ..core.trace import Activation, PaddingMasks, Trace
from ..diagnose.fault import Fault
from ..diagnose.site import Site
from .blame import Blame
from .comparison import Comparison
from .segments import Segment, segment_starts
from .trials import Trials


@dataclass(frozen=True)
class ReferenceOperations:
    """The reference's side of some segments, from one run that is made when it is first needed."""

    comparison: Comparison
    trials: Trials
    matches: list[Match]

    def before(self, match: Match) -> ProgramListing | None:
        return self._by_tap.get(self._tap_of(match))

    @cached_property
    def _by_tap(self) -> dict[Tap, ProgramListing | None]:
        cuts: set[Tap] = set()
        for match in segment_starts(self.comparison, self.trials):
            cuts.update(link.activation.tap for link in match.links)
        return self.trials.reference.operations(set(map(self._tap_of, self.matches)), cuts)

    def _tap_of(self, match: Match) -> Tap:
        """Of a fused tensor, that of the part with the largest error."""
        errors = [error.whole for error in self.comparison.errors[match]]
        worst = match.links[errors.index(max(errors))].activation
        if worst.tap.edge == END:
            return _as_the_models_result(worst, self.comparison.trace).tap
        return worst.tap


def _as_the_models_result(output: Activation, trace: Trace) -> Activation:
    """A worker sees the model return its result, but not the output that the caller makes of it."""
    values = output.kept.get()
    for call in trace.calls[""]:
        for result in call.exits.values():
            if np.array_equal(result.kept.get(), values):
                return result
    return output


def fault_at(
    blame: Blame,
    comparison: Comparison,
    trials: Trials,
    segment: Segment,
    ref_operations: ReferenceOperations,
) -> Fault | None:
    """None if the candidate's wrong tensor was neither kept nor can be made again."""
    site = _site_of(blame, comparison, trials, segment, ref_operations)
    masks, match = comparison.masks, blame.match
    if blame.only_reorders:
        match = replace(match, links=match.plain)  # it is wrong only in the reference's order

    def excess(trial: Array) -> float:
        return comparison.noise.ratio(match, match.errors(trial, masks)) / FACTOR

    def reproduced_by(program: ProgramListing | None) -> Array | None:
        return _wrong_result(program, match.shape, excess) if trials.patched else None

    # A segment that does not go wrong when run alone can confirm nothing, and is left out.
    program, operations = segment.calls, segment.operations
    actual = reproduced_by(program)
    if actual is None:
        program, actual = None, _from_the_search(blame, comparison)
    if operations is not program and reproduced_by(operations) is None:
        operations = None
    if actual is None:
        return None

    return Fault(
        expected=np.ascontiguousarray(match.patch(actual, masks)),
        actual=np.ascontiguousarray(actual),
        mask=_judged_elements(match, actual, masks),
        excess=excess,
        site=site,
        program=program,
        operations=operations if isinstance(operations, Program) else None,
    )


def _site_of(
    blame: Blame,
    comparison: Comparison,
    trials: Trials,
    segment: Segment,
    ref_operations: ReferenceOperations,
) -> Site:
    model = trials.candidate.models[0]
    results = [match for match in comparison.errors if match.tap.edge == "out"]
    return Site(
        match=blame.match,
        reordered=blame.only_reorders,
        trace=comparison.trace,
        modules=comparison.modules,
        masks=comparison.masks,
        close=trials.close,
        inputs=trials.candidate.inputs.tensors(),
        read=trials.reference.read,
        read_own=lambda weight: model.read(weight.name).values(),
        calls=comparison.calls,
        matched={match.tap.module: match.ref_module for match in results},
        operations=segment.operations,
        ref_operations=partial(ref_operations.before, blame.match),
        roundoff=roundoff(trials.digits.rough),
    )


def _wrong_result(
    program: ProgramListing | None, shape: tuple[int, ...], excess: Callable[[Array], float]
) -> Array | None:
    """The result of a segment that is run alone, if that is over its limit too."""
    if not isinstance(program, Program):
        return None
    try:
        result = program.run({})
    except Exception:  # such as a call that needs state which has since moved on
        return None
    return result if result.shape == shape and excess(result) > 1 else None


def _from_the_search(blame: Blame, comparison: Comparison) -> Array | None:
    """The candidate's tensor as the search saw it."""
    match = blame.match
    if match in comparison.actual:
        return comparison.actual[match].get()
    if blame.only_reorders or blame.verdict.epsilons:
        # It agreed too closely to be kept, so the reference's values can stand for it.
        return match.patch(np.zeros(match.shape, np.float32), comparison.masks)
    return None


def _judged_elements(match: Match, actual: Array, masks: PaddingMasks) -> Array | None:
    """None if all are. Padding is not, and nor is what lies outside a crop."""
    judged = np.zeros(match.shape or 1, bool)
    for link in match.links:
        link.alignment.put(judged, np.array(True), link.counted(actual, masks))
    return None if judged.all() else judged
