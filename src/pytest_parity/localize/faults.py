"""Hands each faulty place to `diagnose` as plain data."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ..backends.programs import Program
from ..core.tensors import Array
from ..core.thresholds import FACTOR
from ..diagnose.engine import Diagnosis, Diagnostician, failure
from ..diagnose.fault import Fault
from ..diagnose.site import Site
from .blame import Blame
from .comparison import Comparison
from .segments import segments
from .trials import Trials


def diagnose_each(blamed: list[Blame], found: Comparison, trials: Trials) -> Iterator[Diagnosis]:
    """A finding is never lost for want of its cause, so an exception here is only noted."""
    # Another epsilon that lies within the noise of these runs could not be shown by any trial.
    shown = [each.match for each in blamed if each.verdict.kind == "fault"]
    notes: tuple[str, ...] = ()
    try:
        programs = segments(found, trials, shown)
    except Exception as error:
        programs, notes = {}, (failure("rerunning the segment", error),)
    diagnose = Diagnostician()
    for each in blamed:
        try:
            program = programs.pop(each.match, None)
            fault = _fault(each, found, trials, program) if each.match in shown else None
            diagnosis = diagnose(fault) if fault else Diagnosis()
        except Exception as error:
            diagnosis = Diagnosis(notes=(failure("explaining", error),))
        yield replace(diagnosis, notes=diagnosis.notes + notes)


def _fault(
    blame: Blame, found: Comparison, trials: Trials, program: Program | None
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
    )
    match = replace(site.match, links=site.match.plain) if site.reordered else site.match

    def excess(trial: Array) -> float:
        return found.noise.ratio(match, match.errors(trial, masks)) / FACTOR

    actual = _reproduced(program)
    # A segment that does not go wrong when run alone can confirm nothing.
    if actual is None or actual.shape != match.shape or excess(actual) <= 1:
        kept = found.actual.get(site.match)
        actual, program = kept.get() if kept else None, None
    if actual is None and site.reordered:
        actual = site.match.patch(np.zeros(match.shape, np.float32), masks)
    if actual is None:
        return None
    counts = np.zeros(match.shape or 1, bool)
    for link in match.links:
        link.alignment.put(counts, np.array(True), link.counted(actual, masks))
    expected, actual = map(np.ascontiguousarray, (match.patch(actual, masks), actual))
    return Fault(expected, actual, None if counts.all() else counts, excess, site, program)


def _reproduced(program: Program | None) -> Array | None:
    try:
        return program.run({}) if program else None
    except Exception:  # such as a call that needs state which has since moved on
        return None
