"""Gives each finding its cause."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from functools import cache

import numpy as np

from ..causes import HYPOTHESES, OVERRIDING, Diagnosis, diagnose, failure
from ..causes.epsilon import differing
from ..causes.evidence import Evidence, Hypothesis
from ..causes.profile import shape_of_error
from ..causes.site import Site
from ..frameworks.programs import Program
from ..numerics.spans import BLOCK, spans
from ..numerics.spread import Spread, spread
from ..numerics.tensors import Array, Resident, Tensor, kind_of
from ..results import Finding, Row
from ..tracing.faults import Fault
from ..tracing.limits import FACTOR
from ..tracing.partners import RECURRENT, ancestors
from ..tracing.search import Outcome, Search
from ..tracing.stretch import stretches
from .inner_findings import UNFED, moved_earlier
from .rows import Leaf

# After this many alike stretches that nothing explains, the rest are not rerun.
MAX_VAIN = 3
# The settings that are listed beside an unknown cause.
MAX_SETTINGS = 3
# Each trial copies the tensor, and beyond this that would cost more than the comparison did.
MAX_ELEMENTS = 1 << 24


def explain(placed: list[tuple[Fault, Finding]], search: Search, outcome: Outcome) -> list[Finding]:
    wanted = [fault.pair for fault, _ in placed if fault.pair in outcome.faults]
    notes: tuple[str, ...] = ()
    try:
        programs = stretches(search, outcome, wanted) if wanted else {}
    except Exception as error:
        programs, notes = {}, (failure("rerunning the stretch", error),)
    explainer = _Explainer(search, outcome)
    findings = []
    for fault, finding in placed:
        try:
            finding = explainer.explain(fault, finding, programs.pop(fault.pair, None))
        except Exception as error:
            finding = replace(finding, details=(*finding.details, failure("explaining", error)))
        if fault.epsilons and finding.cause == "unknown":
            message = differing(*fault.epsilons[::-1])
            finding = replace(finding, cause="norm-epsilon", message=message)
        findings.append(replace(finding, details=finding.details + notes))
    return findings


def explain_values(finding: Finding, leaf: Leaf, row: Row) -> Finding:
    """For two tensors of one shape, with no model to look into."""
    ref, cand, allowed = leaf.ref, leaf.cand, row.allowed
    numeric = kind_of(ref.dtype) in ("float", "integer") and 1 < ref.size <= MAX_ELEMENTS
    on_device = isinstance(ref, Resident) or isinstance(cand, Resident)
    if not numeric or on_device or allowed is None:
        return finding
    expected, actual = (_as_floats(each) for each in (ref, cand))
    live = None
    if leaf.mask is not None:
        live = np.broadcast_to(leaf.mask.T, expected.shape[::-1]).T

    @cache
    def limit() -> Spread:
        """No looser than the one that was measured, or that the chosen metric implies."""
        return spread(ref, cand, live) * (1 / (row.used or np.inf))

    def excess(trial: Array) -> float:
        if trial is actual:
            return np.inf
        if row.metric == "max" and allowed.source != "measured":
            for _, at in spans(expected.shape, BLOCK):
                close = np.isclose(trial[at], expected[at], allowed.rtol, allowed.atol)
                if not close.all(where=True if live is None else live[at]):
                    return 2.0
            return 0.0
        error = spread(ref, Tensor.of(trial), live)
        return 0.0 if error & limit() == error else 2.0

    evidence = Evidence(expected, actual, live, excess)
    return _with_cause(finding, evidence, diagnose(evidence))


def _as_floats(tensor: Tensor) -> Array:
    values = tensor.values()
    return np.ascontiguousarray(values, np.result_type(values, np.float32))


def _with_cause(finding: Finding, evidence: Evidence, diagnosis: Diagnosis) -> Finding:
    found = diagnosis.explanation
    if found is None:
        settings = evidence.site.other_settings()[:MAX_SETTINGS] if evidence.site else []
        with np.errstate(all="ignore"):
            details = (*finding.details, *settings, *shape_of_error(evidence), *diagnosis.notes)
        return replace(finding, details=details)
    return replace(
        finding,
        cause=found.cause,
        confirmed=found.confirmed,
        message=found.message,
        details=finding.details + diagnosis.notes,
    )


class _Explainer:
    """Remembers what explained each kind of stretch, since a fault tends to be in every layer."""

    def __init__(self, search: Search, outcome: Outcome) -> None:
        self._search, self._outcome = search, outcome
        self._last: dict[object, Hypothesis] = {}
        self._vain: Counter[object] = Counter()

    def explain(self, fault: Fault, finding: Finding, program: Program | None) -> Finding:
        if fault.pair not in self._outcome.faults:
            return finding  # it lies within the noise of these runs, so no trial could show it
        site = Site(fault, self._search)
        kind = (site.layer.type, *(op.name for op in (program.ops if program else ())))
        evidence = self._evidence(site, program)
        if evidence is None:
            return finding
        diagnosis = diagnose(
            evidence, [*OVERRIDING, self._last[kind]] if kind in self._last else []
        )
        if not (diagnosis.explanation and diagnosis.explanation.confirmed):
            if self._vain[kind] >= MAX_VAIN:
                evidence.program = None
            diagnosis = diagnose(evidence, HYPOTHESES)
        if diagnosis.by and diagnosis.explanation and diagnosis.explanation.confirmed:
            self._last[kind] = diagnosis.by
        else:
            self._vain[kind] += 1
        return self._narrowed(_with_cause(finding, evidence, diagnosis), diagnosis)

    def _narrowed(self, finding: Finding, diagnosis: Diagnosis) -> Finding:
        """A repair of one weight or call shows which layer in the stretch is at fault."""
        found = diagnosis.explanation
        if not (found and found.confirmed and finding.candidate):
            return finding
        # A change to the code around a layer may only make up for that layer's wrong weights.
        around = (found.layer or "") in ancestors(finding.candidate)
        if found.layer and not around and UNFED in finding.details:
            return moved_earlier(finding, found.layer, self._search)
        recurrent = self._search.setting.cand_layers[finding.candidate].kind in RECURRENT
        for layer in self._search.theirs.layers:
            holds = any(weight.name == found.weight for weight in layer.weights)
            # A recurrent layer's cell is no place of its own to the person who wrote the port.
            if holds and layer.path.startswith(f"{finding.candidate}.") and not recurrent:
                return replace(finding, candidate=layer.path)
        return finding

    def _evidence(self, site: Site, program: Program | None) -> Evidence | None:
        pair, live, gauge = site.fault.pair, self._search.setting.live, self._outcome.gauge
        kept = self._outcome.survey.actual.get(pair)
        if site.reordered:
            pair = replace(pair, links=pair.plain)

        def excess(trial: Array) -> float:
            return gauge.ratio(pair, pair.errors(trial, live)) / FACTOR

        actual = _reproduced(program)
        # A stretch that does not go wrong when run alone can confirm nothing.
        if actual is None or actual.shape != pair.shape or excess(actual) <= 1:
            actual, program = kept.get() if kept else None, None
        if actual is None and site.reordered:
            actual = site.fault.pair.anchor(np.zeros(pair.shape, np.float32), live)
        if actual is None:
            return None
        counts = np.zeros(pair.shape or 1, bool)
        for link in pair.links:
            link.alignment.put(counts, np.array(True), link.counted(actual, live))
        expected, actual = map(np.ascontiguousarray, (pair.anchor(actual, live), actual))
        return Evidence(expected, actual, None if counts.all() else counts, excess, site, program)


def _reproduced(program: Program | None) -> Array | None:
    try:
        return program.run({}) if program else None
    except Exception:  # such as a call that needs state which has since moved on
        return None
