"""A layer with weights that only the reference applies where the values part."""

from __future__ import annotations

import itertools
from dataclasses import replace

from ...agreement.evidence import Evidence
from ...agreement.runs import Sketch
from ...core.modules import Layer, ancestors, is_matrix
from ...diagnose.skipped import where_it_belongs
from ...results import Finding
from ...weights.layers.module_map import ModuleMap
from .sources import source_of

# A norm that is written out applies its gain and its bias, and then comes the next layer.
MAX_LANDMARKS = 3


def as_a_layer_left_out(finding: Finding, evidence: Evidence, modules: ModuleMap) -> Finding | None:
    """None unless the candidate has such a layer unused, or goes straight on to a later one."""
    ref, cand = evidence.ref.sketch, evidence.cand.sketch
    if evidence.ref_parting is None or evidence.parting is None:
        return None
    landmark = evidence.ref_parting.landmark
    skipped = ref.weights_of(landmark)
    if not skipped or not cand.read.isdisjoint(modules.copies_of(skipped)):
        return None  # it has the layer, here or at another point
    layer = next(its for its in modules.ref.layers if any(w.name in skipped for w in its.weights))
    ran = {tap.module for tap in cand.by_tap}
    message = f"the candidate leaves out the reference's {layer.path}, a {layer.type}"
    later = _applied_after(ref, landmark) - {weight.name for weight in layer.weights}
    if idle := _idle_lookalike(layer, finding.candidate or "", cand, ran):
        place, message = idle.rpartition(".")[0], f"{message}; its own {idle} is never called"
    elif not modules.copies_of(later).isdisjoint(cand.weights_of(evidence.parting.landmark)):
        place = where_it_belongs(skipped, modules, ran.__contains__) or finding.candidate or ""
    else:
        return None
    source = source_of(place, modules.cand)
    return replace(finding, candidate=place, source=source, cause="missing-op", message=message)


def _idle_lookalike(skipped: Layer, place: str, sketch: Sketch, ran: set[str]) -> str | None:
    """The one norm of that size, in the blocks around the place, that the candidate never calls.

    Its values may be other ones, as where a port stores `1 + w`.
    """
    if any(map(is_matrix, skipped.weights)):
        return None
    idle = [
        layer.path
        for layer in sketch.model.layers
        if layer.path not in ran
        and _sizes(layer) == _sizes(skipped)
        and sketch.read.isdisjoint(weight.name for weight in layer.weights)
        and layer.path.rpartition(".")[0] in ancestors(place)
    ]
    return idle[0] if len(idle) == 1 else None


def _sizes(layer: Layer) -> list[int]:
    return [weight.size for weight in layer.weights]


def _applied_after(sketch: Sketch, landmark: int) -> set[str]:
    """The weights that the next few steps apply to its result."""
    later = sorted(sketch.landmarks & sketch.descendants([landmark]) - {landmark})
    return set(itertools.chain(*map(sketch.weights_of, later[:MAX_LANDMARKS])))
