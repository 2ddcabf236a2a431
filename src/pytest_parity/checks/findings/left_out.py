"""A layer with weights that only the reference applies where the values part."""

from __future__ import annotations

import itertools
from dataclasses import replace

from ...agreement.evidence import Evidence
from ...agreement.runs import Sketch
from ...diagnose.skipped import where_it_belongs
from ...results import Finding
from ...weights.layers.module_map import ModuleMap
from .sources import source_of

# A norm that is written out applies its gain and its bias, and then comes the next layer.
MAX_LANDMARKS = 3


def as_a_layer_left_out(finding: Finding, evidence: Evidence, modules: ModuleMap) -> Finding | None:
    """None unless the candidate goes straight on to weights that the reference applies later."""
    ref, cand = evidence.ref.sketch, evidence.cand.sketch
    if evidence.ref_parting is None or evidence.parting is None:
        return None
    landmark = evidence.ref_parting.landmark
    skipped = ref.weights_of(landmark)
    if not skipped or not cand.read.isdisjoint(modules.copies_of(skipped)):
        return None  # it has the layer, here or at another point
    layer = next(its for its in modules.ref.layers if any(w.name in skipped for w in its.weights))
    later = _applied_after(ref, landmark) - {weight.name for weight in layer.weights}
    if modules.copies_of(later).isdisjoint(cand.weights_of(evidence.parting.landmark)):
        return None
    ran = {tap.module for tap in cand.by_tap}
    place = where_it_belongs(skipped, modules, ran.__contains__) or finding.candidate or ""
    return replace(
        finding,
        candidate=place,
        source=source_of(place, modules.cand),
        cause="missing-op",
        message=f"the candidate leaves out the reference's {layer.path}, a {layer.type}",
    )


def _applied_after(sketch: Sketch, landmark: int) -> set[str]:
    """The weights that the next few steps apply to its result."""
    later = sorted(sketch.landmarks & sketch.descendants([landmark]) - {landmark})
    return set(itertools.chain(*map(sketch.weights_of, later[:MAX_LANDMARKS])))
